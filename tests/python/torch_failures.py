"""Bad input, dead and late ranks, Ctrl-C, forks and waiting."""
import functools
import os
import signal
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

import lmngr.torch
import torch
import torch.distributed as dist
from groups import RELEASE, run_group, run_group_on_two_hosts, seconds
from ranks import die, fork, join, raises, run_ranks, wait_until
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


def assert_works(group=None):
    dist.all_reduce(tensor := torch.ones(3), group=group)
    assert tensor.tolist() == [dist.get_world_size(group)] * 3


def interrupt_soon():
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()


class Input(unittest.TestCase):
    def test_a_bad_tensor_is_explained_and_the_group_goes_on(self):
        def program(rank, folder):
            ones = torch.ones
            for pattern, call in [
                    ("only ReduceOp.SUM", lambda: dist.all_reduce(ones(2).to_sparse(), dist.ReduceOp.MAX)),
                    ("cannot reduce Float8", lambda: dist.all_reduce(ones(2).to(torch.float8_e5m2))),
                    ("BAND", lambda: dist.all_reduce(ones(2), dist.ReduceOp.BAND)),
                    ("root 2 is not", lambda: dist.group.WORLD.broadcast(ones(2), 2)),
                    ("3 elements where 4", lambda: dist.all_gather_into_tensor(ones(3), ones(2))),
                    ("same dtype", lambda: dist.all_gather_into_tensor(ones(4).int(), ones(2))),
                    ("each of the 2 ranks", lambda: dist.all_gather([ones(2)], ones(2))),
                    ("3 elements where 2", lambda: dist.gather(ones(2), [ones(2), ones(3)])),
                    ("3 rows cannot be split", lambda: dist.all_to_all_single(ones(3), ones(3))),
                    ("tag is -1", lambda: dist.recv(ones(2), 1, tag=-1))] * (rank == 0):
                with raises(lmngr.ArgumentError, pattern):
                    call()
            assert_works()

        run_group(2, program)

    def test_unusual_tensors(self):
        def program(rank, folder):
            with torch.inference_mode():
                inferred = torch.ones(4, 4).t()
            for tensor in (inferred, torch.nn.Parameter(torch.ones(4, 4).t()), torch.tensor(1.0),
                           torch.ones(3, dtype=torch.int16), torch.ones(3, dtype=torch.uint32)):
                dist.all_reduce(tensor, async_op=True)
                dist.barrier()
                assert (tensor.double() == 2).all(), tensor

        run_group(2, program)

    def test_a_work_can_be_polled_or_waited_for_briefly(self):
        def program(rank, folder):
            if rank == 1:
                wait_until((folder / "polled").exists)
            work = dist.all_reduce(torch.ones(2), async_op=True)
            if rank == 0:
                assert not work.is_completed()
                with raises(TimeoutError, "goes on"):
                    work.wait(seconds(0.01))
                future = dist.irecv(torch.zeros(1), 1).get_future()
                (folder / "polled").touch()
                assert future.wait()[0] == 5
            else:
                dist.send(torch.tensor([5.0]), 0)
            wait_until(work.is_completed)
            assert work.is_success() and work.result()[0].tolist() == [2, 2]

        run_group(2, program)


class Failures(unittest.TestCase):
    def test_a_dead_rank_is_named(self):
        def program(rank, folder):
            groups = [dist.new_group() for _ in range(3)]
            model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=groups[2])
            loss = model(torch.ones(2)).sum()
            dist.barrier()
            if rank == 1:
                wait_until((folder / "ready").exists)
                die()
            (folder / "ready").touch()
            for call in (assert_works, lambda: dist.recv(torch.ones(1), 1, groups[0]), loss.backward,
                         lambda: dist.barrier(groups[1], async_op=True).get_future().wait()):
                with raises(RuntimeError, "rank 1"):
                    call()

        run_group(2, program, killed=[1])
        run_group_on_two_hosts(2, program, killed=[1])

    def test_a_dead_rank_is_noticed_while_its_forked_worker_lives(self):
        def program(rank, folder):
            if rank == 1:
                fork(wait_until, lambda: not folder.exists())
                wait_until((folder / "ready").exists)
                die()
            (folder / "ready").touch()
            with raises(lmngr.PeerError, "rank 1"):
                dist.barrier()

        run_group(2, program, killed=[1], communicates=False)

    def test_each_group_has_its_own_timeout(self):
        def program(rank, folder):
            groups = [dist.new_group(timeout=seconds(3)) for _ in range(3)] + [dist.new_group()]
            if rank == 0:
                future = dist.barrier(groups[0], async_op=True).get_future()
                for call in (lambda: assert_works(groups[1]), lambda: dist.recv(torch.ones(1), 1, groups[2]),
                             future.wait, lambda: dist.monitored_barrier(groups[3], seconds(0.1))):
                    with raises(RuntimeError, r"waited [0-9.]+ s (for|to receive from) rank 1|Rank 1 failed"):
                        call()
            assert_works()

        run_group(2, program)

    def test_a_rank_that_never_starts_is_named(self):
        with raises(TimeoutError, "for ranks 0, 2 "):
            dist.init_process_group("lmngr", store=dist.HashStore(), rank=1, world_size=3, timeout=seconds(0.1))

    def test_ctrl_c_ends_a_wait_and_tells_the_other_ranks(self):
        def program(rank, folder):
            group = dist.new_group()
            model = DistributedDataParallel(torch.nn.Linear(2, 2))
            loss = model(torch.ones(2)).sum()
            if rank == 1:
                wait_until((folder / "interrupted").exists)
                with raises(lmngr.PeerError, "rank 0"):
                    assert_works(group)
                    assert_works(group)
                return
            for call in (lambda: assert_works(group), lambda: dist.recv(torch.ones(1), 1), loss.backward,
                         lambda: dist.barrier(async_op=True).wait(), dist.new_group):
                with raises(KeyboardInterrupt):
                    interrupt_soon()
                    call()
            dist.destroy_process_group()
            (folder / "interrupted").touch()

        run_group(2, program)

    def test_a_programs_own_handler_runs_after_the_call_and_may_communicate(self):
        def program(rank, folder):
            if rank == 0:
                signal.signal(signal.SIGINT, lambda *_: assert_works())
                threading.Timer(0.1, lambda: (os.kill(os.getpid(), signal.SIGINT), time.sleep(0.2),
                                              (folder / "signalled").touch())).start()
                assert_works()
                wait_until(lambda: lmngr.torch.handled() == 2)
            else:
                wait_until((folder / "signalled").exists)
                assert_works()
                assert_works()

        run_group(2, program)

    def test_abort_ends_a_wait_on_another_thread(self):
        def program(rank, folder):
            group = dist.new_group()
            if rank == 0:
                threading.Timer(0.1, group.abort).start()
            with raises(lmngr.AbortedError if rank == 0 else lmngr.PeerError, "abort"):
                dist.recv(torch.ones(1), 1 - rank, group)
            assert_works()

        run_group(2, program)


class Shrinking(unittest.TestCase):
    """PyTorch 2.7 has no shrink_group(), so there the survivors only agree on who is lost."""

    def test_survivors_agree_and_go_on_whichever_rank_dies(self):
        def program(victim, rank, folder):
            with raises(lmngr.PeerError):
                dist.barrier()
                for number in range(1000):
                    if rank == victim and number == 3 * victim:
                        die()
                    assert_works()
            assert dist.group.WORLD.team.lost_ranks() == [victim] == dist.group.WORLD.team.lost_ranks()
            if RELEASE >= (2, 13):
                descriptors = len(os.listdir("/proc/self/fd"))
                dist.shrink_group([victim], shrink_flags=victim % 2)
                assert (dist.get_rank(), dist.get_world_size()) == (rank - (rank > victim), 3)
                assert_works()
                DistributedDataParallel(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()
                assert len(os.listdir("/proc/self/fd")) <= descriptors + 2

        for victim in range(4):
            run = run_group_on_two_hosts if victim < 2 else run_group
            run(4, functools.partial(program, victim), killed=[victim])

    def test_a_healthy_group_can_leave_a_rank_out(self):
        def program(rank, folder):
            group = dist.new_group()
            if rank != 1:
                assert_works(dist.shrink_group([1], group))
            assert_works()

        if RELEASE >= (2, 13):
            run_group(3, program)


class Neighbours(unittest.TestCase):
    def test_forked_data_loaders_do_no_harm(self):
        def program(rank, folder):
            for _ in range(2):
                work = dist.all_reduce(pending := torch.ones(1 << 20), async_op=True)
                for number, batch in enumerate(DataLoader(range(6), num_workers=2, multiprocessing_context="fork")):
                    assert dist.all_reduce(batch, async_op=True).get_future().wait()[0] == 2 * number
                assert work.wait() and (pending == 2).all()

        run_group(2, program)
        run_group_on_two_hosts(2, program)

    def test_a_forked_child_is_refused(self):
        def child():
            with raises(lmngr.StateError, "forked child"):
                assert_works()
            dist.destroy_process_group()

        def program(rank, folder):
            assert join(fork(child)) == 0
            assert_works()

        run_group(2, program)

    def test_threads_may_share_a_work_and_callbacks_may_destroy_their_group(self):
        def program(rank, folder):
            for number in range(100):
                work = dist.all_reduce(tensor := torch.full([40, 30], number).t(), async_op=True)
                waits = [work.wait, work.result, lambda: work.get_future().wait(),
                         lambda: wait_until(work.is_completed)]
                with ThreadPoolExecutor(len(waits)) as threads:
                    assert all(threads.map(lambda wait: (wait(), (tensor == 2 * number).all())[1], waits))
            group = dist.new_group()
            if rank == 1:
                wait_until((folder / "chained").exists)
            future = dist.barrier(group, async_op=True).get_future().then(lambda _: dist.destroy_process_group(group))
            (folder / "chained").touch()
            future.wait()
            with raises(lmngr.StateError, "destroyed"):
                group.barrier()

        run_group(2, program)

    def test_calls_that_nobody_waits_for_let_go_of_their_tensors(self):
        def program(rank, folder):
            storages = []
            for call in (lambda tensor: dist.all_reduce(tensor, async_op=True),
                         lambda tensor: (dist.irecv if rank else dist.isend)(tensor, 1 - rank)):
                for _ in range(50):
                    call(tensor := torch.ones(10_000))
                    storages.append(StorageWeakRef(tensor.untyped_storage()))
            del tensor
            wait_until(lambda: all(storage.expired() for storage in storages))

        run_group(2, program)

    def test_waiting_for_a_late_rank_leaves_the_cores_to_others(self):
        def program(rank, folder):
            for wait in (lambda: time.sleep(1), dist.barrier, lambda: dist.barrier(async_op=True).get_future().wait()):
                if rank == 1:
                    time.sleep(1)
                start = time.process_time()
                wait()
                assert time.process_time() - start < 0.25

        run_group(2, program)

    def test_groups_can_be_made_again_in_a_store_with_old_keys(self):
        def program(rank, folder):
            store = dist.FileStore(str(folder / "store"), -1)
            for attempt in range(4):
                time.sleep(0.05 * ((rank + attempt) % 2))
                dist.init_process_group("lmngr", store=store, rank=rank, world_size=3)
                assert_works(dist.new_group())
                dist.destroy_process_group()

        run_ranks(3, program)
