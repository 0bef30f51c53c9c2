"""One end of each engine that compare.py measures. Everything stays on loopback."""
import ctypes
import importlib
import os
import socket
from collections.abc import Callable
from typing import Any

numpy: Any = importlib.import_module("numpy")

MEMORY = 256 << 20
SIZES = [4 << 10, 16 << 10, 128 << 10, 2 << 20]


class Engine:
    """The target gives its card to the initiator, which then moves blocks by their numbers."""

    memory: Any

    def __init__(self, is_target: bool, over_tcp: bool, bare: Any) -> None:
        self.is_target, self.over_tcp, self.bare = is_target, over_tcp, bare
        self.memory = numpy.zeros(MEMORY, numpy.uint8)
        self.start()

    def start(self) -> None:
        raise NotImplementedError

    def card(self) -> Any:
        raise NotImplementedError

    def connect(self, card: Any) -> None:
        raise NotImplementedError

    def prepare(self, puts: bool, here: Any, there: Any, size: int) -> Callable[[], object]:
        """What is timed. The numbers are first put in the form that suits the engine."""
        raise NotImplementedError

    def serve(self, puts: bool, there: Any, size: int) -> None:
        """What the target's program must do meanwhile."""


class LmngrHeap(Engine):
    def start(self) -> None:
        os.environ.update(LMNGR_TCP_INTERFACES="lo", LMNGR_TRANSPORTS="tcp" if self.over_tcp else "shm,tcp",
                          LMNGR_ALLOW_PTRACE="1")
        self.agent = importlib.import_module("lmngr").Agent()
        self.region = self.make_region()

    def make_region(self) -> Any:
        return self.agent.register(self.memory, writable=True)

    def card(self) -> Any:
        return self.agent.address, self.region.descriptor

    def connect(self, card: Any) -> None:
        self.peer = self.agent.connect(card[0])
        self.remote = self.peer.open(card[1])

    def prepare(self, puts: bool, here: Any, there: Any, size: int) -> Callable[[], object]:
        move, offsets, remote_offsets = self.peer.put if puts else self.peer.get, here * size, there * size
        return lambda: move(self.region, offsets, self.remote, remote_offsets, size).wait()


class LmngrShared(LmngrHeap):
    def make_region(self) -> Any:
        region = self.agent.alloc(MEMORY, writable=True)
        self.memory = numpy.frombuffer(region, numpy.uint8)
        return region


class Nixl(Engine):
    """With lists of blocks that are prepared once, and a progress thread only where it is needed."""

    def start(self) -> None:
        os.environ.update(UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR", **({"UCX_TLS": "tcp"} if self.over_tcp else {}))
        nixl = importlib.import_module("nixl")
        config = nixl.nixl_agent_config(enable_prog_thread=self.is_target, enable_listen_thread=False, backends=["UCX"])
        self.agent = nixl.nixl_agent("target" if self.is_target else "initiator", config)
        self.agent.register_memory([(self.memory.ctypes.data, MEMORY, 0, "")], "DRAM")

    def card(self) -> Any:
        return self.agent.get_agent_metadata(), self.memory.ctypes.data

    def blocks(self, side: str, base: int, size: int) -> Any:
        return self.agent.prep_xfer_dlist(side, [(base + at, size, 0) for at in range(0, MEMORY, size)], "DRAM")

    def connect(self, card: Any) -> None:
        self.agent.add_remote_agent(card[0])
        self.lists = {size: (self.blocks("NIXL_INIT_AGENT", self.memory.ctypes.data, size),
                             self.blocks("target", card[1], size)) for size in SIZES}

    def prepare(self, puts: bool, here: Any, there: Any, size: int) -> Callable[[], object]:
        (ours, theirs), here, there = self.lists[size], here.astype(numpy.int32), there.astype(numpy.int32)

        def move() -> None:
            handle = self.agent.make_prepped_xfer("WRITE" if puts else "READ", ours, here, theirs, there)
            state = self.agent.transfer(handle)
            while state == "PROC":
                state = self.agent.check_xfer_state(handle)
            handle.release()
            if state != "DONE":
                raise RuntimeError(f"NIXL says {state}")

        return move


class Mooncake(Engine):
    """Without RDMA it has only TCP, also within a host. Its queue refuses a batch of many thousands."""

    def start(self) -> None:
        os.environ.update(MC_FORCE_TCP="1", MC_TCP_BIND_ADDRESS="127.0.0.1", MC_TCP_ENABLE_CONNECTION_POOL="1",
                          MC_LOG_LEVEL="ERROR", GLOG_minloglevel="2")
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        if (self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
                or self.engine.register_memory(self.memory.ctypes.data, MEMORY)):
            raise RuntimeError("Mooncake did not start")

    def card(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.memory.ctypes.data

    def connect(self, card: Any) -> None:
        self.target, self.base = card

    def prepare(self, puts: bool, here: Any, there: Any, size: int) -> Callable[[], object]:
        batch = self.engine.batch_transfer_sync_write if puts else self.engine.batch_transfer_sync_read
        ours, theirs = self.memory.ctypes.data + here * size, self.base + there * size
        parts = [(ours[at:at + 1024].tolist(), theirs[at:at + 1024].tolist()) for at in range(0, len(here), 1024)]

        def move() -> None:
            for local, remote in parts:
                if batch(self.target, local, remote, [size] * len(local)):
                    raise RuntimeError("Mooncake failed a batch")

        return move


def pointer(array: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


class Bare(Engine):
    """memcpy() on one thread between two mappings of huge pages, or writev() to readv(), with no protocol."""

    def start(self) -> None:
        if self.over_tcp:
            self.socket = socket.create_server(("127.0.0.1", 0))
        else:
            self.far = numpy.ones(MEMORY, numpy.uint8)

    def card(self) -> Any:
        return self.socket.getsockname() if self.over_tcp else None

    def connect(self, card: Any) -> None:
        if self.over_tcp:
            self.socket = socket.create_connection(card)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def stream(self, sends: bool, offsets: Any, size: int) -> None:
        fd = self.socket.fileno()
        if self.bare.bare_socket(fd, sends, pointer(self.memory), pointer(offsets), len(offsets), size):
            raise OSError("the bare socket failed")

    def prepare(self, puts: bool, here: Any, there: Any, size: int) -> Callable[[], object]:
        ours, theirs = here * size, there * size

        def over_socket() -> None:
            self.socket.send(b"?")
            self.stream(puts, ours, size)
            self.socket.recv(1)

        def in_memory() -> None:
            sides = [(pointer(self.far), pointer(theirs)), (pointer(self.memory), pointer(ours))]
            self.bare.bare_copy(*sides[not puts], *sides[puts], len(ours), size)

        return over_socket if self.over_tcp else in_memory

    def serve(self, puts: bool, there: Any, size: int) -> None:
        if not self.over_tcp:
            return
        if self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            self.socket = self.socket.accept()[0]
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.recv(1)
        self.stream(not puts, there * size, size)
        self.socket.send(b"!")


ENGINES = {"lmngr": LmngrShared, "lmngr-heap": LmngrHeap, "nixl": Nixl, "mooncake": Mooncake, "bare": Bare}
