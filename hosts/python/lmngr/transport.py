"""PyTorch's one-sided transport on lmngr.Agent: torch.distributed._transport.new_transport("lmngr")."""
from __future__ import annotations

import asyncio
import builtins
import collections
import concurrent.futures
import contextlib
import dataclasses
import threading
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

import torch
from torch.distributed import Work
from torch.distributed._transport import Notification, Transport
from torch.distributed._transport._api import _slice_range, _subrange
from torch.distributed._transport._serialization import _WireDescriptor
from torch.distributed._transport._work import _validate_timeout

from . import Agent, Error, Peer, Region, RemoteRegion, Transfer

# A timeout bounds a caller's wait and not the transfer, so the agent never gives up on a peer that is only silent.
_AGENT_TIMEOUT = 1e8
_LONGEST_NAME = 255
_LONGEST_NOTIFICATION = 32 << 10
_MOST_OPEN_REGIONS = 1 << 16

# Peers may use registered memory when the program no longer refers to its transport.
_exposing: set[LmngrTransport] = set()


def _with_name(name: str, rest: bytes) -> bytes:
    return bytes([len(name.encode())]) + name.encode() + rest


def _split_name(data: bytes) -> tuple[str, bytes]:
    end = 1 + data[0] if data else 0
    return data[1:end].decode(errors="replace"), data[end:]


@dataclasses.dataclass(frozen=True)
class LmngrRemoteBuffer(_WireDescriptor):
    """A range of a peer's registered tensor."""

    _backend = "lmngr"
    _fields = {"agent_name": str, "descriptor": bytes, "offset": int, "length": int}

    agent_name: str
    descriptor: bytes = dataclasses.field(repr=False)
    offset: int
    length: int

    @property
    def peer_id(self) -> str:
        return self.agent_name

    def slice(self, offset: int | None = None, length: int | None = None) -> LmngrRemoteBuffer:
        start, size = _subrange(self.length, offset, length, "remote buffer")
        return dataclasses.replace(self, offset=self.offset + start, length=size)

    def __getitem__(self, key: builtins.slice) -> LmngrRemoteBuffer:
        return self.slice(*_slice_range(self.length, key))


class LmngrMemory:
    """A registered tensor. Registering the same bytes again gives the same object."""

    def __init__(self, transport: LmngrTransport, tensor: torch.Tensor, region: Region) -> None:
        self._transport, self._tensor = transport, tensor
        self._region: Region | None = region
        self._address, self._length = tensor.data_ptr(), tensor.nbytes
        self._storage_address = tensor.untyped_storage().data_ptr()

    def _open_region(self) -> Region:
        if self._region is None:
            raise RuntimeError("memory has been unregistered")
        return self._region

    def _range(self, offset: int | None, length: int | None) -> tuple[int, int]:
        self._open_region()
        return _subrange(self._length, offset, length)

    def to_view(self, offset: int | None = None, length: int | None = None) -> LmngrMemoryView:
        return LmngrMemoryView(self, *self._range(offset, length))

    def to_mutable_view(self, offset: int | None = None, length: int | None = None) -> LmngrMutableMemoryView:
        return LmngrMutableMemoryView(self, *self._range(offset, length))

    def to_remote_buffer(self, *, timeout: float | None = None) -> LmngrRemoteBuffer:
        self._transport._check_open(timeout)
        return LmngrRemoteBuffer(self._transport.peer_id, self._open_region().descriptor, 0, self._length)


class LmngrMemoryView:
    """A range of a registered tensor."""

    def __init__(self, memory: LmngrMemory, offset: int, length: int) -> None:
        self._memory, self._offset, self._length = memory, offset, length

    def size(self) -> int:
        return self._length

    def slice(self, offset: int | None = None, length: int | None = None) -> Any:
        self._memory._open_region()
        start, size = _subrange(self._length, offset, length, "view")
        return type(self)(self._memory, self._offset + start, size)

    def __getitem__(self, key: builtins.slice) -> Any:
        return self.slice(*_slice_range(self._length, key))


class LmngrMutableMemoryView(LmngrMemoryView):
    """One that a read may write to."""

    writable: Literal[True] = True


class _Operation:
    """A transfer, which may still be waiting for its remote region to be opened."""

    def __init__(self, memory: LmngrMemory | None, transfer: Transfer | None = None,
                 starting: concurrent.futures.Future[Transfer] | None = None) -> None:
        """With neither a transfer nor one that is starting, it has succeeded."""
        self.memory, self._transfer, self._starting = memory, transfer, starting

    def wait(self, seconds: float) -> bool:
        """Raises if it failed."""
        if self._starting and not self._transfer:
            deadline = time.monotonic() + seconds
            if not concurrent.futures.wait([self._starting], seconds).done:
                return False
            self._transfer, seconds = self._starting.result(), max(0.0, deadline - time.monotonic())
        return not self._transfer or self._transfer.wait(seconds)

    def outcome(self) -> tuple[bool, Exception | None]:
        """Whether it has finished, and why it failed."""
        try:
            return self.wait(0), None
        except Exception as error:
            return True, error

    def when_done(self, function: Callable[[], object]) -> None:
        def started(_: object) -> None:
            if self.outcome()[0] or not self._transfer:
                function()
            else:
                self._transfer.add_done_callback(lambda _: function())

        if self._starting:
            self._starting.add_done_callback(started)
        else:
            started(None)


def _wait(operation: _Operation, seconds: float) -> None:
    if not operation.wait(seconds):
        raise TimeoutError("transport wait timed out; operation remains pending")


class _Work(Work):
    def __init__(self, operation: _Operation, timeout: float) -> None:
        super().__init__()
        self._operation, self._timeout = operation, timeout

    def is_completed(self) -> bool:
        return self._operation.outcome()[0]

    def is_success(self) -> bool:
        return self._operation.outcome() == (True, None)

    def exception(self) -> Exception | None:
        return self._operation.outcome()[1]

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        _validate_timeout(timeout.total_seconds())
        _wait(self._operation, timeout.total_seconds() or self._timeout)
        return True

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return []

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        operation = self._operation

        def settle() -> None:
            if error := operation.outcome()[1]:
                future.set_exception(error)
            else:
                future.set_result([])

        operation.when_done(settle)
        return future


class _Connection:
    """A peer and its regions. Opening one takes a round trip, which an asynchronous call leaves to a thread."""

    def __init__(self, url: bytes, peer: Peer) -> None:
        self.url, self.peer = url, peer
        self.regions: collections.OrderedDict[bytes, RemoteRegion] = collections.OrderedDict()
        self._lock = threading.Lock()  # guards changes of `regions`, and the jobs
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()  # the first is running

    def open(self, descriptor: bytes, timeout: float | None) -> RemoteRegion:
        remote = self.regions.get(descriptor)
        if remote is None:
            remote = self.peer.open(descriptor, timeout)
            with self._lock:
                self.regions[descriptor] = remote
                if len(self.regions) > _MOST_OPEN_REGIONS:
                    self.regions.popitem(last=False)
        return remote

    def start_later(self, start: Callable[[], Transfer]) -> concurrent.futures.Future[Transfer]:
        future: concurrent.futures.Future[Transfer] = concurrent.futures.Future()

        def job() -> None:
            try:
                future.set_result(start())
            except Exception as error:
                future.set_exception(error)

        with self._lock:
            if not self._jobs:
                threading.Thread(target=self._run_jobs, args=(job,), name="lmngr-open", daemon=True).start()
            self._jobs.append(job)
        return future

    def _run_jobs(self, job: Callable[[], None] | None) -> None:
        while job:
            job()
            with self._lock:
                self._jobs.popleft()
                job = self._jobs[0] if self._jobs else None


class LmngrTransport(Transport):
    """The contract is that of Transport, for CPU tensors. It takes NIXL's own options too, and ignores them."""

    def __init__(self, device: torch.device | str | None = None, *, agent_name: str | None = None,
                 timeout: float = 30.0, plugin: str = "", num_threads: int = 0, capture_telemetry: bool = False,
                 backend_options: dict[str, str] | None = None) -> None:
        super().__init__(device)
        if self.device is not None and self.device.type != "cpu":
            raise ValueError("the lmngr transport takes only CPU tensors")
        _validate_timeout(timeout)
        self._name = agent_name or f"torch-{uuid.uuid4().hex}"
        if len(self._name.encode()) > _LONGEST_NAME:
            raise ValueError(f"agent_name has more than {_LONGEST_NAME} bytes")
        self._default_timeout = self._timeout = timeout
        self._agent = Agent(timeout=_AGENT_TIMEOUT)
        self._lock = threading.RLock()  # guards the rest
        self._connections: dict[str, _Connection] = {}
        self._memories: dict[tuple[int, int], LmngrMemory] = {}
        self._views: collections.Counter[int] = collections.Counter()  # registered, by their storage's address
        self._storages: dict[int, Region] = {}  # those with several views, which then share one registration
        self._pending: set[_Operation] = set()  # and some that have finished
        self._prune_at = 0
        self._closing = False

    @staticmethod
    def supported() -> bool:
        return True

    def _seconds(self, timeout: float | None) -> float:
        _validate_timeout(timeout)
        return self._timeout if timeout is None else timeout

    def _check_open(self, timeout: float | None) -> float:
        if self._closing:
            raise RuntimeError("transport is closed")
        return self._seconds(timeout)

    # ---- Peers ----

    @property
    def peer_id(self) -> str:
        return self._name

    def bind(self, *, timeout: float | None = None) -> bytes:
        self._check_open(timeout)
        return _with_name(self._name, self._agent.address)

    def connect(self, peer_url: bytes, *, timeout: float | None = None) -> int:
        seconds = self._check_open(timeout)
        name, address = _split_name(peer_url)
        known = self._connections.get(name)
        if not known or known.url != peer_url:
            self._connections[name] = _Connection(peer_url, self._agent.connect(address, seconds))
        return 0

    def connected(self) -> bool:
        return bool(self._connections) and not self._closing

    # ---- Memory ----

    def register_memory(self, tensor: torch.Tensor, *, timeout: float | None = None) -> LmngrMemory:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError("tensor must be a torch.Tensor")
        if not tensor.is_cpu or not tensor.is_contiguous() or tensor.numel() == 0:
            raise ValueError("the lmngr transport requires a contiguous CPU tensor that is not empty")
        key, storage = (tensor.data_ptr(), tensor.nbytes), tensor.untyped_storage()
        with self._lock:
            self._check_open(timeout)
            if key not in self._memories:
                base = storage.data_ptr()
                if self._views[base] and base not in self._storages:
                    self._storages[base] = self._agent.register((storage, base, storage.nbytes()), writable=True)
                self._memories[key] = LmngrMemory(self, tensor, self._agent.register(tensor, writable=True))
                self._views[base] += 1
                _exposing.add(self)
            return self._memories[key]

    def unregister_memory(self, memory: Any, *, timeout: float | None = None) -> None:
        with self._lock:
            self._check_open(timeout)
            if not isinstance(memory, LmngrMemory) or memory._transport is not self:
                raise TypeError("memory was not registered by this transport")
            if any(operation.memory is memory for operation in self._unfinished()):
                raise RuntimeError("memory has pending transfers; wait before unregistering")
            self._release(memory)

    def _release(self, memory: LmngrMemory) -> None:
        if memory._region is None:
            return
        memory._region.close()
        memory._region = None
        del self._memories[memory._address, memory._length]
        base = memory._storage_address
        self._views[base] -= 1
        if not self._views[base]:
            del self._views[base]
            self._storages.pop(base, None)
        if not self._memories:
            _exposing.discard(self)

    # ---- Transfers ----

    def _unfinished(self) -> set[_Operation]:
        self._pending = {operation for operation in self._pending if not operation.outcome()[0]}
        self._prune_at = 2 * len(self._pending) + 16
        return self._pending

    def _track(self, operation: _Operation) -> _Operation:
        (self._unfinished() if len(self._pending) >= self._prune_at else self._pending).add(operation)
        return operation

    def _check_transfer(self, local_buffer: Any, remote_buffer: Any, *, mutable: bool) -> None:
        kind = LmngrMutableMemoryView if mutable else LmngrMemoryView
        if not isinstance(local_buffer, kind) or local_buffer._memory._transport is not self:
            raise TypeError(f"local_buffer is not a {'mutable ' * mutable}view of memory registered by this transport")
        if not isinstance(remote_buffer, LmngrRemoteBuffer):
            raise TypeError("remote_buffer was not registered by an lmngr transport")
        if remote_buffer.agent_name not in self._connections:
            raise ValueError("remote buffer does not belong to a connected peer")
        if local_buffer.size() > remote_buffer.length:
            raise ValueError("local view does not fit in the remote buffer")
        memory = local_buffer._memory
        memory._open_region()
        if (memory._tensor.data_ptr(), memory._tensor.nbytes) != (memory._address, memory._length):
            raise RuntimeError("registered tensor was resized or its storage was replaced")

    def _move(self, view: Any, remote: Any, reads: bool, async_op: bool, timeout: float | None,
              notification: bytes | None) -> int | Work:
        seconds = self._check_open(timeout)
        deadline = time.monotonic() + seconds
        self._check_transfer(view, remote, mutable=reads)
        if notification is not None:
            self._check_notification(notification)
            if view.size() == 0:
                raise ValueError("zero-byte transfers cannot carry notifications")
            notification = _with_name(self._name, notification)
        connection = self._connections[remote.agent_name]

        def start() -> Transfer:
            move = connection.peer.get if reads else connection.peer.put
            return move(view._memory._open_region(), view._offset, connection.open(remote.descriptor, None),
                        remote.offset, view.size(), notification)

        with self._lock:
            self._check_open(timeout)
            if view.size() == 0:
                operation = _Operation(None)
            elif remote.descriptor in connection.regions:
                operation = self._track(_Operation(view._memory, start()))
            else:
                operation = self._track(_Operation(view._memory, starting=connection.start_later(start)))
        if async_op:
            return _Work(operation, seconds)
        _wait(operation, max(0.0, deadline - time.monotonic()))
        return 0

    def write(self, local_buffer: Any, remote_buffer: Any, *, async_op: bool = False, timeout: float | None = None,
              notification: bytes | None = None) -> int | Work:
        return self._move(local_buffer, remote_buffer, False, async_op, timeout, notification)

    def read(self, local_buffer: Any, remote_buffer: Any, *, async_op: bool = False, timeout: float | None = None,
             notification: bytes | None = None) -> int | Work:
        return self._move(local_buffer, remote_buffer, True, async_op, timeout, notification)

    # ---- Notifications ----

    def max_notification_size(self) -> int:
        return _LONGEST_NOTIFICATION

    def send_notification(self, peer: str, payload: bytes, *, timeout: float | None = None) -> Work:
        self._check_notification(payload)
        with self._lock:
            seconds = self._check_open(timeout)
            if peer not in self._connections:
                raise ValueError("peer is not connected")
            self._track(_Operation(None, self._connections[peer].peer.notify(_with_name(self._name, payload))))
        return _Work(_Operation(None), seconds)

    def wait_notifications(self, *, timeout: float | None = None) -> list[Notification]:
        received = self._agent.notifications(self._check_open(timeout))
        return [Notification(*_split_name(notification.payload)) for notification in received]

    # ---- Closing ----

    def _begin_closing(self) -> list[_Operation]:
        with self._lock:
            self._closing = True
            return list(self._unfinished())

    def _finish_closing(self, drained: list[_Operation]) -> None:
        """A notification that has not been delivered in time holds no memory, and is given up."""
        outcomes = [operation.outcome() for operation in drained if operation.memory]
        if not all(is_done for is_done, _ in outcomes):
            raise TimeoutError("transport close timed out; operations remain pending")
        with self._lock:
            self._agent.close()
            for memory in list(self._memories.values()):
                self._release(memory)
            self._connections.clear()
            self._pending.clear()
        for _, error in outcomes:
            if error:
                raise error

    def close(self, *, timeout: float | None = None) -> None:
        deadline = time.monotonic() + self._seconds(timeout)
        pending = self._begin_closing()
        for operation in pending:
            with contextlib.suppress(Error):
                operation.wait(max(0.0, deadline - time.monotonic()))
        self._finish_closing(pending)

    async def close_async(self, *, timeout: float | None = None) -> None:
        deadline = time.monotonic() + self._seconds(timeout)
        pending = self._begin_closing()
        for operation in pending:
            while not operation.outcome()[0] and time.monotonic() < deadline:
                await asyncio.sleep(0.001)
        await asyncio.to_thread(self._finish_closing, pending)
