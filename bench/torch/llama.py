"""A Llama model's decoder, with its layers split among ranks as vLLM and Megatron split theirs."""
import json
import pathlib
from collections.abc import Callable

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

MOST_TOKENS = 64


class Decoder:
    """Generates greedily from one token. `add_up` sums a tensor over the ranks, in place."""

    def __init__(self, folder: pathlib.Path, rank: int, ranks: int) -> None:
        config = json.loads((folder / "config.json").read_text())
        weights = load_file(folder / "model.safetensors")
        self.width, self.epsilon = config["hidden_size"], config["rms_norm_eps"]
        self.head, groups = self.width // config["num_attention_heads"], config["num_key_value_heads"]
        self.rank, self.ranks = rank, ranks

        def share(name: str, parts: int, dim: int = 0) -> Tensor:
            whole = weights[f"model.{name}.weight"].unflatten(dim, (parts, -1))
            return whole.tensor_split(ranks, dim)[rank].flatten(dim, dim + 1).float().contiguous()

        def layer(number: int) -> dict[str, Tensor]:
            attention, mlp, units = f"layers.{number}.self_attn", f"layers.{number}.mlp", config["intermediate_size"]
            made = {name: share(f"{attention}.{name}_proj", groups, int(name == "o")) for name in "qkvo"}
            made |= {name: share(f"{mlp}.{name}_proj", units, int(name == "down")) for name in ("gate", "up", "down")}
            made |= {name: weights[f"model.layers.{number}.{name}_layernorm.weight"].float()
                     for name in ("input", "post_attention")}
            return made | {"cache": torch.zeros(2, len(made["k"]) // self.head, MOST_TOKENS, self.head)}

        self.layers = [layer(number) for number in range(config["num_hidden_layers"])]
        self.embedding, self.norm = weights["model.embed_tokens.weight"], weights["model.norm.weight"].float()
        self.vocabulary = torch.arange(len(self.embedding)).tensor_split(ranks)[rank]
        self.output = weights.get("lm_head.weight", self.embedding)[self.vocabulary].float()
        angles = torch.arange(MOST_TOKENS).outer(config["rope_theta"] ** -(torch.arange(0, self.head, 2) / self.head))
        self.cos, self.sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
        self.tokens = [1]

    def rotate(self, heads: Tensor, position: int) -> Tensor:
        return heads * self.cos[position] + heads.roll(self.head // 2, -1) * self.sin[position]

    def attend(self, layer: dict[str, Tensor], state: Tensor, position: int) -> Tensor:
        keys, values = layer["cache"][:, :, :position + 1]
        keys[:, -1] = self.rotate((layer["k"] @ state).view(-1, self.head), position)
        values[:, -1] = (layer["v"] @ state).view(-1, self.head)
        queries = self.rotate((layer["q"] @ state).view(len(keys), -1, self.head), position)
        return layer["o"] @ functional.scaled_dot_product_attention(queries[None], keys[None], values[None]).flatten()

    @torch.inference_mode()
    def step(self, add_up: Callable[[Tensor], object]) -> None:
        if len(self.tokens) == MOST_TOKENS:
            del self.tokens[1:]
        state = self.embedding[self.tokens[-1]].float()
        for layer in self.layers:
            normed = functional.rms_norm(state, [self.width], layer["input"], self.epsilon)
            add_up(change := self.attend(layer, normed, len(self.tokens) - 1))
            state += change
            normed = functional.rms_norm(state, [self.width], layer["post_attention"], self.epsilon)
            add_up(change := layer["down"] @ (functional.silu(layer["gate"] @ normed) * (layer["up"] @ normed)))
            state += change
        score, index = (self.output @ functional.rms_norm(state, [self.width], self.norm, self.epsilon)).max(0)
        best = torch.zeros(2, self.ranks)
        best[0, self.rank], best[1, self.rank] = score, self.vocabulary[index]
        add_up(best)
        self.tokens.append(int(best[1, best[0].argmax()]))
