"""Trains a small language model with DistributedDataParallel.

    torchrun --nproc-per-node 2 train.py
"""
import argparse
import time

import lmngr.torch  # noqa: F401 (registers the backend)
import torch
import torch.distributed as dist
from torch import Tensor, nn

VOCABULARY, WIDTH, LENGTH = 256, 256, 32


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=4 * WIDTH, dropout=0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, num_layers=4)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.size(1))
        return self.head(self.layers(self.embedding(tokens), mask, is_causal=True))


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small language model to count.")
    parser.add_argument("--backend", default="lmngr")
    parser.add_argument("--steps", type=int, default=51)
    args = parser.parse_args()

    dist.init_process_group(args.backend)
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(LanguageModel())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=True)

    start = time.perf_counter()
    for step in range(args.steps):
        text = (torch.randint(VOCABULARY, (4, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY
        loss = nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean:.3f}")
    if dist.get_rank() == 0:
        print(f"{(time.perf_counter() - start) / args.steps * 1e3:.1f} ms per step")
    dist.barrier()  # Gloo aborts if its threads still hold a tensor when Python exits
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
