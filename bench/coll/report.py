#!/usr/bin/env python3
"""Read the output of `lmcoll-bench --csv`; print its speed-ups as a table and plot them against size."""
import argparse
import csv
import math
import sys
from html import escape
from pathlib import Path
from statistics import geometric_mean
from typing import Iterable, Iterator

Curve = dict[int, float]  # bytes -> speed-up

COLUMNS, PANEL_WIDTH, PANEL_HEIGHT, HEADER = 4, 225, 150, 60
LEFT, TOP, PLOT_WIDTH, PLOT_HEIGHT = 44, 22, 166, 100
WIN, LOSS, GRID, INK, FAINT = "#1f6fb2", "#c8401e", "#e2e2e2", "#222222", "#666666"


def read_curves(lines: Iterable[str]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for row in csv.DictReader(lines):
        if row["collective"] == "geomean":  # the last row of a run that succeeded
            return curves
        curves.setdefault(row["collective"], {})[int(row["bytes"])] = float(row["speedup"])
    raise ValueError("the run did not finish")


def size_label(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def speedups(curves: dict[str, Curve]) -> list[float]:
    return [value for curve in curves.values() for value in curve.values()]


def sizes_of(curves: dict[str, Curve]) -> list[int]:
    return sorted({size for curve in curves.values() for size in curve})


def table(curves: dict[str, Curve]) -> Iterator[str]:
    sizes = sizes_of(curves)
    yield f"{'Speed-up over the host':22}" + "".join(f"{size_label(size):>8}" for size in sizes) + f"{'mean':>8}"
    for name, curve in curves.items():
        cells = "".join(f"{curve[size]:8.2f}" if size in curve else " " * 8 for size in sizes)
        yield f"{name:22}{cells}{geometric_mean(curve.values()):8.2f}"
    values = speedups(curves)
    yield f"\nGeometric mean {geometric_mean(values):.2f}, lowest {min(values):.2f}, highest {max(values):.2f}"


def text(x: float, y: float, words: str, style: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def panel(name: str, curve: Curve, sizes: list[int], octaves: range) -> Iterator[str]:
    """One collective, on the logarithmic axes that all panels share."""
    def x_of(size: int) -> float:
        if size == 0 or len(sizes) < 2:
            return LEFT + PLOT_WIDTH / 2
        return LEFT + PLOT_WIDTH * math.log(size / sizes[0]) / math.log(sizes[-1] / sizes[0])

    def y_of(speedup: float) -> float:
        return TOP + PLOT_HEIGHT * (octaves[-1] - math.log2(speedup)) / (len(octaves) - 1)

    yield text(LEFT, TOP - 8, name, f'font-weight="bold" fill="{INK}"')
    yield text(LEFT + PLOT_WIDTH, TOP - 8, f"{geometric_mean(curve.values()):.1f}×", f'text-anchor="end" fill="{WIN}"')
    for octave in octaves:
        y = y_of(2.0 ** octave)
        yield f'<path d="M{LEFT} {y:.1f}h{PLOT_WIDTH}" stroke="{GRID if octave else FAINT}"/>'
        yield text(LEFT - 8, y + 3.5, f"{2.0 ** octave:g}×", f'text-anchor="end" font-size="10" fill="{FAINT}"')
    for size in [] if 0 in curve else sorted({sizes[0], sizes[len(sizes) // 2], sizes[-1]}):
        yield text(x_of(size), TOP + PLOT_HEIGHT + 14, size_label(size),
                   f'text-anchor="middle" font-size="10" fill="{FAINT}"')
    points = " ".join(f"{x_of(size):.1f},{y_of(value):.1f}" for size, value in curve.items())
    yield f'<polyline points="{points}" fill="none" stroke="{WIN}" stroke-width="2"/>'
    for size, value in curve.items():
        yield f'<circle cx="{x_of(size):.1f}" cy="{y_of(value):.1f}" r="3" fill="{WIN if value >= 1 else LOSS}"/>'


def plot(curves: dict[str, Curve], title: str) -> Iterator[str]:
    values = speedups(curves)
    octaves = range(min(-1, math.floor(math.log2(min(values)))), max(1, math.ceil(math.log2(max(values)))) + 1)
    sizes = [size for size in sizes_of(curves) if size]
    width, height = COLUMNS * PANEL_WIDTH + 16, HEADER + math.ceil(len(curves) / COLUMNS) * PANEL_HEIGHT
    yield (f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
           f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11">')
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield text(16, 26, title, f'font-size="16" font-weight="bold" fill="{INK}"')
    yield text(16, 45, f"Against the size of one rank's block. Geometric mean {geometric_mean(values):.2f}×; "
               "above 1× lmngr is faster, and red marks where it is slower.", f'font-size="12" fill="{FAINT}"')
    for i, (name, curve) in enumerate(curves.items()):
        yield f'<g transform="translate({i % COLUMNS * PANEL_WIDTH} {HEADER + i // COLUMNS * PANEL_HEIGHT})">'
        yield from panel(name, curve, sizes, octaves)
        yield "</g>"
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("svg", type=Path, help="where to write the plot")
    parser.add_argument("--title", default="Speed-up of lmngr over the host MPI")
    args = parser.parse_args()
    try:
        curves = read_curves(sys.stdin)
        summary, picture = "\n".join(table(curves)), "\n".join(plot(curves, args.title))
    except (KeyError, TypeError, ValueError) as error:
        sys.exit(f"report.py: expected the whole output of lmcoll-bench --csv on standard input ({error})")
    print(summary)
    try:
        args.svg.write_text(picture + "\n", encoding="utf-8")
    except OSError as error:
        sys.exit(f"report.py: cannot write the plot: {error}")
    print(f"Plot: {args.svg}")


if __name__ == "__main__":
    main()
