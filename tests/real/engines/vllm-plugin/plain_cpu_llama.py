"""The forward pass of a Llama model with tied embeddings, in plain torch, over paged KV memory."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from transformers import LlamaConfig


@dataclass
class Chunk:
    """The tokens that one request adds in a step."""

    token_ids: list[int]
    # Where each of the request's tokens lies in KV memory. The new ones are last.
    slots: Tensor

    def positions(self) -> Tensor:
        return torch.arange(len(self.slots) - len(self.token_ids), len(self.slots))


class Llama:
    def __init__(self, folder: Path, config: LlamaConfig) -> None:
        self.config = config
        self.weights = {
            name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()
        }
        self.head_size = config.hidden_size // config.num_attention_heads
        exponents = -torch.arange(0, self.head_size, 2) / self.head_size
        self.frequencies = config.rope_parameters["rope_theta"] ** exponents

    def allocate_kv(self, tokens: int) -> None:
        layers, heads = self.config.num_hidden_layers, self.config.num_key_value_heads
        self.kv = torch.zeros(layers, 2, tokens, heads, self.head_size)

    def forward(self, chunks: list[Chunk]) -> Tensor:
        """Returns the logits after each chunk's last token."""
        embeddings = self.weights["model.embed_tokens.weight"]
        hidden = embeddings[[token for chunk in chunks for token in chunk.token_ids]]
        positions = torch.cat([chunk.positions() for chunk in chunks])
        angles = (positions[:, None] * self.frequencies)[:, None]
        for layer in range(self.config.num_hidden_layers):
            hidden = hidden + self.attend(layer, hidden, chunks, angles)
            hidden = hidden + self.feed_forward(layer, hidden)
        last = torch.tensor([len(chunk.token_ids) for chunk in chunks]).cumsum(0) - 1
        return linear(self.normalize(hidden[last], self.weights["model.norm.weight"]), embeddings)

    def attend(self, layer: int, hidden: Tensor, chunks: list[Chunk], angles: Tensor) -> Tensor:
        hidden = self.normalize(hidden, self.weight(layer, "input_layernorm"))
        queries, keys, values = (
            linear(hidden, self.weight(layer, f"self_attn.{kind}_proj")).unflatten(
                1, (-1, self.head_size)
            )
            for kind in "qkv"
        )
        sizes = [len(chunk.token_ids) for chunk in chunks]
        parts = (
            part.split(sizes) for part in (rotate(queries, angles), rotate(keys, angles), values)
        )
        all_keys, all_values = self.kv[layer]
        outputs = []
        for chunk, query, key, value in zip(chunks, *parts, strict=True):
            positions = chunk.positions()
            all_keys[chunk.slots[positions]], all_values[chunk.slots[positions]] = key, value
            causal = torch.arange(len(chunk.slots))[None] <= positions[:, None]
            inputs = (query, all_keys[chunk.slots], all_values[chunk.slots])
            by_head = (tensor.transpose(0, 1)[None] for tensor in inputs)
            output = scaled_dot_product_attention(*by_head, attn_mask=causal, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1).flatten(1))
        return linear(torch.cat(outputs), self.weight(layer, "self_attn.o_proj"))

    def feed_forward(self, layer: int, hidden: Tensor) -> Tensor:
        hidden = self.normalize(hidden, self.weight(layer, "post_attention_layernorm"))
        gate = silu(linear(hidden, self.weight(layer, "mlp.gate_proj")))
        up = linear(hidden, self.weight(layer, "mlp.up_proj"))
        return linear(gate * up, self.weight(layer, "mlp.down_proj"))

    def normalize(self, hidden: Tensor, gain: Tensor) -> Tensor:
        return rms_norm(hidden, gain.shape, gain, self.config.rms_norm_eps)

    def weight(self, layer: int, name: str) -> Tensor:
        return self.weights[f"model.layers.{layer}.{name}.weight"]


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)
