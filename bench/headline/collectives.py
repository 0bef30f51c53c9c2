#!/usr/bin/env python3
"""Time lmngr's collectives on 2 ranks against every MPI that is found, in interleaved rounds.

A cell is one of the 16 collectives at a size that the seed draws from an octave between 8 B and 16 MiB, so that nothing
can be tuned to a grid. Each Open MPI also runs with a longer eager limit, which suits it better near 4 KiB.

A cell's speed-up is over the MPI that is fastest in that cell. Two cores either share a cache or do not, and a virtual
machine moves between the two states by itself. So each time is filed under the state that a bare exchange of flags
shows before and after it, and is dropped if those differ. Keep the machine otherwise idle.
"""
import argparse
import os
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median
from typing import Iterable, Iterator, NamedTuple

from launch import Mpi, add_build_flag, fail, find_mpis, positive, processor, require_lmngr, run, runner

OURS, EARLIER = "lmngr", "earlier"
BUFFERS = {"heap": "Heap", "alloc_mem": "MPI_Alloc_mem"}
STATES = {False: "cores sharing a cache", True: "cores apart"}
SOUGHT = {"sharing": "below", "apart": "above"}
UCC_FLAGS = "--mca coll_ucc_enable 1 --mca coll_ucc_priority 100".split()
TUNED_FLAGS = "--mca btl_vader_eager_limit 32768 --mca btl_sm_eager_limit 32768".split()
CONDA_ENVIRONMENTS = {"openmpi": ["openmpi", "ucc", "ucx"], "mpich": ["mpich"], "intel": ["impi_rt"]}
COLLECTIVES = ("bcast reduce allreduce scan exscan gather gatherv scatter scatterv allgather allgatherv alltoall "
               "alltoallv reduce_scatter reduce_scatter_block").split()
OCTAVES = range(3, 24)
FLOAT_BYTES = 4


class Cell(NamedTuple):
    collective: str
    size: int

    def __str__(self) -> str:
        for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")):
            if self.size >= unit:
                return f"{self.collective} {self.size / unit:.4g} {name}"
        return self.collective


class Sample(NamedTuple):
    contender: str
    buffers: str
    cell: Cell
    us: float
    exchanges_us: tuple[float, float]


Times = dict[Cell, dict[str, float]]  # by contender


# ---- Measuring ----

def draw_cells(seed: int, every: int, only: list[str]) -> list[Cell]:
    """Each collective takes every so manyth octave, from another one than its neighbour's."""
    generator = random.Random(seed)
    cells = [Cell("barrier", 0)]
    for index, name in enumerate(COLLECTIVES):
        for octave in OCTAVES:
            size = generator.randrange(1 << octave, 2 << octave, FLOAT_BYTES)
            if (seed + index + octave) % every == 0:
                cells.append(Cell(name, size))
    return [cell for cell in cells if not only or cell.collective in only]


def install_newest() -> Iterator[Path]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lmngr/headline"
    for name, packages in CONDA_ENVIRONMENTS.items():
        if not (cache / name / "bin/mpirun").exists():
            run(["micromamba", "create", "-yq", "-p", cache / name, "-c", "conda-forge", *packages])
        yield cache / name


def compile_cells(mpi: Mpi, mpis: list[Mpi], program: str) -> None:
    source, run_path = Path(__file__).with_name("cells.c"), f"-Wl,-rpath,{mpi.libraries}"
    if mpi.compiler:
        run([mpi.compiler, "-O2", source, "-o", program, run_path])
        return
    mpich = next((other for other in mpis if other.name.startswith("mpich")), None)
    if not mpich:
        fail("Intel MPI's runtime has no headers; install MPICH, whose headers serve")
    run([mpich.compiler, "-O2", "-c", source, "-o", f"{program}.o"])
    run(["cc", f"{program}.o", "-o", program, f"-L{mpi.libraries}", "-lmpi", run_path])


def build_contenders(mpis: list[Mpi], host: Mpi, runners: dict[str, list[str]], folder: Path) -> dict[str, list[str]]:
    def program(mpi: Mpi) -> str:
        return str(folder / mpi.name)

    commands = {name: [*host.launcher, *words, program(host)] for name, words in runners.items()}
    for mpi in mpis:
        compile_cells(mpi, mpis, program(mpi))
        commands[mpi.name] = [*mpi.launcher, program(mpi)]
        if mpi.is_open_mpi:
            commands[f"{mpi.name}+eager"] = [*mpi.launcher, *TUNED_FLAGS, program(mpi)]
        if mpi.has_ucc:
            commands[f"{mpi.name}+ucc"] = [*mpi.launcher, *UCC_FLAGS, program(mpi)]
    return commands


def read_samples(contender: str, buffers: str, output: str) -> Iterator[Sample]:
    """Libraries print their warnings among the figures."""
    for words in map(str.split, output.splitlines()):
        if len(words) == 5 and words[1].isdecimal():
            yield Sample(contender, buffers, Cell(words[0], int(words[1])), float(words[2]),
                         (float(words[3]), float(words[4])))


def measure(commands: dict[str, list[str]], kinds: list[str], rounds: int, words: list[str]) -> Iterator[Sample]:
    names = list(commands)
    for number in range(rounds):
        first = number % len(names)
        for buffers in kinds:
            for name in names[first:] + names[:first]:
                yield from read_samples(name, buffers, run([*commands[name], buffers, *words]))


# ---- Reporting ----

def in_state(samples: Iterable[Sample], apart: bool, apart_above: float) -> list[Sample]:
    return [sample for sample in samples if all((us > apart_above) == apart for us in sample.exchanges_us)]


def median_times(samples: list[Sample], names: list[str]) -> Times:
    """Of the cells that every contender ran in this state: the one that is missing might have been the fastest."""
    times: dict[Cell, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        times[sample.cell][sample.contender].append(sample.us)
    return {cell: {name: median(row[name]) for name in names} for cell, row in times.items() if len(row) == len(names)}


def speed_ups(times: Times, name: str) -> dict[Cell, float]:
    return {cell: min(us for peer, us in row.items() if peer not in (OURS, EARLIER)) / row[name]
            for cell, row in times.items()}


def table(times: Times, cells: list[Cell], names: list[str]) -> Iterator[str]:
    gains, widths = speed_ups(times, OURS), [max(len(name), 8) + 2 for name in names]
    yield f"{'microseconds':31}" + "".join(f"{name:>{width}}" for name, width in zip(names, widths)) + "  speed-up"
    for cell in filter(times.__contains__, cells):
        row = "".join(f"{times[cell][name]:{width}.2f}" for name, width in zip(names, widths))
        yield f"{cell!s:31}{row}{gains[cell]:10.2f}"


def summary(times: Times, name: str) -> str:
    gains = speed_ups(times, name)
    worst = min(gains, key=gains.__getitem__)
    return f"{name} {geometric_mean(gains.values()):.2f}x, at worst {gains[worst]:.2f}x ({worst})"


def against_earlier(times: Times) -> str:
    gain = geometric_mean(row[EARLIER] / row[OURS] for row in times.values())
    return f"{OURS} is {gain:.2f}x as fast as the {EARLIER} one"


def by_collective(times: Times) -> Iterator[str]:
    gains = speed_ups(times, OURS)
    for name in dict.fromkeys(cell.collective for cell in gains):
        own = {cell: gain for cell, gain in gains.items() if cell.collective == name}
        losses = [f"{str(cell).partition(' ')[2]} {gain:.2f}x" for cell, gain in sorted(own.items()) if gain < 1]
        yield f"{name:21}{geometric_mean(own.values()):5.2f}x" + f"  loses at {', '.join(losses)}" * bool(losses)


def report(samples: list[Sample], names: list[str], apart_above: float) -> Iterator[str]:
    cells = list(dict.fromkeys(sample.cell for sample in samples))
    headlines = []
    for buffers in dict.fromkeys(sample.buffers for sample in samples):
        own = [sample for sample in samples if sample.buffers == buffers]
        for apart, state in STATES.items():
            title, taken = f"{BUFFERS[buffers]}, {state}", in_state(own, apart, apart_above)
            times = median_times(taken, names)
            if not times:
                headlines.append(f"{title}: " + ("too few times to compare; add --rounds" if taken else
                                                 "the machine was never in this state"))
                continue
            exchange = median(us for sample in taken for us in sample.exchanges_us)
            yield f"\n{title}: {len(taken)} of {len(own)} times; an exchange of flags took {exchange:.3f} us"
            yield from table(times, cells, names)
            yield f"\n{title}, by collective"
            yield from by_collective(times)
            means = summary(times, OURS)
            if EARLIER in names:
                means += f"; {summary(times, EARLIER)}; {against_earlier(times)}"
            headlines.append(f"{title}, {len(times)} of {len(cells)} cells: {means}")
    yield "\nGeometric mean of the speed-ups over the fastest MPI in each cell"
    yield from headlines


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_build_flag(parser)
    parser.add_argument("--mpi", type=Path, action="append", default=[], metavar="PREFIX",
                        help="also time the MPI that is installed there; may be repeated")
    parser.add_argument("--newest", action="store_true",
                        help="also time conda-forge's Open MPI, UCC, MPICH and Intel MPI, which micromamba installs "
                             "in ~/.cache")
    parser.add_argument("--host", default="", metavar="NAME", help="the MPI to run lmngr under (default: the first)")
    parser.add_argument("--earlier", type=Path, metavar="FOLDER", help="another lmngr, to be timed in the same run")
    parser.add_argument("--buffers", choices=[*BUFFERS, "both"], default="heap", help="default: %(default)s")
    parser.add_argument("--seed", type=positive, default=random.randrange(1, 10000), metavar="N",
                        help="draws the sizes (default: a new one, which is printed)")
    parser.add_argument("--every", type=positive, default=1, metavar="N", help="for a short run, time one cell in N")
    parser.add_argument("--only", nargs="+", default=[], choices=["barrier", *COLLECTIVES], metavar="COLLECTIVE",
                        help="time only these")
    parser.add_argument("--rounds", type=positive, default=3, metavar="N", help="default: %(default)s")
    parser.add_argument("--apart-above", type=float, default=0.12, metavar="US",
                        help="an exchange that takes longer shows that the cores are apart (default: %(default)s)")
    parser.add_argument("--seek", choices=SOUGHT, help="before each cell, nap until the machine is in that state")
    parser.add_argument("--quick", action="store_true", help="one call for each time: it tries the set-up, no more")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    cells = [f"{cell.collective}:{cell.size}" for cell in draw_cells(args.seed, args.every, args.only)]
    if not cells:
        fail("--every leaves no cell; give a smaller number")
    if args.seek:
        cells.insert(0, f"{SOUGHT[args.seek]}:{args.apart_above}")
    runners = {OURS: runner(args.build, args.component)}
    if args.earlier:
        runners[EARLIER] = runner(args.earlier, False)
    mpis = find_mpis([*args.mpi, *(install_newest() if args.newest else [])])
    hosts = [mpi for mpi in mpis if mpi.name.startswith(args.host) and (mpi.is_open_mpi or not args.component)]
    if not hosts:
        fail(f"no MPI suits --host and --component; there are: {', '.join(mpi.name for mpi in mpis)}")
    print(f"{processor()}; lmngr under {hosts[0].name}; seed {args.seed}; medians of {args.rounds} rounds", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        commands = build_contenders(mpis, hosts[0], runners, Path(folder))
        require_lmngr(commands[OURS] + ["heap", "quick", "barrier:0"])
        samples = list(measure(commands, list(BUFFERS) if args.buffers == "both" else [args.buffers], args.rounds,
                               ["quick" if args.quick else "timed", *cells]))
    print(*report(samples, list(commands), args.apart_above), sep="\n")


if __name__ == "__main__":
    main()
