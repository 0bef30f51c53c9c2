"""Collectives and tagged messages over any buffer."""
from __future__ import annotations

import atexit
import weakref
from collections.abc import Callable, Iterable, Sequence

from . import _native
from ._native import Request

Allgather = Callable[[bytes], Sequence[bytes]]

#: As the source or the tag of a receive, it matches every one.
ANY = -1

_teams: weakref.WeakSet[Team] = weakref.WeakSet()


class Team(_native.Team):
    """Ranks that start the same collectives in the same order.

    A buffer is a contiguous array, CPU tensor or other object with the buffer protocol, or a tuple (owner, address,
    length). Where a buffer has a share for each rank, a list of one buffer for each does too, and their lengths may
    then differ.
    Every operation returns a Request, which has finished unless `wait` is false.
    """

    def __init__(self, rank: int = 0, size: int = 1, allgather: Allgather | None = None, *,
                 timeout: float | None = None, progress_thread: bool = False) -> None:
        """Every rank calls it. `allgather` takes this rank's bytes and returns all ranks', and is used only here.

        A collective that makes no progress for `timeout` seconds fails. With `progress_thread`, requests move while
        the program does something else.
        """
        self._create(rank, size, allgather, timeout, progress_thread)
        _teams.add(self)

    @staticmethod
    def from_launcher(*, timeout: float | None = None, progress_thread: bool = False) -> Team:
        """A team of all the processes that mpirun or srun started, through PMIx."""
        team = Team.__new__(Team)
        team._create_pmix(timeout, progress_thread)
        _teams.add(team)
        return team

    def subset(self, ranks: Iterable[int], allgather: Allgather | None = None) -> Team:
        """A team of those ranks, in that order, on this one's connections. Only they call it."""
        team = Team.__new__(Team)
        team._create_subset(self, tuple(ranks), allgather)
        _teams.add(team)
        return team

    def shrink(self) -> Team:
        """A team of the ranks that are left, in their old order. Every survivor calls it once.

        It aborts this team, which must still be closed, and whose info()["gone"] then lists the ranks left out.
        """
        team = Team.__new__(Team)
        team._create_shrunk(self)
        _teams.add(team)
        return team

    def __enter__(self) -> Team:
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        self.close(drain=exception_type is None)

    def barrier(self, *, wait: bool = True) -> Request:
        return self._collective("barrier", wait, None, None)

    def bcast(self, data: object, root: int = 0, *, wait: bool = True) -> Request:
        return self._collective("bcast", wait, None, data, root)

    def allreduce(self, data: object, out: object = None, *, op: str = "sum", dtype: str | None = None,
                  wait: bool = True) -> Request:
        """Without `out`, the result replaces `data`. Without `dtype`, the buffer's format says the type."""
        return self._collective("allreduce", wait, data, out, 0, op, dtype)

    def reduce(self, data: object, out: object = None, root: int = 0, *, op: str = "sum", dtype: str | None = None,
               wait: bool = True) -> Request:
        """As allreduce, but only the root gets the result."""
        return self._collective("reduce", wait, data, out, root, op, dtype)

    def scan(self, data: object, out: object = None, *, op: str = "sum", dtype: str | None = None,
             exclusive: bool = False, wait: bool = True) -> Request:
        """As allreduce, but over the ranks up to this one. An exclusive scan stops before it."""
        return self._collective("exscan" if exclusive else "scan", wait, data, out, 0, op, dtype)

    def reduce_scatter(self, data: object, out: object, counts: Iterable[int] | None = None, *, op: str = "sum",
                       dtype: str | None = None, wait: bool = True) -> Request:
        """Each rank gets its share of the reduced `data`: an equal one, or counts[rank] elements."""
        shares = None if counts is None else list(counts)
        return self._collective("reduce_scatter", wait, data, out, 0, op, dtype, shares)

    def gather(self, data: object, out: object = None, root: int = 0, *, wait: bool = True) -> Request:
        """Only the root needs `out`."""
        return self._collective("gather", wait, data, out, root)

    def scatter(self, data: object, out: object, root: int = 0, *, wait: bool = True) -> Request:
        """Only the root needs `data`."""
        return self._collective("scatter", wait, data, out, root)

    def allgather(self, data: object, out: object, *, wait: bool = True) -> Request:
        """All ranks give a list as `out`, or none does."""
        return self._collective("allgather", wait, data, out)

    def alltoall(self, data: object, out: object, *, wait: bool = True) -> Request:
        """All ranks give lists, or none does."""
        return self._collective("alltoall", wait, data, out)

    def send(self, data: object, destination: int, tag: int = 0, *, wait: bool = True) -> Request:
        return self._message(False, wait, data, destination, tag)

    def recv(self, out: object, source: int = ANY, tag: int = ANY, *, wait: bool = True) -> Request:
        """The request's envelope says what arrived, which may be shorter than `out`."""
        return self._message(True, wait, out, source, tag)


@atexit.register
def _close_teams() -> None:
    """Delivers what was sent, and keeps the progress thread out of buffers that the interpreter is about to free."""
    for team in list(_teams):
        team.close(drain=False)
