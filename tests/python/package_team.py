"""Teams over any buffer, against results computed with NumPy."""
import array
import os
import shutil
import signal
import subprocess
import sys
import threading
import unittest
import weakref

import lmngr
import numpy
from numpy.testing import assert_array_equal as assert_equal
from ranks import die, file_allgather, fork, join, raises, run_teams, wait_until

OPS = {"sum": numpy.add, "prod": numpy.multiply, "min": numpy.minimum, "max": numpy.maximum}


def reductions(team, random, count, wait):
    dtype = random.choice(list("?bBhHiIlLqQefdgFD"))
    op = random.choice(["sum", "prod"] if dtype in "FD" else list(OPS))
    root = int(random.integers(team.size))
    everyone = random.integers(0, 3, (team.size, team.size * count)).astype(dtype)
    prefixes = OPS[op].accumulate(everyone, dtype=dtype)
    mine, total, options = everyone[team.rank], prefixes[-1], {"op": op, "wait": wait}

    for out in (None, numpy.zeros_like(mine)):
        for call, expected in [
                (lambda data: team.allreduce(data, out, **options), total),
                (lambda data: team.scan(data, out, **options), prefixes[team.rank]),
                (lambda data: team.scan(data, out, exclusive=True, **options),
                 prefixes[team.rank - 1] if team.rank else None),
                (lambda data: team.reduce(data, out, root, **options), total if team.rank == root else None)]:
            data = mine.copy()
            call(data).wait()
            if expected is not None:
                assert_equal(data if out is None else out, expected)

    data = mine.copy()
    out = data[team.rank * count:][:count]
    team.reduce_scatter(data, out, **options).wait()
    assert_equal(out, total[team.rank * count:][:count])
    shares = numpy.split(total, numpy.sort(random.integers(0, len(total) + 1, team.size - 1)))
    out = numpy.zeros_like(shares[team.rank])
    team.reduce_scatter(mine, out, map(len, shares), **options).wait()
    assert_equal(out, shares[team.rank])


def moves(team, random, count, wait):
    rank, root = team.rank, int(random.integers(team.size))
    even = random.integers(0, 1000, (team.size, team.size, count))
    uneven = [[block[:random.integers(count + 1)] for block in row] for row in even]

    data = even[rank].copy()
    team.bcast(data.tobytes() if rank == root else data, root, wait=wait).wait()
    assert_equal(data, even[root])
    data = even[rank].copy()
    team.allgather(data[rank], data, wait=wait).wait()
    assert_equal(data, even.diagonal().T)
    data = even[rank].copy()
    team.alltoall(data, data, wait=wait).wait()
    assert_equal(data, even[:, rank])

    for blocks, blank in [(even, numpy.zeros_like), (uneven, lambda row: [numpy.zeros_like(block) for block in row])]:
        row, column = blocks[root], [blocks[peer][rank] for peer in range(team.size)]
        gathered, everywhere, exchanged, share = blank(row), blank(row), blank(column), numpy.zeros_like(row[rank])
        requests = [team.gather(row[rank], gathered if rank == root else None, root, wait=wait),
                    team.allgather(row[rank], everywhere, wait=wait),
                    team.alltoall(blocks[rank], exchanged, wait=wait),
                    team.scatter(row if rank == root else None, share, root, wait=wait)]
        assert all(request.wait() for request in reversed(requests))
        for got, expected in [*zip(gathered, row if rank == root else []), *zip(everywhere, row),
                              *zip(exchanged, column), (share, row[rank])]:
            assert_equal(got, expected)


def interrupt_soon():
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()


class Teams(unittest.TestCase):
    def test_seeded_collectives(self):
        def program(team):
            random = numpy.random.default_rng(team.size)
            for count in [0, 20_000, *random.integers(1, 600, 10)]:
                for check in (reductions, moves):
                    check(team, random, count, wait=bool(random.integers(2)))

        for size in (1, 2, 3):
            run_teams(size, program, progress_thread=size == 2)

    def test_blocks_arrays_and_addresses_are_buffers(self):
        def program(team):
            with lmngr.Pool(64, 1) as pool, pool.alloc() as block:
                memoryview(block).cast("f")[15] = team.rank + 1
                team.allreduce(block, dtype="float32", op="avg")
                team.allreduce((block, block.address, 64), dtype="float32")
                assert memoryview(block).cast("f")[15] == 3
            values = array.array("i", [team.rank + 1])
            team.allreduce(values, op="bxor")
            assert values[0] == 3 and team.info()["transports"] == "shm"

        run_teams(2, program)

    def test_a_bad_call_is_explained_and_sends_nothing(self):
        def program(team):
            four, eight = numpy.ones(4), numpy.ones(8)
            for pattern, call in [
                    ("32 bytes where 64", lambda: team.allgather(four, four.copy())),
                    ("64 bytes where 32", lambda: team.allreduce(four, eight)),
                    ("32 bytes where 64", lambda: team.scatter(four, four.copy())),
                    ("needs an output", lambda: team.gather(four)),
                    ("3 bytes where 2", lambda: team.alltoall(b"abc", bytearray(3))),
                    ("each of the 2 ranks", lambda: team.allgather(four, [four])),
                    ("more than the input", lambda: team.reduce_scatter(eight, four, [4, 2**62])),
                    ("not contiguous", lambda: team.allreduce(eight[::2])),
                    ("read-only", lambda: team.allreduce(b"abcd")),
                    ("read-only", lambda: team.recv(b"abcd")),
                    ("one type", lambda: team.allreduce(four, numpy.ones(4, int))),
                    ("byte order", lambda: team.allreduce(four.astype(four.dtype.newbyteorder()))),
                    ("Python objects", lambda: team.bcast(numpy.array([None]))),
                    ("whole elements", lambda: team.allreduce(bytearray(6), dtype="float32")),
                    ("not aligned", lambda: team.allreduce(eight.view("u1")[1:9], dtype="float64")),
                    ("sum, avg", lambda: team.allreduce(four, op="mean")),
                    ("BAND", lambda: team.allreduce(four, op="band", wait=False)),
                    ("root", lambda: team.bcast(four, 2)),
                    ("7", lambda: team.send(four, 7))] * (team.rank == 0):
                with raises(lmngr.ArgumentError, pattern):
                    call()
            team.allreduce(four)
            assert_equal(four, 2)

        run_teams(2, program)

    def test_messages_match_by_tag_and_say_where_they_came_from(self):
        def program(team):
            if team.rank == 1:
                requests = [team.send(text, 0, tag, wait=False) for tag, text in enumerate([b"one", b"three", b"long"])]
                assert all(request.wait() for request in requests)
            else:
                out = bytearray(8)
                assert team.recv(out, 1, tag=1).envelope == (1, 1, 5) and out[:5] == b"three"
                assert team.recv(out).envelope == (1, 0, 3) and out[:3] == b"one"
                with raises(lmngr.Error):
                    team.recv(bytearray(2))
            team.barrier()

        run_teams(2, program)

    def test_a_request_holds_its_buffer_even_if_it_is_dropped(self):
        def program(team):
            block = lmngr.Pool(4096, 1).alloc()
            values = numpy.ones(100_000)
            alive = weakref.ref(values)
            if team.rank == 1:
                wait_until((team.folder / "posted").exists)
            assert not team.allreduce(values, wait=False).wait(0) or team.rank == 1
            team.allreduce(block, wait=False)
            del values
            if team.rank == 0:
                assert alive() is not None
                with raises(BufferError):
                    block.free()
                (team.folder / "posted").touch()
            for _ in range(3):
                team.barrier()
            assert alive() is None
            block.free()

        run_teams(2, program)

    def test_threads_wait_and_post_at_once(self):
        def program(team):
            peer, received = 1 - team.rank, []

            def receive():
                for _ in range(50):
                    team.recv(out := bytearray(1), peer)
                    received.append(out[0])

            threads = [threading.Thread(target=receive)]
            threads[0].start()
            for number in range(50):
                request = team.allreduce(values := numpy.full(5000, number), wait=False)
                threads.append(threading.Thread(target=request.wait, kwargs={"passive": number % 2}))
                threads[-1].start()
                team.send(bytes([number]), peer)
                request.wait()
                assert_equal(values, 2 * number)
            for thread in threads:
                thread.join()
            assert received == list(range(50))

        run_teams(2, program, progress_thread=True)

    def test_a_subset_outlives_its_parent(self):
        def program(team):
            if team.rank != 1:
                with team.subset([2, 0], file_allgather(team.folder, int(team.rank == 0), 2)) as pair:
                    team.close()
                    pair.bcast(name := bytearray([team.rank]))
                    assert (name[0], pair.size) == (2, 2)

        run_teams(3, program)

    def test_ctrl_c_leaves_a_request_going_but_aborts_a_blocking_call(self):
        def program(team):
            if team.rank == 1:
                wait_until((team.folder / "first").exists)
                team.barrier()
                wait_until((team.folder / "second").exists)
                with raises(lmngr.PeerError, "rank 0"):
                    team.barrier()
                    team.barrier()
                return
            request = team.barrier(wait=False)
            with raises(KeyboardInterrupt):
                interrupt_soon()
                request.wait()
            (team.folder / "first").touch()
            assert request.wait()
            with raises(KeyboardInterrupt):
                interrupt_soon()
                team.barrier()
            (team.folder / "second").touch()
            with raises(lmngr.AbortedError):
                team.barrier()

        run_teams(2, program)

    def test_a_dead_rank_is_named(self):
        def program(team):
            if team.rank == 1:
                die()
            with raises(lmngr.PeerError, "rank 1"):
                team.barrier()

        run_teams(2, program, killed=[1])

    def test_the_survivors_shrink_the_team_and_go_on(self):
        def program(team):
            team.barrier()
            members = list(range(team.size))
            for victim in (0, 2):
                if members[team.rank] == victim:
                    die()
                unfinished = team.allreduce(numpy.ones(100_000), wait=False)
                with team:
                    survivors = team.shrink()
                    assert team.info()["gone"] == [members.index(victim)]
                    with raises(lmngr.Error):
                        unfinished.wait()
                members.remove(victim)
                team = survivors
                team.allgather(numpy.array([team.rank]), ranks := numpy.zeros(team.size, int))
                assert list(ranks) == list(range(len(members)))
            team.close()

        run_teams(4, program, killed=[0, 2])

    def test_closing_drains_collectives_and_aborts_receives(self):
        def program(team):
            team.allreduce(values := numpy.ones(100_000), wait=False)
            team.close()
            assert_equal(values, 2)

        run_teams(2, program)
        team = lmngr.Team()
        request = team.recv(bytearray(1), wait=False)
        team.close()
        with raises(lmngr.AbortedError):
            request.wait()
        with raises(lmngr.StateError, "closed"):
            team.barrier()

    def test_a_forked_child_is_refused_and_does_no_harm(self):
        def child(team):
            with raises(lmngr.StateError, "forked"):
                team.barrier()
            team.abort()
            team.close()

        def program(team):
            assert join(fork(child, team)) == 0
            team.barrier()

        run_teams(2, program, progress_thread=True)

    def test_a_bootstrap_that_fails_says_why(self):
        with raises(ZeroDivisionError):
            lmngr.Team(0, 2, lambda record: 1 / 0)
        with raises(lmngr.ArgumentError, "each of the 2 ranks"):
            lmngr.Team(0, 2, lambda record: [record])
        with raises(lmngr.Error, "0 bytes for rank 1"):
            lmngr.Team(0, 2, lambda record: [record, b""])
        with raises(lmngr.ArgumentError, "allgather"):
            lmngr.Team(0, 2)

    def test_a_launcher_makes_a_team(self):
        with raises(lmngr.Error, "PMIx"):
            lmngr.Team.from_launcher()
        program = ("import lmngr; team = lmngr.Team.from_launcher(); names = bytearray(2);"
                   "team.allgather(bytes([team.rank + 1]), names); assert list(names) == [1, 2]")
        subprocess.run([shutil.which("mpirun.openmpi") or "mpirun", "--allow-run-as-root", "--oversubscribe",
                        "-np", "2", sys.executable, "-c", program], check=True, timeout=120)


if __name__ == "__main__":
    unittest.main()
