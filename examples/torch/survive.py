"""Trains on, from memory, after a rank is killed.

    python survive.py

It starts its own ranks, since torchrun would end them all. It needs a PyTorch that has dist.shrink_group().
"""
import argparse
import multiprocessing
import os
import signal
import tempfile
from typing import Any

import lmngr.torch  # noqa: F401 (registers the backend)
import torch
import torch.distributed as dist
from torch import Tensor, nn


def train(model: nn.Module, step: Tensor, args: argparse.Namespace, is_victim: bool) -> None:
    """The last step may have ended on some survivors only, so all start from rank 0's weights and step."""
    dist.broadcast(step, group_src=0)
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    while step < args.steps:
        if is_victim and step == args.steps // 2:
            os.kill(os.getpid(), signal.SIGKILL)
        inputs = torch.randn(64, 16)
        loss = nn.functional.mse_loss(parallel(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 5 == 0 and dist.get_rank() == 0:
            print(f"step {step} on {dist.get_world_size()} ranks: loss {loss:.4f}", flush=True)
        step += 1


def run_rank(rank: int, store: str, args: argparse.Namespace) -> None:
    dist.init_process_group("lmngr", f"file://{store}", rank=rank, world_size=args.ranks)
    torch.manual_seed(rank)
    model, step = nn.Linear(16, 1), torch.tensor(0)
    while True:
        try:
            train(model, step, args, is_victim=rank == args.victim)
            break
        except RuntimeError:
            world: Any = dist.group.WORLD
            if not (lost := world.team.lost_ranks()):
                raise
        dist.shrink_group(lost, shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        if dist.get_rank() == 0:
            print(f"lost ranks {lost}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on after a rank is killed.")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--victim", type=int, default=0)
    parser.add_argument("--steps", type=int, default=41)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, f"{folder}/store", args)) for rank in range(args.ranks)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    raise SystemExit(any(process.exitcode for rank, process in enumerate(ranks) if rank != args.victim))


if __name__ == "__main__":
    main()
