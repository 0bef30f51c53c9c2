"""new_transport("lmngr"), against the contract in PyTorch's own Transport."""
import asyncio
import os
import signal
import subprocess
import sys
import threading
import unittest
from datetime import timedelta

import lmngr
import torch
from ranks import raises
from torch.distributed import HashStore
from torch.distributed._transport import (Memory, MemoryView, MutableMemoryView, Notification, RemoteBuffer,
                                          available_transports, new_transport, wait_all)

os.environ.update(LMNGR_TCP_INTERFACES="lo", LMNGR_TRANSPORTS="shm,tcp", LMNGR_ALLOW_PTRACE="1")

# The same bytes as a transport's, from a process that need not import PyTorch.
SERVER = """
import lmngr, sys
agent = lmngr.Agent()
region = agent.alloc(64, writable=True)
print((b"\\x06server" + agent.address).hex(), region.descriptor.hex(), flush=True)
sys.stdin.read()
"""


class Tensors(unittest.TestCase):
    def test_a_tensor_keeps_its_block_or_region(self):
        pool = lmngr.Pool(4096, 1)
        for make in (lambda block: torch.frombuffer(block, dtype=torch.uint8), lambda block: block.tensor()):
            block = pool.alloc()
            part = make(block).fill_(7)[100:]
            with raises(BufferError):
                block.free()
            del block
            with raises(lmngr.ExhaustedError):
                pool.alloc()
            del part
        with lmngr.Agent() as agent, agent.alloc(4096) as region:
            tensor = region.tensor(torch.bfloat16, (32, 64)).fill_(2)
        del agent, region
        assert tensor.float().sum() == 4096

    def test_every_call_takes_tensors(self):
        weights = torch.ones(4, 6, dtype=torch.bfloat16, requires_grad=True)
        cache = lmngr.Cache([lmngr.Context("nic", range, len, pins=False)])
        with lmngr.Team() as team, lmngr.Agent() as agent:
            out = torch.zeros_like(weights)
            team.allreduce(weights, out)
            assert torch.equal(out, weights)
            for call in (cache.get, team.bcast, agent.register):
                for tensor in (weights[:, ::2], torch.ones(1).expand(4), torch.ones(2, device="meta"),
                               torch.ones(2).to_sparse(), torch.ones(2, dtype=torch.cfloat).conj()):
                    with raises(lmngr.ArgumentError):
                        call(tensor)
            cache.get(weights.t(), stable=True).release()
            source, target = agent.register(torch.arange(4)), agent.register(copy := torch.zeros(4).long(), True)
            peer = agent.connect(agent.address)
            peer.put(source, torch.tensor([8, 24]), peer.open(target.descriptor), torch.tensor([0, 8]).int(), 8).wait()
            assert copy.tolist() == [1, 3, 0, 0]


class Contract(unittest.TestCase):
    def setUp(self):
        self.near, self.far = new_transport("lmngr", "cpu"), new_transport("lmngr", agent_name="far", plugin="UCX")
        self.addCleanup(self.near.close)
        self.addCleanup(self.far.close)
        assert not self.near.connected()
        assert self.near.connect(self.far.bind()) == self.near.connect(self.far.bind()) == 0 and self.near.connected()
        self.weights, self.received = torch.arange(8.0), torch.zeros(8)
        self.source, self.target = self.near.register_memory(self.weights), self.far.register_memory(self.received)
        descriptor = self.target.to_remote_buffer()
        self.remote = type(descriptor).deserialize(descriptor.serialize())

    def stopped_server(self):
        server = subprocess.Popen([sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.addCleanup(server.communicate)
        self.addCleanup(server.kill)
        url, descriptor = (bytes.fromhex(word.decode()) for word in server.stdout.readline().split())
        self.near.connect(url)
        server.send_signal(signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        return server, type(self.remote)("server", descriptor, 0, 64)

    def test_views_and_descriptors_are_byte_ranges(self):
        view, mutable = self.source.to_view(4), self.source.to_mutable_view()
        assert "lmngr" in available_transports() and self.remote.peer_id == self.far.peer_id == "far"
        assert isinstance(self.source, Memory) and isinstance(self.remote, RemoteBuffer)
        assert isinstance(view, MemoryView) and not isinstance(view, MutableMemoryView)
        assert isinstance(mutable[4:], MutableMemoryView) and view[-100:8].size() == 8
        assert self.near.write(view.slice(4, 8), self.remote[-8:]) == 0
        assert self.near.read(mutable[:4], self.remote.slice(28)) == self.near.write(view[:0], self.remote) == 0
        assert self.received.tolist() == [0] * 6 + [2, 3] and self.weights[0] == 3

    def test_misuse_raises_what_the_contract_says(self):
        view, near = self.source.to_view(), self.near
        for kind, call in [(ValueError, lambda: view.slice(33)), (TypeError, lambda: view[0]),
                           (ValueError, lambda: near.write(view, self.remote[4:])),
                           (TypeError, lambda: near.read(view, self.remote)),
                           (TypeError, lambda: near.write(self.target.to_view(), self.remote)),
                           (ValueError, lambda: self.far.write(self.target.to_view(), self.source.to_remote_buffer())),
                           (ValueError, lambda: near.write(view, self.remote, timeout=-1)),
                           (ValueError, lambda: near.write(view, self.remote, notification=b"")),
                           (ValueError, lambda: near.send_notification("nobody", b"x")),
                           (ValueError, lambda: near.connect(b"nonsense")), (ValueError, lambda: near.connect(b"")),
                           (ValueError, lambda: type(self.remote).deserialize(b"{}")),
                           (ValueError, lambda: near.register_memory(torch.zeros(4, 4).t())),
                           (ValueError, lambda: near.register_memory(torch.zeros(0))),
                           (TypeError, lambda: near.register_memory(b"bytes")),
                           (TypeError, lambda: near.unregister_memory(self.target))]:
            with raises(kind):
                call()
        assert not self.received.any()

    def test_unregistering_ends_every_alias_view_and_descriptor(self):
        view = self.source.to_view()
        parts = [self.far.register_memory(self.received[i:i + 1]) for i in range(8)]
        self.near.write(view, self.remote)
        for alias in (self.far.register_memory(self.received), self.target):
            self.far.unregister_memory(alias)
        for call in (self.target.to_view, lambda: self.near.write(view, self.remote)):
            with raises(RuntimeError):
                call()
        self.near.write(view[4:8], parts[7].to_remote_buffer())
        assert self.received[7] == 1
        self.weights.set_(torch.zeros(8))
        with raises(RuntimeError, "storage was replaced"):
            self.near.write(view[:4], parts[0].to_remote_buffer())

    def test_notifications_name_their_sender(self):
        longest = bytes(self.near.max_notification_size())
        assert self.far.wait_notifications(timeout=0) == []
        self.near.write(self.source.to_view(), self.remote, notification=b"written")
        assert self.far.wait_notifications(timeout=0) == [Notification(self.near.peer_id, b"written")]
        assert self.near.send_notification("far", longest).wait()
        self.near.close()
        assert asyncio.run(self.far.wait_notifications_async()) == [(self.near.peer_id, longest)]
        threading.Timer(0.05, self.far.close).start()
        with raises(RuntimeError, "closed"):
            self.far.wait_notifications(timeout=100)

    def test_a_timeout_leaves_the_transfer_and_its_memory(self):
        server, remote = self.stopped_server()
        work = self.near.read(self.source.to_mutable_view(), remote, async_op=True, notification=b"read")
        future = work.get_future()
        with raises(TimeoutError):
            work.wait(timedelta(milliseconds=10))
        with raises(TimeoutError):
            asyncio.run(self.near.write_async(self.source.to_view(0, 4), remote[32:], timeout=0.01))
        with raises(RuntimeError, "pending"):
            self.near.unregister_memory(self.source)
        with raises(TimeoutError):
            self.near.close(timeout=0.01)
        with raises(RuntimeError, "closed"):
            self.near.bind()
        assert not work.is_completed() and work.exception() is None
        server.send_signal(signal.SIGCONT)
        assert future.wait() == work.result() == [] and work.is_success() and not self.weights.any()
        asyncio.run(self.near.close_async())

    def test_a_dead_peer_fails_the_work(self):
        server, remote = self.stopped_server()
        works = [self.near.write(self.source.to_view(), buffer, async_op=True) for buffer in (remote, self.remote)]
        server.kill()
        with raises(RuntimeError, str(server.pid)):
            asyncio.run(wait_all(works, timeout=100))
        assert works[0].is_completed() and isinstance(works[0].exception(), lmngr.PeerError) and works[1].is_success()

    def test_ranks_connect_through_a_store(self):
        store = HashStore()
        other = threading.Thread(target=lambda: self.far.connect_rank(0, store=store, rank=1, tag="t", timeout=100))
        other.start()
        self.near.connect_rank(1, store=store, rank=0, tag="t", timeout=100)
        other.join()
        asyncio.run(self.far.read_async(self.target.to_mutable_view(), self.source.to_remote_buffer()))
        assert torch.equal(self.received, self.weights)


if __name__ == "__main__":
    unittest.main()
