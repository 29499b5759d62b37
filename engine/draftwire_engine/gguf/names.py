"""Finds a Hugging Face tensor in a GGUF, and undoes what llama.cpp's converter did to it."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from gguf import MODEL_ARCH_NAMES, get_tensor_name_map
from torch import Tensor

from draftwire_engine.gguf.architectures import ARCHITECTURES, Fields
from draftwire_engine.gguf.header import StoredTensor

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_EXPERT = re.compile(r"(?:\w+\.)?experts\.(\d+)\.(\w+)\.(weight|bias)")
_PROJECTIONS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_PROJECTIONS |= {"w1": "gate", "w3": "up", "w2": "down"}
# A layer's tensors that the converter names by itself, and not by gguf's table.
_RENAMED = {
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias",
}


class Source(NamedTuple):
    name: str  # In the file.
    stored: StoredTensor  # All or a part of that tensor.
    rows: Tensor | None = None  # Which of its rows the original had, in their order.
    inputs: Tensor | None = None  # The same for its columns.
    restore: Callable[[Tensor], Tensor] | None = None


class TensorNames:
    def __init__(self, architecture: str, fields: Fields, tensors: dict[str, StoredTensor]) -> None:
        self._architecture = ARCHITECTURES[architecture]
        self._fields, self._tensors = fields, tensors
        [kind] = (each for each, name in MODEL_ARCH_NAMES.items() if name == architecture)
        # Each layer's names are those of layer 0.
        self._table = get_tensor_name_map(kind, 1)

    def find(self, name: str) -> Source | None:
        if not (layer := _LAYER.fullmatch(name)):
            return self._whole(self._table.get_name(name, (".weight",)) or "")
        block, name = f"blk.{layer[1]}.", layer[2]
        if expert := _EXPERT.fullmatch(name):
            return self._expert(block, int(expert[1]), _PROJECTIONS[expert[2]], expert[3])
        if name.endswith((".gate_up_proj", ".down_proj", "_linear.weight")):
            return None  # A stack of experts. They are handed out one by one.
        stored = self._table.get_name(f"model.layers.0.{name}", (".weight", ".bias")) or ""
        source = self._whole(block + _RENAMED.get(name, stored.removeprefix("blk.0.")))
        if source and self._architecture.permutes_qk and re.match(r"self_attn\.[qk]_proj", name):
            pairs = torch.arange(source.stored.shape[0]).view(-1, self._fields["head_dim"] // 2, 2)
            return source._replace(rows=pairs.transpose(1, 2).flatten())
        return source

    def originals(self, name: str) -> list[str]:
        """The names that a layer's stored tensor may have had."""
        if not (match := re.fullmatch(r"blk\.(\d+)\.(.+)(\.\w+)", name)):
            return []
        return [
            original.replace(".0.", f".{match[1]}.") + match[3]
            for original, (_, stored) in self._table.mapping.items()
            if stored == f"blk.0.{match[2]}"
        ]

    def _whole(self, name: str) -> Source | None:
        return Source(name, self._tensors[name]) if name in self._tensors else None

    def _expert(self, block: str, index: int, projection: str, suffix: str) -> Source | None:
        if source := self._whole(f"{block}ffn_{projection}_exps.{suffix}"):
            return source._replace(stored=source.stored.select(index))
        if projection != "down" and (source := self._whole(f"{block}ffn_gate_up_exps.{suffix}")):
            both = source.stored.select(index)
            half = both.shape[0] // 2
            return source._replace(stored=both.narrow(half if projection == "up" else 0, half))
        return None
