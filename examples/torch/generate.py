"""Generates tokens from a transformer whose layers are split across the ranks, as vLLM and Megatron split theirs.

    torchrun --nproc-per-node 2 generate.py

The weights are random, so the tokens mean nothing. Each layer costs two short allreduces for each token.
"""
import argparse
import time

import lmngr.torch  # noqa: F401 (registers the backend)
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, WIDTH, HEAD = 1024, 256, 32


class SplitLayer(nn.Module):
    """This rank's share of the attention heads and of the feed-forward units."""

    def __init__(self, ranks: int, most_tokens: int) -> None:
        super().__init__()
        heads = max(WIDTH // HEAD // ranks, 1)
        self.attention_in = nn.Linear(WIDTH, 3 * heads * HEAD, bias=False)
        self.attention_out = nn.Linear(heads * HEAD, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH // ranks, bias=False)
        self.down = nn.Linear(4 * WIDTH // ranks, WIDTH, bias=False)
        self.keys, self.values = torch.zeros(2, 1, heads, most_tokens, HEAD)

    def forward(self, state: Tensor, position: int) -> Tensor:
        query, key, value = self.attention_in(functional.layer_norm(state, [WIDTH])).view(3, 1, -1, HEAD)
        self.keys[:, :, position], self.values[:, :, position] = key, value
        attended = functional.scaled_dot_product_attention(
            query.unsqueeze(2), self.keys[:, :, :position + 1], self.values[:, :, :position + 1])
        state = state + add_up(self.attention_out(attended.flatten()))
        return state + add_up(self.down(functional.gelu(self.up(functional.layer_norm(state, [WIDTH])))))


def add_up(share: Tensor) -> Tensor:
    dist.all_reduce(share)
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description="Generates tokens with tensor parallelism.")
    parser.add_argument("--backend", default="lmngr")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()

    dist.init_process_group(args.backend)
    torch.manual_seed(0)
    embedding, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
    torch.manual_seed(1 + dist.get_rank())
    layers = [SplitLayer(dist.get_world_size(), args.tokens) for _ in range(args.layers)]

    tokens = [0]
    dist.barrier()
    start = time.perf_counter()
    with torch.inference_mode():
        for position in range(args.tokens):
            state = embedding.weight[tokens[-1]]
            for layer in layers:
                state = layer(state, position)
            tokens.append(int(head(state).argmax()))
    if dist.get_rank() == 0:
        print("tokens:", *tokens)
        print(f"{(time.perf_counter() - start) / args.tokens * 1e3:.1f} ms per token")
    dist.barrier()  # Gloo aborts if its threads still hold a tensor when Python exits
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
