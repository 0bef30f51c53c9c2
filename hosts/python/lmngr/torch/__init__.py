"""The "lmngr" backend of torch.distributed, which importing this module builds if need be, and registers."""
try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("lmngr.torch needs PyTorch; install it with: pip install torch", name="torch") from None

from .build import load

load()

from .backend import handled, register  # noqa: E402 (it needs the operators)

__all__ = ["handled"]

register()
