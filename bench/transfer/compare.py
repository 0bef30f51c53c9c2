#!/usr/bin/env python3
"""Compares lmngr's puts and gets with NIXL's and Mooncake's, from Python, on random blocks of 256 MiB.

    pip install numpy nixl mooncake-transfer-engine-non-cuda
    PYTHONPATH=build/python python bench/transfer/compare.py [--tcp]

Each engine has two processes. They take turns, and are stopped in between, since an idle agent may use a core.
A figure is the median of the rounds. A sum checks each round's data, and is also the receiver's reading of it.
"""
import argparse
import collections
import ctypes
import multiprocessing
import os
import pathlib
import signal
import statistics
import sys
import time
from typing import Any

from engines import ENGINES, MEMORY, SIZES, Bare, numpy, pointer

SINGLE_PUTS = 2000


class Worker:
    """Runs in a process of its own."""

    def __init__(self, name: str, is_target: bool, over_tcp: bool, library: str) -> None:
        self.bare = ctypes.CDLL(library)
        size, address = ctypes.c_size_t, ctypes.c_void_p
        self.bare.bare_copy.argtypes = [address] * 4 + [size] * 2
        self.bare.bare_socket.argtypes = [ctypes.c_int] * 2 + [address] * 2 + [size] * 2
        self.bare.bare_sum.argtypes, self.bare.bare_sum.restype = [address] * 2 + [size] * 2, ctypes.c_uint64
        self.engine = ENGINES[name](is_target, over_tcp, self.bare)
        words = self.engine.memory.view(numpy.uint64)
        words[:] = numpy.arange(is_target, 2 * len(words), 2, numpy.uint64)

    def card(self) -> Any:
        return self.engine.card()

    def connect(self, card: Any) -> None:
        self.engine.connect(card)

    def serve(self, puts: bool, there: Any, size: int, repeats: int) -> None:
        for _ in range(repeats if isinstance(self.engine, Bare) else 0):
            self.engine.serve(puts, there, size)

    def move(self, puts: bool, here: Any, there: Any, size: int, repeats: int) -> float:
        move = self.engine.prepare(puts, here, there, size)
        start = time.perf_counter()
        for _ in range(repeats):
            move()
        return (time.perf_counter() - start) / repeats

    def read(self, blocks: Any, size: int) -> tuple[int, float]:
        offsets, start = blocks * size, time.perf_counter()
        total = self.bare.bare_sum(pointer(self.engine.memory), pointer(offsets), len(blocks), size)
        return total, time.perf_counter() - start

    def idle(self, seconds: float) -> float:
        start = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - start) / seconds


def work(pipe: Any, *arguments: Any) -> None:
    worker = Worker(*arguments)
    while True:
        name, *values = pipe.recv()
        pipe.send(getattr(worker, name)(*values))


class End:
    def __init__(self, *arguments: Any) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=work, args=(theirs, *arguments))
        self.process.start()
        theirs.close()

    def call(self, *words: Any) -> Any:
        self.pipe.send(words)
        return self.pipe.recv()


class Pair:
    def __init__(self, name: str, over_tcp: bool, library: str) -> None:
        self.name, self.is_one_process = name, name == "bare" and not over_tcp
        self.initiator, self.target = End(name, False, over_tcp, library), End(name, True, over_tcp, library)

    def signal(self, number: int) -> None:
        for end in (self.initiator, self.target):
            if end.process.pid and end.process.is_alive():
                os.kill(end.process.pid, number)

    def __enter__(self) -> None:
        self.signal(signal.SIGCONT)

    def __exit__(self, *exception: object) -> None:
        self.signal(signal.SIGSTOP)

    def measure(self, puts: bool, here: Any, there: Any, size: int, repeats: int = 1) -> tuple[float, float]:
        """The seconds to move the blocks, and for their receiver to read them then."""
        self.target.pipe.send(("serve", puts, there, size, repeats))
        seconds = self.initiator.call("move", puts, here, there, size, repeats)
        self.target.pipe.recv()
        ends = [(self.initiator, here), (self.target, there)]
        (receiver, landed), (sender, taken) = ends[puts], ends[not puts]
        received, reading = receiver.call("read", landed, size)
        if received != sender.call("read", taken, size)[0] and not self.is_one_process:
            sys.exit(f"{self.name} moved the wrong bytes")
        return seconds, reading


def print_table(title: str, seconds: dict[tuple[str, int], float], names: list[str], batch: int) -> None:
    print(f"\n| {title}, GB/s | " + " | ".join(f"{size >> 10} KiB" for size in SIZES) + " |")
    print("|---|" + "--:|" * len(SIZES))
    for name in names:
        cells = [f"{batch / seconds[name, size] / 1e9:.2f}" for size in SIZES]
        rivals = [rival for rival in ("nixl", "mooncake") if rival in names and name.startswith("lmngr")]
        for column, size in enumerate(SIZES if rivals else []):
            cells[column] += f" ({min(seconds[rival, size] for rival in rivals) / seconds[name, size]:.2f}×)"
        print(f"| {name} | " + " | ".join(cells) + " |")


def compare(pairs: list[Pair], rounds: int, batch: int) -> None:
    random = numpy.random.default_rng(1)
    times: dict[tuple[str, str, int], list[float]] = collections.defaultdict(list)
    for number in range(rounds + 1):  # The first is a warm-up.
        for size in SIZES:
            for operation in ("put", "get"):
                here, there = (random.permutation(MEMORY // size)[:batch // size] for _ in range(2))
                for pair in pairs:
                    with pair:
                        seconds, reading = pair.measure(operation == "put", here, there, size)
                    times[operation, pair.name, size] += [seconds] * (number > 0)
                    times[operation + " and read", pair.name, size] += [seconds + reading] * (number > 0)
        for pair in pairs:
            with pair:
                times["single", pair.name, 0].append(pair.measure(True, here[:1], there[:1], SIZES[0], SINGLE_PUTS)[0])
    names = [pair.name for pair in pairs]
    for title in ("put", "get", "put and read", "get and read"):
        medians = {(name, size): statistics.median(times[title, name, size]) for name in names for size in SIZES}
        print_table(title, medians, names, batch)
    print("\n| | One put of 4 KiB, µs | Idle target, % of a core |\n|---|--:|--:|")
    for pair in (pair for pair in pairs if pair.name != "bare"):
        with pair:
            idle = pair.target.call("idle", 0.5)
        print(f"| {pair.name} | {statistics.median(times['single', pair.name, 0]) * 1e6:.2f} | {idle * 100:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tcp", action="store_true", help="over TCP on loopback, instead of each engine's best way")
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", type=int, default=64, choices=range(2, 257, 2), metavar="MIB", help="in one batch")
    parser.add_argument("--build", type=pathlib.Path, default=pathlib.Path("build"), help="the build folder")
    arguments = parser.parse_args()
    library = arguments.build.resolve() / "bench/transfer/bare.so"
    if not library.exists() or arguments.rounds < 1:
        parser.error(f"it needs at least one round, and {library}, which ./dev test builds")
    pairs = []
    try:
        for name in arguments.engines:
            pairs.append(pair := Pair(name, arguments.tcp, str(library)))
            with pair:
                pair.initiator.call("connect", pair.target.call("card"))
        compare(pairs, arguments.rounds, arguments.batch << 20)
    except (EOFError, ConnectionError):
        sys.exit("an engine failed; leave it out with --engines")
    finally:
        for pair in pairs:
            pair.signal(signal.SIGKILL)


if __name__ == "__main__":
    main()
