"""Turns a GGUF's rope keys into transformers' `rope_parameters`."""

import logging
from functools import cache
from typing import Any

from draftwire_engine.checkpoint.gguf.metadata import Metadata
from draftwire_engine.unsupported import refuse_if

logger = logging.getLogger(__name__)


def rope_parameters(meta: Metadata) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": meta.get("rope.freq_base", 10000.0)}
    factor = meta.get("rope.scaling.factor", meta.get("rope.scale_linear"))  # Zero means none.
    meta.expect("rope.scaling.type", "none", "linear", "yarn")
    meta.expect("rope.scaling.attn_factor", 1)
    meta.ignore("rope.scaling.finetuned")
    kind = meta.get("rope.scaling.type", "linear") if factor else "none"
    original = original_context(meta)
    if kind != "none":
        rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope |= _yarn(meta) | {"original_max_position_embeddings": original}
    if "rope_freqs.weight" in meta.tensors:
        refuse_if(f"rope_freqs.weight with {kind} rope scaling", kind != "none")
        # Llama 3's scaling is stored as a divisor for each frequency, as LongRoPE's is.
        divisors = meta.read_floats("rope_freqs.weight")
        rope |= {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors}
        rope |= {"factor": 1.0, "attention_factor": 1.0}
        rope["original_max_position_embeddings"] = original
    return rope


def long_rope(meta: Metadata) -> dict[str, Any] | None:
    """Reads Phi's LongRoPE, whose two lists of factors are stored as tensors."""
    if "rope_factors_long.weight" not in meta.tensors:
        return None
    return {
        "rope_type": "longrope",
        "rope_theta": meta.get("rope.freq_base", 10000.0),
        "short_factor": meta.read_floats("rope_factors_short.weight"),
        "long_factor": meta.read_floats("rope_factors_long.weight"),
        "factor": meta["context_length"] / original_context(meta),
        "attention_factor": meta.get("rope.scaling.attn_factor", 1.0),
        "original_max_position_embeddings": original_context(meta),
    }


def original_context(meta: Metadata) -> int:
    return int(meta.get("rope.scaling.original_context_length") or meta["context_length"])


def _yarn(meta: Metadata) -> dict[str, Any]:
    meta.expect("rope.scaling.yarn_ext_factor", 1)
    # The converter writes a config's `attention_factor` here, or else its `attn_factor`, which
    # transformers ignores. The file does not say which, and llama.cpp applies neither.
    if (gain := meta.get("rope.scaling.yarn_attn_factor")) is not None:
        _warn_of_gain(gain)
    names = "beta_fast", "beta_slow", "truncate"
    return {name: x for name in names if (x := meta.get(f"rope.scaling.yarn_{name}")) is not None}


@cache  # A header is read several times.
def _warn_of_gain(gain: float) -> None:
    logger.warning(
        "as in llama.cpp, the GGUF's yarn_attn_factor of %g is not applied; if the original config "
        "calls it attention_factor, give that config's rope_parameters in --hf-overrides",
        gain,
    )
