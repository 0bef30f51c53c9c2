"""PyTorch's parallel modules run unchanged, and learn what they learn under Gloo."""
import threading
import unittest

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from groups import run_group, run_group_on_two_hosts
from ranks import wait_until
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

torch.optim.SGD([torch.zeros(1)])  # Imports, once for all ranks, what the first optimizer needs.


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 96), nn.GELU(), nn.Linear(96, 24), nn.LayerNorm(24), nn.Linear(24, 24))


def train(model, data_seed):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    torch.manual_seed(data_seed)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 24)), torch.randn(8, 24)).backward()
        optimizer.step()
    return [value.full_tensor() if isinstance(value, DTensor) else value for value in model.state_dict().values()]


def ddp(group):
    return train(DistributedDataParallel(make_model(), process_group=group, bucket_cap_mb=0.005), group.rank())


def ddp_with_unused_parameters(group):
    model = make_model()
    model.spare = nn.Identity()
    model.spare.weight = nn.Parameter(torch.ones(3))
    return train(DistributedDataParallel(model, process_group=group, find_unused_parameters=True,
                                         gradient_as_bucket_view=True), group.rank())


def ddp_with_a_hook(group):
    model = DistributedDataParallel(make_model(), process_group=group)
    model.register_comm_hook(group, default_hooks.allreduce_hook)
    return train(model, group.rank())


def ddp_with_collectives_in_callbacks(group):
    model = DistributedDataParallel(make_model(), process_group=group)
    model.register_comm_hook(powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    return train(model, group.rank())


def ddp_with_uneven_inputs(group):
    model = DistributedDataParallel(make_model(), process_group=group)
    with model.join():
        for _ in range(group.rank() + 1):
            train(model, group.rank())
    return list(model.parameters())


def sharded(group):
    model, mesh = make_model(), DeviceMesh.from_group(group, "cpu")
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return train(model, group.rank())


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def tensor_parallel(group):
    return train(split(make_model(), DeviceMesh.from_group(group, "cpu")), 0)


def compare_all(rank, folder):
    gloo = dist.new_group(backend="gloo")
    for program in (ddp, ddp_with_unused_parameters, ddp_with_a_hook, ddp_with_collectives_in_callbacks,
                    ddp_with_uneven_inputs, sharded, tensor_parallel):
        # Sharding changes no result, and PyTorch 2.7's Gloo cannot average the shards' gradients.
        torch.testing.assert_close(program(dist.group.WORLD), (ddp if program is sharded else program)(gloo),
                                   msg=lambda text: f"{program.__name__}: {text}")


class Training(unittest.TestCase):
    def test_against_gloo(self):
        for size in (1, 2, 3):
            with self.subTest(size=size):
                run_group(size, compare_all)

    def test_across_two_network_namespaces(self):
        run_group_on_two_hosts(2, compare_all)

    def test_a_mesh_of_two_dimensions_and_its_checkpoint(self):
        def program(rank, folder):
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
            model = fully_shard(split(make_model(), mesh["tensor"]), mesh=mesh["data"])
            torch.testing.assert_close(train(model, 0), expected := train(make_model(), 0))
            checkpoint.async_save(model.state_dict(), checkpoint_id=folder / "saved").result()
            checkpoint.load(loaded := make_model().state_dict(), checkpoint_id=folder / "saved")
            torch.testing.assert_close(list(loaded.values()), expected)

        run_group(4, program)

    def test_gradients_are_reduced_during_the_backward_pass(self):
        def program(rank, folder):
            reduced = threading.Event()

            def hook(state, bucket):
                future = default_hooks.allreduce_hook(None, bucket)
                future.add_done_callback(lambda _: reduced.set())
                return future

            model = DistributedDataParallel(make_model(), bucket_cap_mb=0.001)
            model.register_comm_hook(None, hook)
            train(model, rank)
            reduced.clear()
            # The backward pass cannot get past the first layer until a later layer's gradients have been reduced.
            model.module[0].weight.register_hook(lambda _: wait_until(reduced.is_set))
            model(torch.randn(8, 24)).sum().backward()

        run_group(2, program)

    def test_a_compiled_function_may_communicate(self):
        @torch.compile(backend="aot_eager", fullgraph=True)
        def add_up(values):
            dist.all_reduce(doubled := values * 2)
            return doubled + 1

        run_group(2, lambda rank, folder: torch.testing.assert_close(add_up(torch.ones(2)), torch.full([2], 5.0)))
