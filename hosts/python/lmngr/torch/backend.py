"""Joins the backend to torch.distributed."""
from __future__ import annotations

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ..team import Team
from .group import NAME, ProcessGroupLmngr
from .rendezvous import Rendezvous


def _make_team(rendezvous: Rendezvous, world_ranks: list[int]) -> Team:
    """A sub-group shares the default group's memory and connections, unless it needs a timeout of its own."""
    world = dist.group.WORLD
    parent = world.team if isinstance(world, ProcessGroupLmngr) and world.seconds == rendezvous.seconds else None
    if world_ranks and all(rendezvous.allgather(b"shares" if parent else b"")) and parent:
        return parent.subset(world_ranks, rendezvous.allgather)
    return Team(rendezvous.rank, rendezvous.size, rendezvous.allgather, timeout=rendezvous.seconds,
                progress_thread=True)


def _make_group(options: Any, _backend_options: object) -> ProcessGroupLmngr:
    rendezvous = Rendezvous(options.store, options.group_rank, options.group_size, options.timeout.total_seconds())
    team = _make_team(rendezvous, options.global_ranks_in_group)
    team.barrier()  # The rank that hosts the store must not leave while others still read it.
    return ProcessGroupLmngr(team, rendezvous)


def _admit_to_monitored_barrier() -> None:
    """PyTorch's function refuses every backend but Gloo by name. Other backends' groups still go to it."""
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(group: Any = None, timeout: timedelta | float | None = None,
                          wait_all_ranks: bool = False) -> None:
        chosen = dist.group.WORLD if group is None else group
        if not isinstance(chosen, ProcessGroupLmngr):
            return original(group, timeout, wait_all_ranks)
        chosen.monitored_barrier(timedelta(seconds=timeout) if isinstance(timeout, (int, float)) else timeout)

    dist.monitored_barrier = distributed_c10d.monitored_barrier = monitored_barrier


def register() -> None:
    dist.Backend.register_backend(NAME, _make_group, extended_api=True, devices=["cpu"])
    _admit_to_monitored_barrier()
