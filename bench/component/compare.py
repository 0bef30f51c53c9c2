#!/usr/bin/env python3
"""Time blocking calls through Open MPI's component and through the preload, in alternating jobs."""
import argparse
import statistics
import subprocess
from typing import Dict, List, Tuple

Times = Dict[Tuple[str, str], float]


def run(command: List[str]) -> Times:
    lines = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, timeout=120).stdout.splitlines()
    return {(name, size): float(time) for name, size, time in map(str.split, lines)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=21, help="pairs of jobs (default: %(default)s)")
    parser.add_argument("build", help="the build folder")
    parser.add_argument("launcher", nargs=argparse.REMAINDER, help="such as mpirun -np 2")
    arguments = parser.parse_args()
    start = [*arguments.launcher, f"{arguments.build}/bin/lmngr-run"]
    program = f"{arguments.build}/bench/front-ends"
    pairs = [(run([*start, program]), run([*start, "--component", program])) for _ in range(arguments.pairs)]
    print(f"{'collective':<12}{'bytes':>8}{'preload us':>12}{'component us':>14}{'ratio':>7}")
    ratios = []
    for cell in pairs[0][0]:
        preload, component = (statistics.median(pair[side][cell] for pair in pairs) for side in (0, 1))
        ratios.append(statistics.median(pair[1][cell] / pair[0][cell] for pair in pairs))
        print(f"{cell[0]:<12}{cell[1]:>8}{preload:>12.3f}{component:>14.3f}{ratios[-1]:>7.2f}")
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, highest {max(ratios):.2f}")


if __name__ == "__main__":
    main()
