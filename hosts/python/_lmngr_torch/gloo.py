"""LMNGR_REPLACE_GLOO: puts lmngr where torch.distributed makes Gloo's backends.

The groups keep the name "gloo", which frameworks test for. Nothing of lmngr is loaded until the first is made, since
launchers and data workers import PyTorch too.
"""
from __future__ import annotations

import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_Gloo: Any = dist.ProcessGroupGloo


class _LikeGloo(type):
    def __call__(cls, store: Any, rank: int, size: int, timeout: Any = timedelta(minutes=30),
                 **others: Any) -> Any:
        # Only Gloo knows what to do with its own options, or how to reconfigure a group.
        if not isinstance(timeout, timedelta) or any(others.values()):
            return _Gloo(store, rank, size, *[timeout] * ("options" not in others), **others)
        from lmngr.torch import backend
        return backend.create(store, rank, size, timeout, "gloo")

    def __instancecheck__(cls, instance: object) -> bool:
        backend = sys.modules.get("lmngr.torch.backend")
        return isinstance(instance, _Gloo) or (backend is not None and backend.is_ours(instance))

    def __getattr__(cls, name: str) -> Any:
        return getattr(_Gloo, name)


class ProcessGroupGloo(metaclass=_LikeGloo):
    pass


def replace() -> None:
    setattr(dist.distributed_c10d, "ProcessGroupGloo", ProcessGroupGloo)
