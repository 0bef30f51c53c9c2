"""Times lmngr beside its rivals, in alternating rounds of one job.

    torchrun --nproc-per-node 2 compare.py [--seconds S] [--model FOLDER] [overhead] [allreduce] [decode] [train]

The job runs under SCHED_BATCH. Without that, Gloo's threads keep preempting each other where cores are few, and it is
up to 10 times slower. LMNGR_TRANSPORTS=tcp keeps lmngr off shared memory, so that both backends use TCP.
"""
import argparse
import functools
import os
import pathlib
import statistics
import time
from collections.abc import Callable
from typing import Any

os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Threads inherit it, so it comes before any exists.

import lmngr.torch  # noqa: E402, F401
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.testing._internal.distributed.fake_pg  # noqa: E402, F401
from torch import nn  # noqa: E402

Step = Callable[[], object]

SIZES = {"8 B": 8, "1 KiB": 1 << 10, "16 KiB": 16 << 10, "128 KiB": 128 << 10, "1 MiB": 1 << 20, "24 MiB": 24 << 20}
ROUNDS = 7
WIDTH = 256


def time_of(step: Step, repeats: int) -> float:
    """Seconds for each step, on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed) / repeats


def medians(steps: list[Step], seconds: float) -> list[float]:
    for step in steps:
        time_of(step, 3 if seconds else 1)
    repeats = [max(1, int(seconds / len(steps) / ROUNDS / time_of(step, 3))) if seconds else 1 for step in steps]
    rounds = [list(map(time_of, steps, repeats)) for _ in range(ROUNDS if seconds else 1)]
    return [float(statistics.median(times)) for times in zip(*rounds)]


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def row(name: str, rival: float, ours: float) -> None:
    say(f"{name:44}{rival * 1e6:12,.1f}{ours * 1e6:12,.1f}{rival / ours:9.2f}x")


def reducer(group: Any) -> Callable[[torch.Tensor], object]:
    return functools.partial(dist.all_reduce, group=group)


def operator() -> Callable[[torch.Tensor], object]:
    name = dist.distributed_c10d._get_default_group().group_name
    return lambda tensor: torch.ops.lmngr.all_reduce_(tensor, name)


def overhead(gloo: Any, args: argparse.Namespace) -> None:
    """The rival is PyTorch's backend that does nothing."""
    ways = [reducer(dist.new_group(backend="fake")), reducer(dist.group.WORLD), operator()]
    fake, ours, direct = medians([functools.partial(way, torch.zeros(2)) for way in ways], args.seconds)
    row("8 B: the fake backend", fake, ours)
    row("8 B: the fake backend; the operator", fake, direct)


def allreduce(gloo: Any, args: argparse.Namespace) -> None:
    for name, size in SIZES.items():
        steps: list[Step] = [functools.partial(reducer(group), torch.zeros(size // 4))
                             for group in (gloo, dist.group.WORLD)]
        row(f"allreduce of {name}: Gloo", *medians(steps, args.seconds))


def decode(gloo: Any, args: argparse.Namespace) -> None:
    from llama import Decoder
    if not args.model:
        from huggingface_hub import snapshot_download
        args.model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct",
                                       allow_patterns=["config.json", "model.safetensors"])
    split = Decoder(pathlib.Path(args.model), dist.get_rank(), dist.get_world_size())
    whole = Decoder(pathlib.Path(args.model), 0, 1) if dist.get_rank() == 0 else None
    threads = torch.get_num_threads()

    def alone() -> None:
        """The other ranks sleep meanwhile."""
        if whole:
            torch.set_num_threads(threads * dist.get_world_size())
            whole.step(lambda _: None)
            torch.set_num_threads(threads)

    steps: list[Step] = [functools.partial(split.step, way)
                         for way in (reducer(gloo), reducer(dist.group.WORLD), operator())]
    gloos, ours, direct, single = medians([*steps, alone], 10 * args.seconds)
    if whole and any(ours != theirs for ours, theirs in zip(split.tokens, whole.tokens)):
        raise SystemExit(f"the split model gave the tokens {split.tokens}, and the whole one {whole.tokens}")
    row("a token: Gloo", gloos, ours)
    row("a token: Gloo; the operator", gloos, direct)
    row("a token: one process with all the cores", single, ours)


def train(gloo: Any, args: argparse.Namespace) -> None:
    """A DDP step of a 4-layer transformer with 3 million parameters, on 128 tokens in each rank."""
    def trainer(group: Any) -> Step:
        layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=4 * WIDTH, dropout=0, batch_first=True)
        model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, num_layers=4), process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        inputs, targets = torch.randn(2, 4, 32, WIDTH)

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()

        return step

    row("a DDP step: Gloo", *medians([trainer(gloo), trainer(dist.group.WORLD)], 2 * args.seconds))


def main() -> None:
    parts = {part.__name__: part for part in (overhead, allreduce, decode, train)}
    parser = argparse.ArgumentParser(description="Times lmngr beside its rivals.")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each short row (default: %(default)s)")
    parser.add_argument("--model", help="a Llama model's folder (default: SmolLM2-135M-Instruct, from Hugging Face)")
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(parts)}")

    dist.init_process_group("lmngr")
    world: Any = dist.group.WORLD
    gloo: Any = dist.new_group(backend="gloo")
    if hasattr(gloo, "team"):
        parser.error("LMNGR_REPLACE_GLOO would have lmngr timed against itself; unset it")
    say(f"PyTorch {torch.__version__}, {world.size()} ranks of {torch.get_num_threads()} threads, "
        f"lmngr over {world.team.info()['transports']}")
    say(f"{'Median, in µs':44}{'Rival':>12}{'lmngr':>12}{'Speed-up':>10}")
    for name in args.parts or parts:
        parts[name](gloo, args)
    dist.barrier()  # Gloo aborts if its threads still hold a tensor when Python exits
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
