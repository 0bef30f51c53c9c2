"""Pools, blocks, contexts and the cache."""
import ctypes
import gc
import mmap
import os
import signal
import sys
import threading
import unittest
import weakref

import lmngr
import numpy
from ranks import fork, join, raises


class Device:
    """Keeps the ranges that are registered with it."""

    def __init__(self):
        self.ranges = []
        self.context = lmngr.Context("device", self.register, self.ranges.remove, pins=False)

    def register(self, address, length):
        self.ranges.append(range(address, address + length))
        return self.ranges[-1]


def refuse(*args):
    raise OSError("the device is full")


class Pools(unittest.TestCase):
    def test_the_package_leaves_pytorch_alone(self):
        assert "torch" not in sys.modules

    def test_numpy_sees_a_block_in_place(self):
        with lmngr.Pool(8192, 2, alignment=4096) as pool, pool.alloc() as block:
            values = numpy.frombuffer(block, numpy.float32)
            values[:] = 2
            assert (len(block), values.ctypes.data, block.address % 4096) == (8192, block.address, 0)
            assert memoryview(block).cast("f")[2047] == 2
            assert pool.info()["lent"] == 1
            del values

    def test_a_view_keeps_its_block_and_pool(self):
        pool = lmngr.Pool(4096, 1)
        block = pool.alloc()
        view = numpy.frombuffer(block, numpy.uint8)[100:]
        with raises(BufferError, "1 views"):
            block.free()
        with raises(lmngr.StateError, "1 blocks are lent"):
            pool.close()
        del block
        with raises(lmngr.ExhaustedError):
            pool.alloc()
        del pool
        gc.collect()
        view[:] = 7
        assert view.sum() == 7 * 3996

    def test_a_freed_block_and_a_closed_pool_refuse_use(self):
        pool = lmngr.Pool(4096, 1)
        block = pool.alloc()
        block.free()
        other = pool.alloc()
        block.free()
        assert pool.info()["lent"] == 1
        for use in (memoryview, len, lambda block: block.address):
            with raises(lmngr.StateError, "freed"):
                use(block)
        del other
        pool.close()
        pool.close()
        for use in (pool.alloc, pool.info, pool.trim):
            with raises(lmngr.StateError, "closed"):
                use()

    def test_a_pool_grows_and_is_trimmed(self):
        pool = lmngr.Pool(4096, 2, max_list_size=4)
        blocks = [pool.alloc() for _ in range(4)]
        assert len({block.address for block in blocks}) == 4
        del blocks
        assert pool.trim() == 2

    def test_a_wait_for_a_block_ends_with_a_block_the_time_or_ctrl_c(self):
        pool = lmngr.Pool(4096, 1)
        block = pool.alloc()
        with raises(TimeoutError, "no block came back"):
            pool.alloc(timeout=0.06)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            pool.alloc(timeout=None)
        threading.Timer(0.05, block.free).start()
        assert len(pool.alloc(timeout=None)) == 4096

    def test_bad_arguments_are_explained(self):
        for arguments, pattern in [({"alignment": 3}, "power of two"), ({"block_size": -1}, "negative"),
                                   ({"huge_pages": "yes"}, "off, prefer, require")]:
            with raises(ValueError, pattern):
                lmngr.Pool(**arguments)
        with raises(TypeError, "lmngr.Context"):
            lmngr.Pool(contexts=[1])
        with raises(TypeError):
            lmngr.Block()

    def test_a_pool_is_registered_with_each_context_until_it_goes(self):
        device, other = Device(), Device()
        block = lmngr.Pool(contexts=[device.context, lmngr.Context.shared_memory()]).alloc()
        assert block.address in block.handle(device.context)
        with raises(lmngr.Error, "not registered"):
            block.handle(other.context)
        del block
        assert device.ranges == []

    def test_a_refusal_is_the_cause_and_leaves_nothing_registered(self):
        device = Device()
        with self.assertRaises(lmngr.Error) as caught:
            lmngr.Pool(contexts=[device.context, lmngr.Context("full", refuse, refuse, pins=False)])
        assert caught.exception.status == "LMNGR_ERR_REGISTER"
        assert isinstance(caught.exception.__cause__, OSError)
        assert device.ranges == []

    def test_a_forked_child_may_drop_a_block(self):
        blocks = [lmngr.Pool(4096, 1).alloc()]
        memoryview(blocks[0])[0] = 9
        assert join(fork(blocks.clear)) == 0
        assert memoryview(blocks[0])[0] == 9


class Caches(unittest.TestCase):
    def setUp(self):
        self.device = Device()
        self.cache = lmngr.Cache([self.device.context])
        self.memory = mmap.mmap(-1, 1 << 16, mmap.MAP_PRIVATE)

    def test_a_second_get_hits_until_the_memory_is_released(self):
        for _ in range(3):
            with self.cache.get(self.memory) as registration:
                assert len(registration.handle(self.device.context)) >= len(self.memory)
        stats = self.cache.stats()
        assert stats["hits"] + stats["misses"] == 3
        assert stats["hits"] == 2 or stats["uncached"] == 3  # The kernel may deny userfaultfd.
        self.memory.madvise(mmap.MADV_DONTNEED)
        self.cache.get(self.memory).release()
        assert self.cache.stats()["misses"] == stats["misses"] + 1
        self.cache.flush()
        assert self.device.ranges == []

    def test_a_registration_keeps_its_buffer_and_cache(self):
        registration = self.cache.get(self.memory)
        with raises(BufferError):
            self.memory.close()
        with raises(lmngr.StateError, "1 registrations"):
            self.cache.close()
        registration.release()
        with raises(lmngr.StateError, "released"):
            registration.handle(self.device.context)
        self.cache.close()
        assert self.device.ranges == []
        with raises(lmngr.StateError, "closed"):
            self.cache.get(self.memory)
        self.memory.close()

    def test_a_failed_get_holds_nothing(self):
        with raises(lmngr.Error, "max_bytes|MAX_BYTES"):
            lmngr.Cache([self.device.context], max_bytes=4096).get(self.memory)
        with raises(lmngr.ArgumentError):
            self.cache.get(b"")
        self.memory.close()
        self.cache.close()

    def test_threads_share_a_cache_whose_context_is_in_python(self):
        cache = lmngr.Cache([self.device.context], max_entries=8)
        covered = []

        def churn():
            for _ in range(100):
                values = numpy.ones(1 << 16)
                with cache.get(values) as registration:
                    covered.append(values.ctypes.data in registration.handle(self.device.context))

        threads = [threading.Thread(target=churn) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        cache.close()
        assert covered == [True] * 400 and self.device.ranges == []

    def test_gets_inside_a_stable_hold_register_nothing(self):
        values = numpy.frombuffer(mmap.mmap(-1, 1 << 20), numpy.uint8)
        with self.cache.get(values, stable=True):
            for start in range(10000):
                self.cache.get(values[start * 100:][:64], stable=start % 2).release()
            assert len(self.device.ranges) == self.cache.stats()["misses"] == 1
        assert self.device.ranges == []


class Buffers(unittest.TestCase):
    def setUp(self):
        self.team = lmngr.Team()
        self.addCleanup(self.team.close)
        self.cache = lmngr.Cache([Device().context])
        self.calls = [self.cache.get, self.team.bcast, lambda data: self.team.allgather(data, data)]

    def test_every_call_takes_the_same_kinds(self):
        values = numpy.arange(8)
        for data in (values, bytearray(8), memoryview(values), mmap.mmap(-1, 8), (values, values.ctypes.data, 64),
                     values.astype("datetime64[s]"), numpy.zeros(3, [("Odd", "i4"), ("O", "f8")]),
                     lmngr.Pool(4096, 1).alloc(), (ctypes.c_int * 4)()):
            for call in self.calls:
                call(data)
        for call in self.calls:
            with raises(TypeError, "not str"):
                call("text")
            with raises(ValueError, "not contiguous"):
                call(values[::2])

    def test_python_objects_are_refused_at_any_depth(self):
        mixed = numpy.zeros(2, [("number", "i8"), ("thing", "O")])
        for data in (numpy.zeros(2, object), mixed, mixed[["number"]], memoryview(mixed), (ctypes.py_object * 2)(),
                     numpy.zeros(2, [("inner", [("things", "O", (2,))])]),
                     numpy.zeros(2, [("when", "datetime64[s]"), ("thing", "O")])):
            for call in self.calls:
                with raises(lmngr.ArgumentError, "Python objects"):
                    call(data)

    def test_a_consumer_that_releases_its_view_but_keeps_the_exporter_keeps_the_block(self):
        """torch.frombuffer() does so."""
        pool = lmngr.Pool(4096, 1)
        block = pool.alloc()
        with memoryview(block) as view:
            exporter = view.obj
        with raises(BufferError, "1 views"):
            block.free()
        del exporter
        block.free()
        pool.close()


class Owner:
    """Its own methods are its context's callbacks, and its handles refer to it."""

    registered = 0

    def __init__(self, order):
        context = lmngr.Context("nic", self.register, self.deregister, pins=False)
        makers = {"pool": lambda: lmngr.Pool(4096, 2, contexts=[context]), "cache": lambda: lmngr.Cache([context])}
        self.parts = {name: makers[name]() for name in order}
        self.block = self.parts["pool"].alloc()
        self.holds = [self.parts["cache"].get(data, stable=True) for data in (self.block, bytearray(10))]

    def register(self, address, length):
        Owner.registered += 1
        return self, address

    def deregister(self, handle):
        assert handle[0].parts
        Owner.registered -= 1


class Cycles(unittest.TestCase):
    def test_objects_in_a_cycle_are_deregistered_and_freed(self):
        gc.collect()
        descriptors = len(os.listdir("/proc/self/fd"))
        owners = [weakref.ref(Owner(order)) for order in (["pool", "cache"], ["cache", "pool"]) * 50]
        gc.collect()
        assert not any(owner() for owner in owners)
        assert not any(isinstance(found, Owner) for found in gc.get_objects())
        assert Owner.registered == 0 and len(os.listdir("/proc/self/fd")) <= descriptors

    def test_a_team_that_keeps_its_own_request_is_freed(self):
        team = lmngr.Team()
        team.last = team.barrier()
        watched = weakref.ref(team)
        del team
        gc.collect()
        assert watched() is None


if __name__ == "__main__":
    unittest.main()
