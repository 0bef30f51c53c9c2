#!/usr/bin/env python3
"""Time whole programs on 2 ranks with and without lmngr, in alternating pairs.

Each pair gives one speed-up. The table has their median and their range, so a gain that is within the noise shows as
a range around 1. Keep the machine otherwise idle.
"""
import argparse
import re
import subprocess
import sys
from statistics import median
from typing import Iterator, NamedTuple, Optional

from launch import ROOT, add_build_flag, fail, find_mpis, positive, processor, require_lmngr, run, runner

PETSC_JOBS = {"petsc-cg": "cg", "petsc-pipecg": "pipecg"}
TORCH_JOBS = {"torch-decode": "decode", "torch-ddp": "ddp"}


class Job(NamedTuple):
    """Both commands print "seconds: T", and may print "answer: ..."."""
    plain: list[str]
    with_lmngr: list[str]
    is_mpi: bool


class Pair(NamedTuple):
    plain_s: float
    lmngr_s: float


class Missing(Exception):
    """Says what to install."""


def petsc_job(method: str, args: argparse.Namespace) -> Job:
    program = args.build.resolve() / "bench/petsc-cg"
    mpi = next((mpi for mpi in find_mpis([]) if mpi.is_open_mpi), None)
    if not mpi or not program.exists():
        raise Missing(f"there is no {program}, or no Open MPI; install libpetsc-real-dev, and build with the tests")
    size = ["-side", "8"] if args.quick else ["-side", str(args.side), "-solves", str(args.solves)]
    words = [str(program), "-ksp_type", method, *size]
    return Job([*mpi.launcher, *words], [*mpi.launcher, *runner(args.build, args.component), *words], True)


def torch_job(name: str, args: argparse.Namespace) -> Job:
    try:
        subprocess.run([args.python, "-c", "import lmngr.torch"], check=True, capture_output=True, cwd="/")
    except (OSError, subprocess.CalledProcessError):
        raise Missing(f"{args.python} cannot import lmngr.torch; pip install torch and this project, or give --python")
    words = [args.python, str(ROOT / "bench/torch/job.py"), "--job", name, *(["--quick"] if args.quick else [])]
    return Job([*words, "--backend", "gloo"], [*words, "--backend", "lmngr"], False)


def time_once(command: list[str]) -> tuple[float, Optional[str]]:
    output = run(command)
    seconds, answer = re.search(r"(?m)^seconds:? (\S+)$", output), re.search(r"(?m)^answer: (.*)$", output)
    if not seconds:
        fail(f"`{' '.join(command)}` printed no time:\n{output}")
    return float(seconds[1]), answer[1] if answer else None


def time_pairs(name: str, job: Job, count: int) -> Iterator[Pair]:
    """Which side goes first alternates too."""
    for number in range(count):
        if number % 2:
            ours, plain = time_once(job.with_lmngr), time_once(job.plain)
        else:
            plain, ours = time_once(job.plain), time_once(job.with_lmngr)
        if ours[1] != plain[1]:
            fail(f"{name} gives '{ours[1]}' with lmngr, but '{plain[1]}' without")
        yield Pair(plain[0], ours[0])


def row(name: str, pairs: list[Pair]) -> str:
    gains = [pair.plain_s / pair.lmngr_s for pair in pairs]
    return (f"{name:14}{median(pair.plain_s for pair in pairs):11.4f}{median(pair.lmngr_s for pair in pairs):11.4f}"
            f"{median(gains):10.2f}{min(gains):8.2f} to {max(gains):<6.2f}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = [*PETSC_JOBS, *TORCH_JOBS]
    parser.add_argument("jobs", nargs="*", metavar="JOB",
                        help=f"any of {', '.join(known)}; by default all that can run")
    add_build_flag(parser)
    parser.add_argument("--python", default=sys.executable, metavar="PROGRAM", help="one that has torch and lmngr")
    parser.add_argument("--pairs", type=positive, default=7, metavar="N", help="default: %(default)s")
    parser.add_argument("--side", type=positive, default=48, metavar="N",
                        help="points on a side of PETSc's grid; a larger one spends less on collectives (default: 48)")
    parser.add_argument("--solves", type=positive, default=500, metavar="N", help="in a PETSc run (default: 500)")
    parser.add_argument("--quick", action="store_true", help="tiny jobs: it tries the set-up, no more")
    args = parser.parse_args()
    for name in args.jobs:
        if name not in known:
            parser.error(f"there is no job {name!r}; choose from {', '.join(known)}")
    return args


def main() -> None:
    args = parse_arguments()
    print(f"{processor()}; medians of {args.pairs} pairs; PETSc against Open MPI, PyTorch against Gloo")
    print(f"{'seconds':14}{'without':>11}{'lmngr':>11}{'speed-up':>10}{'range':>12}", flush=True)
    timed = 0
    for name in args.jobs or [*PETSC_JOBS, *TORCH_JOBS]:
        try:
            job = petsc_job(PETSC_JOBS[name], args) if name in PETSC_JOBS else torch_job(TORCH_JOBS[name], args)
        except Missing as missing:
            if args.jobs:
                fail(f"{name} cannot run: {missing}")
            print(f"{name:14}not run: {missing}")
            continue
        calls = require_lmngr(job.with_lmngr) if job.is_mpi else ""
        print(f"{row(name, list(time_pairs(name, job, args.pairs)))}  {calls}".rstrip(), flush=True)
        timed += 1
    if not timed:
        fail("no job can run")


if __name__ == "__main__":
    main()
