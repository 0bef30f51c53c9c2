"""lmngr.Agent. The C suite in tests/transfer covers the ways and the failures; this covers what Python adds."""
import array
import asyncio
import gc
import mmap
import os
import pathlib
import select
import signal
import subprocess
import sys
import tempfile
import threading
import unittest
import weakref

import lmngr
import numpy
from ranks import fork, join, raises

ROOT = pathlib.Path(__file__).parents[2]
MIB = 1 << 20
os.environ.update(LMNGR_TCP_INTERFACES="lo", LMNGR_TRANSPORTS="shm,tcp", LMNGR_ALLOW_PTRACE="1")

SERVER = """
import lmngr, sys
agent = lmngr.Agent()
region = agent.alloc(4 << 20, writable=True)
print(agent.address.hex(), region.descriptor.hex(), flush=True)
sys.stdin.read()
"""


class Case(unittest.TestCase):
    def setUp(self):
        self.agent, self.owner = lmngr.Agent(timeout=100), lmngr.Agent()
        self.addCleanup(self.agent.close)
        self.addCleanup(self.owner.close)
        self.peer = self.agent.connect(self.owner.address, timeout=100)
        self.ours = self.agent.alloc(4 * MIB)
        self.values = numpy.frombuffer(self.ours, numpy.int64)
        self.values[:] = numpy.arange(len(self.values))

    def stopped_server(self):
        """Returns it, with its peer and region, which blocks reach only by messages."""
        server = subprocess.Popen([sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.addCleanup(server.communicate)
        self.addCleanup(server.kill)
        address, descriptor = (bytes.fromhex(word.decode()) for word in server.stdout.readline().split())
        peer = self.agent.connect(address)
        remote = peer.open(descriptor, way="messages")
        server.send_signal(signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        return server, peer, remote


class Blocks(Case):
    def test_each_kind_of_memory_takes_its_way(self):
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            file.truncate(MIB)
            segment, pool = mmap.mmap(file.fileno(), MIB), lmngr.Pool(MIB, 1)
            block, heap = pool.alloc(), numpy.zeros(MIB, numpy.uint8)
            for way, region in [("mapping", self.owner.alloc(MIB, writable=True)),
                                ("mapping", self.owner.register(pool, writable=True)),
                                ("mapping", self.owner.register(block, writable=True)),
                                ("mapping", self.owner.register(segment, writable=True, fd=file.fileno())),
                                ("single-copy", self.owner.register(segment, writable=True)),
                                ("single-copy", self.owner.register(heap, writable=True))]:
                with region, self.peer.open(region.descriptor) as remote:
                    assert (remote.way, len(remote), remote.writable, len(region)) == (way, MIB, True, MIB)
                    self.values[:2] += 10
                    assert self.peer.put(self.ours, [0, 8], remote, [808, 800], 8, notify=b"done").wait(timeout=100)
                    assert list(numpy.frombuffer(region, numpy.int64)[100:102]) == list(self.values[1::-1])
                    [(sender, payload)] = self.owner.notifications()
                    assert payload == b"done" and sender == self.owner.connect(self.agent.address)

    def test_offsets_are_any_integers(self):
        region = self.owner.alloc(4096, writable=True)
        remote, seen = self.peer.open(region.descriptor), numpy.frombuffer(region, numpy.int64)
        for offsets in ([8, 24], (8, 24), range(8, 25, 16), array.array("q", [8, 24]), numpy.array([8, 24], "u8"),
                        numpy.array([8, 24], "i4"), numpy.array([8, 0, 24])[::2], numpy.array([8, 24], ">i8")):
            for length in (8, numpy.int64(8), numpy.array([8, 8])):
                seen[:] = 0
                self.peer.put(self.ours, offsets, remote, offsets, length).wait()
                assert list(seen[:5]) == [0, 1, 0, 3, 0]
        seen[:] = 0
        mistakes = [(TypeError, "float", numpy.array([0.0]), 8), (TypeError, "bytes", b"a", 8),
                    (ValueError, "negative", [-8], 8), (ValueError, "negative", [8], -1),
                    (ValueError, "out of range", [1 << 70], 8), (ValueError, "as many", [8, 8], 8),
                    (ValueError, "as many", [8], [8, 8])]
        for kind, pattern, offsets, length in mistakes:
            with raises(kind, pattern):
                self.peer.put(self.ours, offsets, remote, [0], length)
        assert not seen.any()

    def test_read_only_memory_stays_so(self):
        with raises(lmngr.ArgumentError, "read-only"):
            self.owner.register(b"weights", writable=True)
        theirs, ours = self.owner.register(b"weights!"), self.agent.register(bytes(8))
        remote = self.peer.open(theirs.descriptor)
        assert memoryview(theirs).readonly and not remote.writable
        for call, local in [(self.peer.put, self.ours), (self.peer.get, ours)]:
            with raises(lmngr.ArgumentError, "read-only"):
                call(local, 0, remote, 0, 8)
        self.peer.get(self.ours, 0, remote, 0, 8).wait()
        assert bytes(self.ours)[:8] == b"weights!"

    def test_a_view_outlives_the_close_of_its_region_and_agent(self):
        buffer, pool = bytearray(8), lmngr.Pool(4096, 1)
        regions = [self.owner.register(buffer), self.owner.register(pool), self.owner.alloc(4096, writable=True)]
        remote, view = self.peer.open(regions[2].descriptor), memoryview(regions[2])
        with raises(BufferError):
            buffer.clear()
        with raises(lmngr.StateError):
            pool.close()
        for region in regions:
            region.close()
        buffer.clear()
        pool.close()
        with raises(lmngr.Error, "closed the region"):
            self.peer.put(self.ours, 8, remote, 0, 8).wait()
        self.owner.close()
        for use in (lambda: memoryview(regions[2]), lambda: self.owner.alloc(1), self.owner.notifications):
            with raises(lmngr.StateError, "closed"):
                use()
        regions.clear()
        del region
        assert not any(view)

    def test_an_agent_in_a_cycle_is_freed(self):
        agent = lmngr.Agent()
        peer = agent.connect(agent.address)
        region = agent.alloc(16, writable=True)
        agent.parts = [peer, region, remote := peer.open(region.descriptor), peer.put(region, 0, remote, 8, 8)]
        assert agent.parts[-1].wait()
        descriptors, watched = len(os.listdir("/proc/self/fd")), weakref.ref(agent)
        del agent, peer, region, remote
        gc.collect()
        assert watched() is None and len(os.listdir("/proc/self/fd")) < descriptors

    def test_a_forked_child_is_refused_and_harms_nothing(self):
        def child():
            for use in (lambda: self.agent.alloc(1), lambda: self.peer.notify(b""), lambda: memoryview(self.ours)):
                with raises(lmngr.StateError, "forked child"):
                    use()
            self.agent.close()
            del self.ours, self.peer, self.values

        assert join(fork(child)) == 0
        assert self.peer.notify(b"still here").wait()
        assert select.select([self.owner], [], [], 0)[0] and len(self.owner.notifications()) == 1


class Waiting(Case):
    def test_a_wait_ends_with_the_time_ctrl_c_or_a_cancel(self):
        server, peer, remote = self.stopped_server()
        transfer = peer.get(self.ours, 0, remote, 0, 8)
        assert not transfer.wait(timeout=0) and not transfer.wait(timeout=0.01) and not transfer.done()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            transfer.wait()
        threading.Timer(0.05, transfer.cancel).start()
        with raises(lmngr.AbortedError, "cancelled"):
            transfer.wait()

    def test_a_dropped_transfer_keeps_its_memory_and_goes_on(self):
        server, peer, remote = self.stopped_server()
        peer.put(self.agent.register(numpy.full(MIB, 7, numpy.uint8)), 0, remote, 0, MIB)
        server.send_signal(signal.SIGCONT)
        while self.values.view(numpy.uint8)[MIB - 1] != 7:
            peer.get(self.ours, 0, remote, 0, MIB).wait()

    def test_asyncio_goes_on_while_transfers_and_notifications_are_awaited(self):
        server, peer, remote = self.stopped_server()

        async def main():
            transfers = [peer.put(self.ours, i * 4096, remote, i * 4096, 4096) for i in range(1000)]
            with raises(asyncio.TimeoutError):
                await asyncio.wait_for(transfers[0], 0.02)
            with raises(asyncio.TimeoutError):
                await asyncio.wait_for(self.owner.notifications_async(), 0.02)
            asyncio.get_running_loop().call_later(0.02, server.send_signal, signal.SIGCONT)
            assert await asyncio.gather(*transfers) == [True] * 1000
            listener = asyncio.ensure_future(self.owner.notifications_async())
            await self.peer.notify(b"hello")
            assert [payload for _, payload in await listener] == [b"hello"]

        asyncio.run(main())

    def test_closing_the_agent_wakes_those_who_wait(self):
        server, peer, remote = self.stopped_server()

        async def main():
            waits = [peer.get(self.ours, 0, remote, 0, 8), self.agent.notifications_async(),
                     asyncio.to_thread(self.agent.notifications, None)]
            asyncio.get_running_loop().call_later(0.05, self.agent.close)
            return await asyncio.gather(*waits, return_exceptions=True)

        assert list(map(type, asyncio.run(main()))) == [lmngr.AbortedError, lmngr.StateError, lmngr.StateError]


class Programs(unittest.TestCase):
    def test_the_example_moves_a_kv_cache(self):
        with tempfile.TemporaryDirectory() as folder:
            sides = [subprocess.Popen([sys.executable, ROOT / "examples/transfer/kv_cache.py", role, f"{folder}/card"],
                                      stdout=subprocess.PIPE, text=True) for role in ("prefill", "decode")]
            for side in sides:
                self.addCleanup(side.kill)
            decoded, prefilled = (side.communicate(timeout=200)[0] for side in reversed(sides))
        assert "can be freed" in prefilled and decoded == "768 pages of 16384 bytes came by mapping\n"


if __name__ == "__main__":
    unittest.main()
