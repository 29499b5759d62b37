"""The Llama family's forward pass, written once for every kernel backend."""

import math
from dataclasses import dataclass

import torch

from draftwire_engine.batch import Batch
from draftwire_engine.checkpoint import Weights
from draftwire_engine.config import ModelConfig
from draftwire_engine.kernels.interface import Matrix, Ops
from draftwire_engine.pages import KvCache
from draftwire_engine.rotary import rotary_frequencies, rotary_table


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: torch.Tensor
    gate_up: Matrix
    down: Matrix


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights, ops: Ops, positions: int) -> None:
        shapes = _weight_shapes(config)

        def read(name: str) -> torch.Tensor:
            return weights.tensor(f"{name}.weight", shapes[name], config.dtype)

        def norm(name: str) -> torch.Tensor:
            return read(name).to(ops.device, torch.float32, copy=True)

        def matrix(*names: str) -> Matrix:
            return ops.pack([read(name) for name in names])

        self._ops = ops
        self._epsilon = config.norm_epsilon
        frequencies = rotary_frequencies(config.rope, config.head_dim)
        self._rotary = rotary_table(frequencies, positions).to(ops.device)
        self._embedding = matrix("model.embed_tokens")
        self._head = self._embedding if config.tied_embeddings else matrix("lm_head")
        self._final_norm = norm("model.norm")
        self._layers = [
            Layer(
                attention_norm=norm(f"{layer}.input_layernorm"),
                qkv=matrix(*(f"{layer}.self_attn.{part}_proj" for part in "qkv")),
                attention_out=matrix(f"{layer}.self_attn.o_proj"),
                mlp_norm=norm(f"{layer}.post_attention_layernorm"),
                gate_up=matrix(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                down=matrix(f"{layer}.mlp.down_proj"),
            )
            for layer in (f"model.layers.{index}" for index in range(config.layers))
        ]

    @staticmethod
    def weight_count(config: ModelConfig) -> int:
        return sum(map(math.prod, _weight_shapes(config).values()))

    def forward(self, batch: Batch, cache: KvCache) -> torch.Tensor:
        x = self._ops.run_layers(self._hidden_states, batch, cache)
        return self._ops.linear(x.index_select(0, batch.output_rows), self._head)

    def _hidden_states(self, batch: Batch, cache: KvCache) -> torch.Tensor:
        ops = self._ops
        residual = ops.embed(self._embedding, batch.token_ids)  # [rows, hidden]
        delta = None
        for layer, kv in zip(self._layers, cache.layers, strict=True):
            x = ops.add_norm(residual, delta, layer.attention_norm, self._epsilon)
            queries = ops.rotate_and_store(ops.linear(x, layer.qkv), self._rotary, batch, kv)
            delta = ops.linear(ops.attend(queries, batch, kv), layer.attention_out)
            x = ops.add_norm(residual, delta, layer.mlp_norm, self._epsilon)
            delta = ops.linear(ops.gated_silu(ops.linear(x, layer.gate_up)), layer.down)
        return ops.add_norm(residual, delta, self._final_norm, self._epsilon)


def _weight_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    hidden, inner = config.hidden_size, config.intermediate_size
    query_width, kv_width = config.query_heads * config.head_dim, config.kv_heads * config.head_dim
    per_layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (query_width, hidden),
        "self_attn.k_proj": (kv_width, hidden),
        "self_attn.v_proj": (kv_width, hidden),
        "self_attn.o_proj": (hidden, query_width),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens": (config.vocab_size, hidden), "model.norm": (hidden,)} | {
        f"model.layers.{index}.{name}": shape
        for index in range(config.layers)
        for name, shape in per_layer.items()
    }
    if not config.tied_embeddings:
        shapes["lm_head"] = (config.vocab_size, hidden)
    return shapes
