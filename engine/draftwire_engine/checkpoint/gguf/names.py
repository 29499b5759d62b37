"""Finds a Hugging Face tensor in a GGUF, and undoes what llama.cpp's converter did to it."""

import re
from collections.abc import Iterator

import torch
from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

from draftwire_engine.checkpoint.gguf.architectures import ARCHITECTURES, Fields
from draftwire_engine.checkpoint.gguf.delta_nets import delta_net_sources
from draftwire_engine.checkpoint.gguf.header import StoredTensor
from draftwire_engine.checkpoint.gguf.mamba import MAMBA_SOURCES
from draftwire_engine.checkpoint.gguf.source import Source

_LAYER = re.compile(r"(model|backbone|mtp)\.layers\.(\d+)\.(.+)")
_STORED_LAYER = re.compile(r"blk\.(\d+)\.(.+?)(\.\w+)?")
_EXPERT = re.compile(r"(?:\w+\.)?experts\.(\d+)\.(\w+)\.(weight|bias)")
_ATTENTION = re.compile(r"(?:self_attn|mixer)\.([qkv])_proj\.(weight|bias)")
_PROJECTIONS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_PROJECTIONS |= {"w1": "gate", "w3": "up", "w2": "down"}
# The converter renames these tensors of a layer before it looks them up in gguf's table.
_RENAMED = {
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias",
}
# A file keeps Qwen's MTP layer as DeepSeek does, in a block after the last.
_QWEN_MTP = {
    "mtp.fc.weight": "eh_proj",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.norm.weight": "shared_head_norm",
}


class TensorNames:
    def __init__(self, architecture: str, fields: Fields, tensors: dict[str, StoredTensor]) -> None:
        self._architecture = ARCHITECTURES[architecture]
        self._fields, self._tensors, self._layers = fields, tensors, fields["num_hidden_layers"]
        self._mtp_layers = fields.get("num_nextn_predict_layers") or fields.get(
            "mtp_num_hidden_layers", 0
        )
        [kind] = (each for each, name in MODEL_ARCH_NAMES.items() if name == architecture)
        self._table = get_tensor_name_map(kind, 1)  # Every layer's names are like the first's.
        self._own = {name: [Source(stored)] for name, stored in _RENAMED.items()}
        if "mamba_conv_bias" in fields:
            self._own |= MAMBA_SOURCES
        if "linear_num_key_heads" in fields:
            self._own |= delta_net_sources(fields, is_tiled=self._architecture.tiles_value_heads)

    def find(self, name: str) -> Source | None:
        source = next((each for each in self._places(name) if each.name in self._tensors), None)
        is_norm = source and re.search(r"(?<!ssm_)norm\.weight$", source.name)
        if source and is_norm and self._architecture.shifts_norms:
            return source._replace(restore=lambda weights: weights - 1)
        return source

    def kv_b_halves(self, name: str) -> tuple[str, str] | None:
        """The converter splits DeepSeek's `kv_b_proj` by head, and transposes the keys' half."""
        if match := re.fullmatch(r"model\.layers\.(\d+)\.self_attn\.kv_b_proj\.weight", name):
            keys, values = (f"blk.{match[1]}.attn_{each}_b.weight" for each in "kv")
            if keys in self._tensors and values in self._tensors:
                return keys, values
        return None

    def is_unneeded(self, stored: str, unneeded: str) -> bool:
        """Tells whether a tensor is an MTP layer's, or may have had a name in `unneeded`."""
        if not (match := _STORED_LAYER.fullmatch(stored)):
            return stored == "output_norm.weight" and bool(re.search(unneeded, "model.norm.weight"))
        layer, module, suffix = match.groups("")
        if re.search(unneeded, f"model.layers.{layer}."):  # The regex may match the whole layer.
            return True
        return self._layers <= int(layer) < self._layers + self._mtp_layers or any(
            re.search(unneeded, original.replace(".0.", f".{layer}.") + suffix)
            for original, (_, name) in self._table.mapping.items()
            if name == f"blk.0.{module}" and original.startswith("model.layers.")
        )

    def _places(self, name: str) -> Iterator[Source]:
        if match := _LAYER.fullmatch(name):
            block = f"blk.{int(match[2]) + (self._layers if match[1] == 'mtp' else 0)}."
            for source in self._places_in_layer(block, match[3]):
                yield source._replace(name=block + source.name)
        elif name in _QWEN_MTP:
            yield Source(f"blk.{self._layers}.nextn.{_QWEN_MTP[name]}.weight")
        elif stored := self._table.get_name(name, (".weight",)):
            yield Source(stored)

    def _places_in_layer(self, block: str, name: str) -> Iterator[Source]:
        if name in self._own:
            yield from self._own[name]
        elif match := _EXPERT.fullmatch(name):
            yield from self._expert(block, int(match[1]), _PROJECTIONS[match[2]], match[3])
        elif match := _ATTENTION.fullmatch(name):
            yield from self._attention(block, *match.groups())
        else:
            stored = self._table.get_name(f"model.layers.0.{name}", (".weight", ".bias"))
            if stored and "_exps" not in stored:  # Experts are read one by one, never as a stack.
                yield Source(stored.removeprefix("blk.0."))

    def _expert(self, block: str, index: int, projection: str, suffix: str) -> Iterator[Source]:
        yield Source(f"ffn_{projection}_exps.{suffix}", expert=index)
        fused = f"ffn_gate_up_exps.{suffix}"
        if projection != "down" and (both := self._tensors.get(block + fused)):
            gate, up = torch.arange(both.shape[1]).chunk(2)
            yield Source(fused, gate if projection == "gate" else up, expert=index)

    def _attention(self, block: str, part: str, suffix: str) -> Iterator[Source]:
        name, fused = f"attn_{part}.{suffix}", f"attn_qkv.{suffix}"
        head_dim = self._fields.get("head_dim", 0)
        if stored := self._tensors.get(block + name):
            rows = torch.arange(stored.shape[0])
        elif stored := self._tensors.get(block + fused):
            keys = self._fields["num_key_value_heads"] * head_dim
            parts = torch.arange(stored.shape[0]).split([stored.shape[0] - 2 * keys, keys, keys])
            name, rows = fused, parts["qkv".index(part)]
        else:
            return
        if self._architecture.permutes_qk and part != "v":
            rows = rows.view(-1, head_dim // 2, 2).transpose(1, 2).flatten()
        yield Source(name, rows)
