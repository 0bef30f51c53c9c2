#!/usr/bin/env python3
"""Time whole programs on 2 ranks with and without lmngr, in alternating pairs.

Each pair gives one speed-up. The table has their median and their range, so a gain that is within the noise shows as
a range around 1. Keep the machine otherwise idle. The times leave out start-up: they are those of all of PETSc's
solves, of one token, and of one training step.
"""
import argparse
import re
import socket
import subprocess
import sys
from statistics import median
from typing import Iterator, NamedTuple, Optional

from launch import ROOT, add_build_flag, fail, find_mpis, positive, processor, require_lmngr, run, runner

PETSC_JOBS = {"petsc-cg": "cg", "petsc-pipecg": "pipecg"}
TORCH_JOBS = {"torch-decode": ("generate.py", "--tokens"), "torch-ddp": ("train.py", "--steps")}


class Job(NamedTuple):
    """Commands that print their own time, without their start-up."""
    plain: list[str]
    with_lmngr: list[str]
    is_mpi: bool


class Pair(NamedTuple):
    plain_ms: float
    lmngr_ms: float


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


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def torch_job(script: str, length_flag: str, args: argparse.Namespace) -> Job:
    package = args.build.resolve() / "python"
    python = ["env", "GLOO_SOCKET_IFNAME=lo", *([f"PYTHONPATH={package}"] if package.exists() else []), args.python]
    if subprocess.run([*python, "-c", "import lmngr.torch"], capture_output=True).returncode != 0:
        raise Missing(f"{args.python} cannot import lmngr.torch; give --python $(tests/python/install-torch)")
    words = [*python, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1",
             "--master-port", str(free_port()), str(ROOT / "examples/torch" / script),
             *([length_flag, "1"] if args.quick else [])]
    return Job([*words, "--backend", "gloo"], [*words, "--backend", "lmngr"], False)


def time_once(command: list[str]) -> tuple[float, Optional[str]]:
    """The milliseconds of all PETSc's solves, or of one token or step; and the answer, if one is printed."""
    output = run(command)
    time = re.search(r"(?m)^seconds: (\S+)$|^(\S+) ms per", output)
    answer = re.search(r"(?m)^(?:answer|tokens): (.*)$", output)
    if not time:
        fail(f"`{' '.join(command)}` printed no time:\n{output}")
    return 1e3 * float(time[1]) if time[1] else float(time[2]), answer[1] if answer else None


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
    gains = [pair.plain_ms / pair.lmngr_ms for pair in pairs]
    return (f"{name:14}{median(pair.plain_ms for pair in pairs):11.1f}{median(pair.lmngr_ms for pair in pairs):11.1f}"
            f"{median(gains):10.2f}{min(gains):8.2f} to {max(gains):<6.2f}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = [*PETSC_JOBS, *TORCH_JOBS]
    parser.add_argument("jobs", nargs="*", metavar="JOB",
                        help=f"any of {', '.join(known)}; by default all that can run")
    add_build_flag(parser)
    parser.add_argument("--python", default=sys.executable, metavar="PROGRAM", help="one that has PyTorch")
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
    print(f"{'milliseconds':14}{'without':>11}{'lmngr':>11}{'speed-up':>10}{'range':>12}", flush=True)
    timed = 0
    for name in args.jobs or [*PETSC_JOBS, *TORCH_JOBS]:
        try:
            job = petsc_job(PETSC_JOBS[name], args) if name in PETSC_JOBS else torch_job(*TORCH_JOBS[name], args)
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
