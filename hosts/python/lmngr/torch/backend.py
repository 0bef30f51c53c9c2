"""Joins the C++ backend to torch.distributed.

The C++ gives Python no class of its own, so a backend is PyTorch's plain `Backend` here. The private operators that
reach it take a ProcessGroup.
"""
from __future__ import annotations

import atexit
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import types
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import _lmngr_torch
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, HashStore, Store

NAME = "lmngr"

_CPU = torch.device("cpu")
_MILLISECOND = timedelta(milliseconds=1)
_ops: Any = torch.ops.lmngr


def handled() -> int:
    """How many calls lmngr has run in this process."""
    return int(_ops._handled())


def _leave() -> None:
    """Other ranks may need what is in flight, unless the program has crashed. And a thread that completes a future
    while the interpreter exits would abort the process."""
    has_crashed = hasattr(sys, "last_value") or not isinstance(sys.exc_info()[1], (SystemExit, type(None)))
    _ops._close_all(not has_crashed)


@functools.cache
def _leave_at_exit(_process: int) -> None:
    """As late as can be, since a program's own handlers may still communicate."""
    if multiprocessing.parent_process() and multiprocessing.get_start_method() == "spawn":
        atexit.register(_leave)
    else:
        # A forked child runs no atexit handlers. In the main process, this runs from one that PyTorch's import added.
        multiprocessing.util.Finalize(None, _leave, exitpriority=0)


def create(store: Store, rank: int, size: int, timeout: timedelta, name: str = NAME) -> Backend:
    _leave_at_exit(os.getpid())
    carrier = dist.ProcessGroup(store, rank, size)
    _ops._attach(carrier.boxed(), name, timeout // _MILLISECOND)
    return carrier._get_backend(_CPU)


def _carry(backend: Backend) -> Any:
    carrier = dist.ProcessGroup(HashStore(), backend.rank(), backend.size())
    # Registering a backend binds it to the group's device.
    carrier.bound_device_id = getattr(backend, "bound_device_id", None)
    carrier._register_backend(_CPU, dist.ProcessGroup.BackendType.CUSTOM, backend)
    return carrier.boxed()


def is_ours(backend: object) -> bool:
    return type(backend) is Backend and bool(_ops._serves(_carry(backend)))


def _chosen(group: Any) -> Any:
    return dist.group.WORLD if group is None else group


def _backend_of(group: Any) -> Backend | None:
    """lmngr's part of a group, if it has one."""
    group = _chosen(group)
    has_cpu = isinstance(group, dist.ProcessGroup) and _CPU in group._device_types
    return group._get_backend(_CPU) if has_cpu and is_ours(group._get_backend(_CPU)) else None


class Team:
    """A group's `team`."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        if _backend_of(group) is None:
            raise AttributeError("only a group that runs on lmngr has a team")
        self._group = group
        self.rank, self.size = group.rank(), group.size()

    def info(self) -> dict[str, Any]:
        """The nodes, the transports in use, and notes on lost speed."""
        return dict(zip(["nodes", "levels", "transports", "notes"], _ops._describe(self._group.boxed())))

    def lost_ranks(self) -> list[int]:
        """The ranks to give to dist.shrink_group(). Every survivor calls it and gets the same. It fails the group."""
        _ops._find_lost(self._group.boxed())
        return list(_ops._describe(self._group.boxed())[-1])


# ---- What older releases of PyTorch offer only to Gloo ----

def _set_default_timeout(backend: Backend, timeout: timedelta) -> None:
    _ops._set_timeout(_carry(backend), timeout // _MILLISECOND)


def _options(backend: Backend) -> Any:
    if not is_ours(backend):
        raise AttributeError("options")
    return types.SimpleNamespace(backend=backend.name(), _timeout=_ops._timeout(_carry(backend)) * _MILLISECOND)


def _monitored_barrier(original: Any, group: Any = None, timeout: timedelta | float | None = None,
                       wait_all_ranks: bool = False) -> None:
    if _backend_of(group) is None:
        return original(group, timeout, wait_all_ranks)  # type: ignore[no-any-return]
    timeout = timedelta(seconds=timeout) if isinstance(timeout, (int, float)) else timeout
    _chosen(group).monitored_barrier(-_MILLISECOND if timeout is None else timeout, wait_all_ranks)


def _set_pg_timeout(original: Any, timeout: timedelta, group: Any = None) -> None:
    if backend := _backend_of(group):
        _set_default_timeout(backend, timeout)
    if not backend or len(_chosen(group)._device_types) > 1:
        original(timeout, group)


def _register_backend(original: Any, group: Any, device: torch.device, backend_type: Any, backend: Any = None) -> None:
    """Once any plugin is registered, a group such as "cpu:lmngr" or "cpu:gloo" is left without a default backend."""
    original(group, device, backend_type, backend)
    if group.name() == "undefined":
        group._set_default_backend(backend_type)


def _wrap(wrapper: Callable[..., None], name: str, *owners: Any) -> None:
    original = getattr(owners[0], name)

    @functools.wraps(original)
    def wrapped(*args: Any, **keywords: Any) -> None:
        wrapper(original, *args, **keywords)

    for owner in owners:
        setattr(owner, name, wrapped)


@functools.cache
def register() -> None:
    dist.Backend.register_backend(NAME, create, devices=["cpu"])
    setattr(dist.ProcessGroup, "team", property(Team))
    for name, value in (("_set_default_timeout", _set_default_timeout), ("options", property(_options))):
        if not hasattr(Backend, name):
            setattr(Backend, name, value)
    if not hasattr(dist, "set_timeout"):
        _wrap(_monitored_barrier, "monitored_barrier", dist.distributed_c10d, dist)
        _wrap(_set_pg_timeout, "_set_pg_timeout", dist.distributed_c10d)
        _wrap(_register_backend, "_register_backend", dist.ProcessGroup)
    _lmngr_torch.autoload()
