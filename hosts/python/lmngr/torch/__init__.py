"""The "lmngr" backend of torch.distributed, which importing this module registers."""
try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("lmngr.torch needs PyTorch; install it with: pip install torch", name="torch") from None

from .backend import register
from .group import ProcessGroupLmngr

__all__ = ["ProcessGroupLmngr"]

register()
