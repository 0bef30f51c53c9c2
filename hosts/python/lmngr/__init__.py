"""Registered memory, transfers and collectives. `import lmngr.torch` adds the backend for torch.distributed."""
from . import _libraries
from .errors import AbortedError, ArgumentError, Error, ExhaustedError, PeerError, StateError, TimeoutError

try:
    from ._native import (Block, Cache, Context, Notification, Peer, Pool, Region, Registration, RemoteRegion, Request,
                          Transfer, __version__)
except ImportError as error:
    raise _libraries.explain(error) from None
from .agent import Agent
from .team import ANY, Team

__all__ = ["ANY", "AbortedError", "Agent", "ArgumentError", "Block", "Cache", "Context", "Error", "ExhaustedError",
           "Notification", "Peer", "PeerError", "Pool", "Region", "Registration", "RemoteRegion", "Request",
           "StateError", "Team", "TimeoutError", "Transfer", "__version__"]
