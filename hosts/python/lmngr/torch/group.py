"""torch.distributed's operations, each as one or a few of a team's."""
from __future__ import annotations

import atexit
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .. import errors
from .._native import Request
from ..team import ANY, Team
from .rendezvous import Rendezvous
from .tensors import Staged, dense, dtype_name, memories, memory, op_name, pairs, require_alike, split_rows
from .work import Completer, Limit, Message, Work

NAME = "lmngr"

Tensors = Sequence[Tensor]

_NO_TIME = timedelta(0)

_groups: weakref.WeakSet[ProcessGroupLmngr] = weakref.WeakSet()


def _with_short_forms(method: Callable[..., Work], name: str = "") -> Any:
    """Leaves calls such as group.allreduce(tensor) to PyTorch, which makes the options and calls back."""
    name = name or method.__name__
    arity = method.__code__.co_argcount - 1

    @functools.wraps(method)
    def dispatch(self: ProcessGroupLmngr, *args: Any, **keywords: Any) -> Any:
        if "opts" in keywords or (len(args) == arity and type(args[-1]).__name__.endswith("Options")):
            return method(self, *args, **keywords)
        return getattr(dist.ProcessGroup, name)(self, *args, **keywords)

    return dispatch


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise errors.ArgumentError(f"lmngr takes one tensor from each rank, not {len(items)}; make a call for each")
    return items[0]


def _blocks(opts: Any) -> bool:
    """Whether the caller waits at once, under the group's own timeout."""
    return not getattr(opts, "asyncOp", True) and opts.timeout <= _NO_TIME


def _checked_tag(tag: int) -> int:
    if tag < 0:
        raise errors.ArgumentError(f"the tag is {tag}; give one from 0 up")
    return tag


class ProcessGroupLmngr(dist.ProcessGroup):
    """What init_process_group("lmngr") and new_group() make. `team` is the lmngr.Team behind it."""

    def __init__(self, team: Team, rendezvous: Rendezvous) -> None:
        super().__init__(team.rank, team.size)  # type: ignore[call-arg, arg-type]
        self.team = team
        self.seconds = rendezvous.seconds
        self._rendezvous = rendezvous
        self._completer = Completer()
        self._name = self._description = ""
        _groups.add(self)

    def _work(self, requests: Sequence[Request], outputs: Tensors, staged: Staged, opts: Any,
              earlier: Sequence[Work] = ()) -> Work:
        work = Work(self._completer, requests, outputs, staged, earlier)
        if opts.timeout > _NO_TIME:
            work.limit = Limit(self.team, opts.timeout.total_seconds(), "for the other ranks")
        if staged and getattr(opts, "asyncOp", True):
            self._completer.submit(work, None)
        elif staged:
            work.finish()
        return work

    # ---- Reductions ----

    @_with_short_forms
    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        staged: Staged = []
        tensor = _only(tensors)
        request = self.team.allreduce(memory(tensor, staged), op=op_name(opts), dtype=dtype_name(tensor),
                                      wait=_blocks(opts))
        return self._work([request], tensors, staged, opts)

    @_with_short_forms
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        staged: Staged = []
        calls = [(memory(tensor, staged), dtype_name(tensor)) for tensor in tensors]
        requests = [self.team.allreduce(data, op=op_name(opts), dtype=dtype, wait=_blocks(opts))
                    for data, dtype in calls]
        return self._work(requests, tensors, staged, opts)

    def reduce(self, tensors: Tensors, opts: Any = c10d.ReduceOptions()) -> Work:
        staged: Staged = []
        tensor = _only(tensors)
        request = self.team.reduce(memory(tensor, staged), None, opts.rootRank, op=op_name(opts),
                                   dtype=dtype_name(tensor), wait=_blocks(opts))
        return self._work([request], tensors, staged, opts)

    @_with_short_forms
    def reduce_scatter(self, output_tensors: Tensors, input_tensors: Sequence[Tensors], opts: Any) -> Work:
        staged: Staged = []
        output, inputs = _only(output_tensors), _only(input_tensors)
        require_alike(output, inputs)
        joined = torch.cat([dense(tensor).detach().reshape(-1) for tensor in inputs])
        request = self.team.reduce_scatter(memory(joined), memory(output, staged), map(Tensor.numel, inputs),
                                           op=op_name(opts), dtype=dtype_name(output), wait=_blocks(opts))
        return self._work([request], output_tensors, staged, opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors,
                                        opts: Any = c10d.ReduceScatterOptions()) -> Work:
        staged: Staged = []
        calls = [(data, out, dtype_name(out[0])) for data, out in pairs(inputs, outputs, staged)]
        requests = [self.team.reduce_scatter(data, out, op=op_name(opts), dtype=dtype, wait=_blocks(opts))
                    for data, out, dtype in calls]
        return self._work(requests, outputs, staged, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = c10d.ReduceScatterOptions()) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    # ---- Collectives that only move data ----

    @_with_short_forms
    def barrier(self, opts: Any) -> Work:
        earlier = list(self._completer.staging)
        return self._work([self.team.barrier(wait=_blocks(opts))], [], [], opts, earlier)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """A barrier whose timeout names, on every rank, all the ranks that did not come."""
        try:
            self._rendezvous.allgather(b"", timeout.total_seconds() if timeout else None)
        except errors.TimeoutError as error:
            self.team.abort(str(error))
            raise
        self.barrier().wait()

    @_with_short_forms
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        staged: Staged = []
        data = memory(_only(tensors), None if opts.rootRank == self.team.rank else staged)
        return self._work([self.team.bcast(data, opts.rootRank, wait=_blocks(opts))], tensors, staged, opts)

    @_with_short_forms
    def allgather(self, output_tensors: Sequence[Tensors], input_tensors: Tensors, opts: Any) -> Work:
        staged: Staged = []
        outputs, tensor = _only(output_tensors), _only(input_tensors)
        require_alike(tensor, outputs)
        request = self.team.allgather(memory(tensor), memories(outputs, staged), wait=_blocks(opts))
        return self._work([request], outputs, staged, opts)

    def allgather_coalesced(self, output_lists: Sequence[Tensors], input_list: Tensors,
                            opts: Any = c10d.AllgatherOptions()) -> Work:
        if any(len(outputs) != len(input_list) for outputs in output_lists):
            raise errors.ArgumentError(f"there are {len(input_list)} inputs; give each rank's list as many outputs")
        staged: Staged = []
        calls = []
        for tensor, *outputs in zip(input_list, *output_lists):
            require_alike(tensor, outputs, in_size=True)
            calls.append((memory(tensor), memories(outputs, staged)))
        requests = [self.team.allgather(data, out, wait=_blocks(opts)) for data, out in calls]
        return self._work(requests, [tensor for outputs in output_lists for tensor in outputs], staged, opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors,
                                    opts: Any = c10d.AllgatherOptions()) -> Work:
        staged: Staged = []
        requests = [self.team.allgather(data, out, wait=_blocks(opts)) for data, out in pairs(inputs, outputs, staged)]
        return self._work(requests, outputs, staged, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = c10d.AllgatherOptions()) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def gather(self, output_tensors: Sequence[Tensors], input_tensors: Tensors,
               opts: Any = c10d.GatherOptions()) -> Work:
        staged: Staged = []
        tensor = _only(input_tensors)
        outputs = _only(output_tensors) if opts.rootRank == self.team.rank else []
        require_alike(tensor, outputs, in_size=True)
        request = self.team.gather(memory(tensor), memories(outputs, staged) or None, opts.rootRank, wait=_blocks(opts))
        return self._work([request], outputs, staged, opts)

    def scatter(self, output_tensors: Tensors, input_tensors: Sequence[Tensors],
                opts: Any = c10d.ScatterOptions()) -> Work:
        staged: Staged = []
        tensor = _only(output_tensors)
        inputs = _only(input_tensors) if opts.rootRank == self.team.rank else []
        require_alike(tensor, inputs, in_size=True)
        request = self.team.scatter(memories(inputs) or None, memory(tensor, staged), opts.rootRank, wait=_blocks(opts))
        return self._work([request], output_tensors, staged, opts)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors,
                 opts: Any = c10d.AllToAllOptions()) -> Work:
        staged: Staged = []
        request = self.team.alltoall(memories(input_tensors), memories(output_tensors, staged), wait=_blocks(opts))
        return self._work([request], output_tensors, staged, opts)

    @_with_short_forms
    def all_to_all_single(self, output: Tensor, input: Tensor, output_split_sizes: Sequence[int],
                          input_split_sizes: Sequence[int], opts: Any) -> Work:
        staged: Staged = []
        require_alike(input, [output])
        request = self.team.alltoall(split_rows(input, input_split_sizes, self.team.size),
                                     split_rows(output, output_split_sizes, self.team.size, staged), wait=_blocks(opts))
        return self._work([request], [output], staged, opts)

    # The names under which releases of PyTorch before 2.13 call them.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = _with_short_forms(all_to_all_single.__wrapped__, "alltoall_base")

    # ---- Messages ----

    def _message(self, request: Request, tensors: Tensors, staged: Staged, purpose: str) -> Work:
        work = Message(self._completer, [request], tensors, staged)
        work.limit = Limit(self.team, self.seconds, purpose)
        return work

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        request = self.team.send(memory(_only(tensors)), dstRank, _checked_tag(tag), wait=False)
        return self._message(request, tensors, [], f"to send to rank {dstRank} with tag {tag}")

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        staged: Staged = []
        request = self.team.recv(memory(_only(tensors), staged), srcRank, _checked_tag(tag), wait=False)
        source = "any rank" if srcRank == ANY else f"rank {srcRank}"
        return self._message(request, tensors, staged, f"to receive from {source} with tag {tag}")

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, ANY, tag)

    # ---- The group ----

    def abort(self) -> None:
        self.team.abort("its process group was aborted")

    def shutdown(self) -> None:
        """Under `finally` after an exception, the other ranks may never join what is in flight."""
        self._close(drain=sys.exc_info()[0] is None)

    def _close(self, drain: bool) -> None:
        try:
            self.team.close(drain=drain)
        finally:
            self._completer.stop()

    # PyTorch keeps the following in a group's C++ backends, and a group written in Python has none.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> c10d.Store:
        return self._rendezvous.store

    def _get_backend_name(self) -> str:
        return NAME

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]


@atexit.register
def _close_groups() -> None:
    """A thread that completes a future while the interpreter exits would abort the process."""
    for group in list(_groups):
        group._close(drain=False)
