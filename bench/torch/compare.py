"""Times lmngr beside Gloo, in alternating rounds of one job.

    torchrun --nproc-per-node 2 compare.py [--seconds S] [allreduce] [decode] [train]

LMNGR_TRANSPORTS=ofi keeps lmngr off shared memory, so that both backends use TCP.
"""
import argparse
import functools
import statistics
import time
from collections.abc import Callable

import lmngr.torch
import torch
import torch.distributed as dist
from torch import nn

Step = Callable[[], object]
Workload = Callable[[dist.ProcessGroup], Step]

SIZES = {"8 B": 8, "1 KiB": 1 << 10, "16 KiB": 16 << 10, "128 KiB": 128 << 10, "1 MiB": 1 << 20, "24 MiB": 24 << 20}
ROUNDS = 7
WIDTH = 256


def allreduce(size: int, group: dist.ProcessGroup) -> Step:
    tensor = torch.zeros(size // 4)
    return lambda: dist.all_reduce(tensor, group=group)


def decode(group: dist.ProcessGroup) -> Step:
    """One token through 24 layers: the four split matrix products of each, and its two allreduces."""
    inner = [WIDTH // group.size(), 4 * WIDTH // group.size()]
    halves = [(torch.randn(size, WIDTH) / WIDTH, torch.randn(WIDTH, size) / WIDTH) for size in inner * 24]

    def step() -> None:
        state = torch.ones(WIDTH)
        for first, second in halves:
            share = second @ nn.functional.gelu(first @ nn.functional.layer_norm(state, [WIDTH]))
            dist.all_reduce(share, group=group)
            state = state + share

    return step


def train(group: dist.ProcessGroup) -> Step:
    """A DDP step of a 4-layer transformer with 3 million parameters, on 128 tokens in each rank."""
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=4 * WIDTH, dropout=0, batch_first=True)
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, num_layers=4), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs, targets = torch.randn(2, 4, 32, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    return step


def time_of(step: Step, repeats: int) -> float:
    """Seconds for each step, on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed) / repeats


def compare(name: str, workload: Workload, groups: list[dist.ProcessGroup], seconds: float) -> float:
    steps = [workload(group) for group in groups]
    for step in steps:
        time_of(step, 3)
    repeats = [max(1, int(seconds / len(steps) / ROUNDS / time_of(step, 3))) for step in steps]
    rounds = [list(map(time_of, steps, repeats)) for _ in range(ROUNDS if seconds else 1)]
    gloo, ours = (float(statistics.median(times)) for times in zip(*rounds))
    say(f"{name:24}{gloo * 1e6:12,.1f}{ours * 1e6:12,.1f}{gloo / ours:9.2f}x")
    return gloo / ours


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times lmngr beside Gloo.")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each row (default: %(default)s)")
    parser.add_argument("parts", nargs="*", metavar="allreduce|decode|train")
    args = parser.parse_args()
    known = ["allreduce", "decode", "train"]
    parts = args.parts or known
    if unknown := set(parts) - set(known):
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(known)}")

    dist.init_process_group("lmngr")
    world = dist.group.WORLD
    assert isinstance(world, lmngr.torch.ProcessGroupLmngr)
    groups = [dist.new_group(backend="gloo"), world]
    say(f"PyTorch {torch.__version__}, {world.size()} ranks of {torch.get_num_threads()} threads, "
        f"lmngr over {world.team.info()['transports']}")
    say(f"{'Median, in µs':24}{'Gloo':>12}{'lmngr':>12}{'Speed-up':>10}")
    if "allreduce" in parts:
        ratios = [compare(f"allreduce, {name}", functools.partial(allreduce, size), groups, args.seconds)
                  for name, size in SIZES.items()]
        say(f"{'allreduce, geometric mean':48}{statistics.geometric_mean(ratios):9.2f}x")
    if "decode" in parts:
        compare("tensor-parallel token", decode, groups, args.seconds)
    if "train" in parts:
        compare("DDP step", train, groups, args.seconds)
    dist.barrier()  # Gloo aborts if its threads still hold a tensor when Python exits
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
