"""Registered memory and collectives. `import lmngr.torch` adds the backend for torch.distributed."""
from . import _libraries
from .errors import AbortedError, ArgumentError, Error, ExhaustedError, PeerError, StateError, TimeoutError

try:
    from ._native import Block, Cache, Context, Pool, Registration, Request, __version__
except ImportError as error:
    raise _libraries.explain(error) from None
from .team import ANY, Team

__all__ = ["ANY", "AbortedError", "ArgumentError", "Block", "Cache", "Context", "Error", "ExhaustedError", "PeerError",
           "Pool", "Registration", "Request", "StateError", "Team", "TimeoutError", "__version__"]
