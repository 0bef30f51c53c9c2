"""What PyTorch builds on its dispatcher, timeouts, and how groups are made and shared."""
import json
import os
import pathlib
import time
import unittest

import lmngr.torch
import torch
import torch.distributed as dist
from groups import RELEASE, run_group, run_group_on_two_hosts, seconds
from ranks import raises, run_ranks, wait_until
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel


def assert_works(group=None):
    dist.all_reduce(tensor := torch.ones(3), group=group)
    assert tensor.tolist() == [dist.get_world_size(group)] * 3


def with_timeout(kind, timeout):
    options = kind()
    options.timeout = seconds(timeout)
    return options


def set_timeout(timeout, group):
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(seconds(timeout), group)


class Dispatcher(unittest.TestCase):
    def test_the_profiler_sees_calls(self):
        def program(rank, folder):
            with torch.profiler.profile(record_shapes=True) as profile:
                dist.all_reduce(torch.ones(3))
                dist.broadcast(torch.ones(5), 0, async_op=True).wait()
            shapes = {event.name: event.input_shapes for event in profile.events()}
            assert (shapes["lmngr:all_reduce"], shapes["lmngr:broadcast"]) == ([[3]], [[5]]), shapes

        run_group(2, program)

    def test_modes_and_transforms(self):
        def loss(values):
            dist.all_reduce(total := values.detach().clone())
            return (values * total).sum()

        def program(rank, folder):
            assert torch.func.grad(loss)(torch.ones(1)) == 2
            with CommDebugMode() as mode:
                dist.all_reduce(strided := torch.ones(2, 3).t())
            assert mode.get_total_counts() == 1 and (strided == 2).all()
            with FakeTensorMode():
                dist.all_reduce(torch.ones(3))
            dist.all_reduce(torch.ones(3, device="meta"))
            assert lmngr.torch.handled() == 2

        run_group(2, program)

    def test_the_flight_recorder_tells_a_finished_call_from_a_stuck_one(self):
        def states():
            trace = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(backend="lmngr"))
            return [(entry["profiling_name"], entry["state"]) for entry in trace["entries"]]

        def program(rank, folder):
            assert_works()
            if rank == 1:
                wait_until((folder / "dumped").exists)
            work = dist.broadcast(torch.ones(1), 1, async_op=True)
            if rank == 0:
                wait_until(lambda: states() == [("lmngr:all_reduce", "completed"), ("lmngr:broadcast", "scheduled")])
                (folder / "dumped").touch()
            work.wait()
            wait_until(lambda: states()[1] == ("lmngr:broadcast", "completed"))

        if RELEASE >= (2, 16):  # Earlier releases let only their own backends record.
            run_group(2, program)

    def test_a_compiled_ddp_model_trains(self):
        def program(rank, folder):
            model = DistributedDataParallel(nn.Linear(4, 4))
            compiled = torch.compile(model, backend="eager")
            for step in (1, 2, 3):
                compiled(torch.full([4], rank + 1.0)).sum().backward()
                assert (model.module.weight.grad == 1.5 * step).all()

        run_group(2, program)

    def test_a_join_averages_over_the_ranks_that_still_train(self):
        def program(rank, folder):
            model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
            with model.join(divide_by_initial_world_size=False):
                for _ in range(1 + 3 * rank):
                    model.zero_grad()
                    model(torch.ones(1, 1)).sum().backward()
                    assert model.module.weight.grad.item() == 1

        run_group(2, program)

    def test_a_future_is_complete_once_its_work_has_been_waited_for(self):
        def program(rank, folder):
            for number in range(300):
                work = dist.all_reduce(torch.ones(1), async_op=True)
                future = work.get_future() if number % 2 else None
                time.sleep(0.0002 * (number % 3))
                work.wait()
                assert (future or work.get_future()).done()

        run_group(2, program)


class Operator(unittest.TestCase):
    def test_it_sums_on_any_group(self):
        def program(rank, folder):
            for group in (dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")):
                torch.ops.lmngr.all_reduce_(tensor := torch.full([2, 3], rank + 1.0).t(), group.group_name)
                assert (tensor == 3).all()
            assert lmngr.torch.handled() == 2
            with raises(RuntimeError, "nameless"):
                torch.ops.lmngr.all_reduce_(tensor, "nameless")
            with raises(lmngr.ArgumentError, "cannot reduce"):
                torch.ops.lmngr.all_reduce_(tensor.to(torch.float8_e5m2), dist.group.WORLD.group_name)

        run_group(2, program)

    def test_it_can_be_compiled(self):
        @torch.compile(backend="aot_eager", fullgraph=True)
        def add_up(values, name):
            torch.ops.lmngr.all_reduce_(doubled := values * 2, name)
            return doubled + 1

        def program(rank, folder):
            assert add_up(torch.ones(2), dist.group.WORLD.group_name).tolist() == [5, 5]
            assert lmngr.torch.handled() == 1

        run_group(2, program)


class Tensors(unittest.TestCase):
    def test_tied_weights_are_summed_once(self):
        def program(rank, folder):
            model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
            model[1].weight = nn.init.ones_(model[0].weight)
            dist.all_reduce_coalesced(list(model.state_dict().values()))
            assert (model[0].weight == 2).all()

        run_group(2, program)

    def test_inputs_are_read_before_outputs_that_overlap_them_are_written(self):
        def program(rank, folder):
            for length in (2, 100_000):
                tensor = torch.arange(2).repeat_interleave(length) + 10 * rank
                dist.all_to_all_single(tensor, tensor)
                assert tensor.equal(torch.tensor([rank, 10 + rank]).repeat_interleave(length))
                dist.all_to_all(list(tensor.chunk(2))[::-1], list(tensor.chunk(2)))
                assert tensor.equal(torch.tensor([10 * rank + 1, 10 * rank]).repeat_interleave(length))
                dist.all_gather_into_tensor(tensor, tensor[length // 2:][:length].fill_(rank))
                assert tensor.equal(torch.arange(2).repeat_interleave(length))
                dist.reduce_scatter(tensor[:length], list(tensor.chunk(2)))
                assert (tensor[:length] == 2 * rank).all()

        run_group(2, program)

    def test_an_expanded_output_is_written(self):
        def program(rank, folder):
            dist.all_reduce(expanded := torch.ones(3, 1).expand(3, 4) if rank else torch.ones(3, 4))
            assert (expanded == 2).all()
            dist.broadcast(expanded := torch.tensor([rank]).expand(5), 1, async_op=True).wait()
            assert (expanded == 1).all()

        run_group(2, program)

    def test_an_average_of_integers_is_rounded_towards_zero(self):
        def program(rank, folder):
            dist.all_reduce(mean := torch.tensor([rank + 2, -rank - 2, 1 << 60]), dist.ReduceOp.AVG)
            assert mean.tolist() == [2, -2, 1 << 60]
            dist.reduce_scatter_tensor(share := torch.zeros(1).int(), torch.tensor([4, 6]).int(), dist.ReduceOp.AVG)
            assert share == 4 + 2 * rank

        run_group(2, program)

    def test_a_16_bit_sum_is_rounded_once_and_an_average_stays_finite(self):
        def program(rank, folder):
            parts = torch.randn(8, 1 << 16, generator=torch.Generator().manual_seed(0)).bfloat16()
            exact = parts.double().sum(0)
            dist.all_reduce(total := parts[rank])
            assert (total - exact).norm() <= 1.01 * (exact.bfloat16() - exact).norm()
            for dtype in (torch.float16, torch.bfloat16):
                dist.all_reduce(mean := torch.full([4], torch.finfo(dtype).max, dtype=dtype), dist.ReduceOp.AVG)
                assert (mean == torch.finfo(dtype).max).all()

        run_group(8, program)

    def test_ddp_takes_sparse_gradients(self):
        def program(rank, folder):
            model = DistributedDataParallel(nn.Embedding(4, 2, sparse=True))
            model(torch.tensor([rank, 3])).sum().backward()
            assert model.module.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0, 1]
            with raises(lmngr.ArgumentError, "differ in size"):
                dist.all_reduce(torch.ones(2 + rank).to_sparse())
            assert_works()

        run_group(2, program)


class Timeouts(unittest.TestCase):
    def test_a_longer_timeout_holds(self):
        def program(rank, folder):
            group = dist.new_group()
            set_timeout(0.05, group)
            time.sleep(0.3 * rank)
            group.barrier(with_timeout(dist.BarrierOptions, 100)).wait()
            time.sleep(0.3 * rank)
            dist.monitored_barrier(group, seconds(100))
            works = []
            for _ in range(2):
                time.sleep(0.3 * rank)
                works.append(group.allreduce([torch.ones(1)], with_timeout(dist.AllreduceOptions, 100)))
            assert all(work.get_future().wait()[0] == 2 for work in works)
            time.sleep(0.3 * rank)
            (dist.isend if rank else dist.irecv)(torch.ones(1), 1 - rank, group).wait(seconds(100))
            set_timeout(100, group)
            time.sleep(0.3 * rank)
            assert_works(group)

        run_group(2, program)

    def test_a_shorter_timeout_holds(self):
        def program(rank, folder):
            groups = [dist.new_group() for _ in range(5)]
            set_timeout(0.1, groups[0])
            if rank == 1:
                wait_until((folder / "queued").exists)
                groups[1].barrier().wait()
            else:
                first = groups[1].barrier()
                second = groups[1].barrier(with_timeout(dist.BarrierOptions, 0.1))
                time.sleep(0.3)
                (folder / "queued").touch()
                first.wait()
                for call in (lambda: assert_works(groups[0]), second.wait,
                             lambda: groups[2].barrier(with_timeout(dist.BarrierOptions, 0)).wait(),
                             lambda: dist.monitored_barrier(groups[3], seconds(0)),
                             lambda: dist.monitored_barrier(groups[4], seconds(0.1), wait_all_ranks=True)):
                    with raises(lmngr.TimeoutError, "for rank 1|after 0 ms|Ranks 1 failed"):
                        call()
            assert_works()

        run_group(2, program)


def resident_bytes():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


class Groups(unittest.TestCase):
    def test_groups_across_nodes_share_connections_whatever_their_timeouts(self):
        def program(rank, folder):
            dist.all_reduce(tensor := torch.zeros(1 << 18))
            descriptors, resident = len(os.listdir("/proc/self/fd")), resident_bytes()
            for number in range(30):
                dist.all_reduce(tensor, group=dist.new_group(timeout=seconds(100 + number)))
            assert len(os.listdir("/proc/self/fd")) <= descriptors + 4
            assert resident_bytes() < resident + (64 << 20)

        run_group_on_two_hosts(2, program)

    def test_it_serves_the_cpu_beside_another_devices_backend(self):
        def program(rank, folder):
            dist.init_process_group("cpu:lmngr,cuda:gloo", f"file://{folder}/store", rank=rank, world_size=2)
            assert dist.group.WORLD._get_backend(torch.device("cuda")).name() == "gloo"
            assert dist.group.WORLD.name() != "undefined"
            assert_works()
            dist.monitored_barrier()
            DistributedDataParallel(nn.Linear(2, 2))(torch.ones(2)).sum().backward()
            assert lmngr.torch.handled() >= 4
            dist.destroy_process_group()

        run_ranks(2, program)

    def test_a_group_outlives_a_failed_parent(self):
        def program(rank, folder):
            dist.barrier()
            (folder / str(rank)).touch()
            wait_until((folder / str(1 - rank)).exists)
            dist.group.WORLD.abort()
            assert_works(dist.new_group())

        run_group(2, program)

    def test_a_group_can_be_split(self):
        def program(rank, folder):
            group = dist.split_group(split_ranks=[[0, 2], [1]])
            assert group.size() == 2 - rank % 2 and group.team.info()["nodes"] == 1
            assert_works(group)

        if RELEASE >= (2, 16):  # Earlier releases split only a group that has an accelerator.
            run_group(3, program)
