"""Tells a target's kind and the cost of its pass, without loading or downloading its weights."""

import json
import re
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from draftwire_engine.checkpoint import hub
from draftwire_engine.checkpoint.gguf.files import find_files, is_gguf
from draftwire_engine.checkpoint.hf_overrides import override_fields
from draftwire_engine.options import EngineOptions

_DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_SCALE_BITS = 0.5  # Each 4-bit weight shares a 16-bit scale with 31 others.
_QUANTIZED_BYTES = {"int8": 1, "int4": (4 + _SCALE_BITS) / 8}
_ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "experts_per_token")


class TargetFacts(NamedTuple):
    family: str  # The config's model type, or a GGUF's architecture.
    vocab_size: int
    hidden_size: int
    pass_bytes: float  # About what a pass of one token reads.


def probe_target(model: str, options: EngineOptions) -> TargetFacts:
    if is_gguf(model):
        return _probe_gguf(model, options)
    fields = read_config(find_folder(model, options), options)
    text = fields.get("text_config") or fields
    # Gemma 3's config leaves out what equals transformers' defaults, so its size is underrated.
    vocab, hidden = text.get("vocab_size", 0), text["hidden_size"]
    stored = _DTYPE_BYTES.get(fields.get("dtype") or fields.get("torch_dtype") or "", 2)
    layer_bytes = table_bytes = weight_bytes(options, stored)
    if quantization := fields.get("quantization_config") or text.get("quantization_config"):
        layer_bytes = _quantized_bits(quantization) / 8
    layers = text["num_hidden_layers"] * _active_weights(text) * layer_bytes
    return TargetFacts(fields["model_type"], vocab, hidden, layers + vocab * hidden * table_bytes)


def find_folder(model: str, options: EngineOptions) -> Path:
    if hub.is_hub_id(model):
        return hub.download_small_files(model, options.revision)
    return Path(model).expanduser()


def read_config(folder: Path, options: EngineOptions) -> dict[str, Any]:
    fields = json.loads((folder / "config.json").read_bytes())
    return override_fields(fields, options.hf_overrides or {})


def weight_bytes(options: EngineOptions, default: float) -> float:
    """What one weight of an unquantized checkpoint takes in memory."""
    quantized = _QUANTIZED_BYTES.get(options.quantization or "")
    return quantized or _DTYPE_BYTES.get(options.dtype, default)


def _active_weights(text: dict[str, Any]) -> int:
    """Counts one layer's. Shared experts and unusual attention change that too little to count."""
    hidden, heads = text["hidden_size"], text.get("num_attention_heads", 1)
    head_dim = text.get("head_dim") or hidden // heads
    attention = 2 * head_dim * (heads + (text.get("num_key_value_heads") or heads))
    if experts := next(filter(None, map(text.get, _ACTIVE_EXPERTS)), 0):
        width = experts * (text.get("moe_intermediate_size") or text["intermediate_size"])
    elif blocks := text.get("block_configs"):  # Each of DeciLM's layers has a width of its own.
        width = 2 / 3 * hidden * fmean(block["ffn"]["ffn_mult"] for block in blocks)
        groups = (block["attention"].get("n_heads_in_group") for block in blocks)
        attention = fmean(2 * head_dim * (heads + heads / x) if x else 0 for x in groups)
    else:
        width = text["intermediate_size"]
    return int(hidden * (attention + 3 * width))


def _quantized_bits(quantization: dict[str, Any]) -> float:
    """Each format nests its settings in its own way."""
    settings = json.dumps(quantization).lower()
    named = [int(each) for each in re.findall(r'"(?:num_bits|bits|w_bit)": (\d+)', settings)]
    bits = min(named, default=4 if "fp4" in settings else 8)
    return bits + _SCALE_BITS if bits < 8 else bits


def _probe_gguf(model: str, options: EngineOptions) -> TargetFacts:
    from draftwire_engine.checkpoint.gguf.header import read_header  # It imports numpy.

    files, headers = find_files(model, options.revision), []
    for name in files.names:
        with files.open(name) as file:
            headers.append(read_header(name, file))
    metadata = headers[0].metadata
    tensors = {name: each for header in headers for name, each in header.tensors.items()}
    family, (vocab, hidden) = metadata["general.architecture"], tensors["token_embd.weight"].shape
    experts = metadata.get(f"{family}.expert_count") or 1
    active_share = (metadata.get(f"{family}.expert_used_count") or 1) / experts
    # A pass reads one row of an embedding, unless that is the output matrix too.
    tensors.setdefault("output.weight", tensors["token_embd.weight"])
    pass_bytes = sum(
        each.nbytes * (active_share if "_exps." in name else 1)
        for name, each in tensors.items()
        if "token_embd" not in name
    )
    return TargetFacts(family, vocab, hidden, pass_bytes)
