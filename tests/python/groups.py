"""Runs a function on forked ranks whose default process group is lmngr's."""
import datetime
import os
import warnings

import lmngr.torch
import torch
import torch._dynamo  # DDP imports it, which takes a second in each rank unless their parent has.
import torch.distributed as dist
from ranks import enter_host, on_private_network, run_ranks

torch.set_num_threads(1)

RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])


def seconds(count):
    return datetime.timedelta(seconds=count)


def run_group(size, function, killed=(), hosts=None, communicates=True):
    """Calls function(rank, folder)."""
    def main(rank, folder):
        warnings.simplefilter("ignore", FutureWarning)
        if hosts:
            enter_host(hosts[rank % 2])
        dist.init_process_group("lmngr", f"file://{folder}/store", rank=rank, world_size=size)
        assert ("tcp" in dist.group.WORLD.team.info()["transports"]) == bool(hosts)
        function(rank, folder)
        assert lmngr.torch.handled() > 0 or not communicates
        if dist.is_initialized():
            dist.destroy_process_group()

    run_ranks(size, main, killed)


def run_group_on_two_hosts(size, function, killed=(), communicates=True):
    def main(hosts):
        os.environ.update(GLOO_SOCKET_IFNAME="wire")
        del os.environ["LMNGR_TCP_INTERFACES"]
        run_group(size, function, killed, hosts, communicates)

    on_private_network(main)
