"""Rotary position tables."""

import math
from typing import Any

import torch
from torch import Tensor

from draftwire_engine.unsupported import refuse_if, warn_of_unknown

# transformers ignores these, and some versions of vLLM do not. They agree at these values.
_NEUTRAL = {
    "rope_dim": None,
    "use_fope": False,
    "extrapolation_factor": 1,
    "apply_yarn_scaling": True,
}
_KNOWN = {
    *_NEUTRAL,
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("partial_rotary_factor", "low_freq_factor", "high_freq_factor"),
    *("short_factor", "long_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("llama_4_scaling_beta", "interleaves"),
    # These change nothing in text.
    *("mrope_section", "mrope_interleaved", "finetuned", "max_position_embeddings"),
}


# A NoPE layer gets a table that turns one pair of dimensions by zero, so it needs no other kernel.
NO_ROPE = {"rope_type": "none"}


def check_rope(rope: dict[str, Any]) -> None:
    for name, neutral in _NEUTRAL.items():
        refuse_if(
            f"the rope setting {name} {rope.get(name)}", rope.get(name) not in (None, neutral)
        )
    warn_of_unknown("the model's rope", rope, _KNOWN)


def scaled_context(rope: dict[str, Any], max_positions: int) -> int:
    """Returns the context after rope scaling. `max_position_embeddings` may be the length
    before scaling, as in Qwen's instructions for YaRN, or the length after."""
    if rope["rope_type"] not in ("linear", "yarn"):
        return max_positions
    original = rope.get("original_max_position_embeddings") or max_positions
    return max(max_positions, int(original * (rope.get("factor") or 1)))


def fix_long_rope(rope: dict[str, Any], max_positions: int, *, is_long: bool) -> dict[str, Any]:
    """Keeps one of LongRoPE's two sets of factors for all positions.

    transformers switches sets when a sequence outgrows the original context, which would make a
    token's bits depend on how many follow it.
    """
    original = rope["original_max_position_embeddings"]
    factors = rope["long_factor" if is_long else "short_factor"]
    if (gain := rope.get("attention_factor")) is None:
        stretch = max(rope.get("factor") or max_positions / original, 1)
        gain = math.sqrt(1 + math.log(stretch) / math.log(original))
    return rope | {"short_factor": factors, "long_factor": factors, "attention_factor": gain}


def rotary_table(rope: dict[str, Any], head_dim: int, positions: int) -> Tensor:
    """Returns each position's cosines and then its sines: [positions, head_dim], f32."""
    angles = torch.arange(positions, dtype=torch.float64).outer(_frequencies(rope, head_dim))
    gain = _gain(rope)
    return torch.cat([(turn(angles) * gain).float() for turn in (torch.cos, torch.sin)], dim=1)


def _frequencies(rope: dict[str, Any], head_dim: int) -> Tensor:
    """Returns the radians per position of each pair of dimensions: [head_dim / 2], f64."""
    pairs = torch.arange(head_dim // 2, dtype=torch.float64)
    if rope == NO_ROPE:
        return torch.zeros_like(pairs)
    frequencies: Tensor = float(rope["rope_theta"]) ** -(2 * pairs / head_dim)
    stretched = frequencies / float(rope.get("factor") or 1)
    match rope["rope_type"]:
        case "default":
            return frequencies
        case "linear":
            return stretched
        case "proportional":
            turning = int(rope.get("partial_rotary_factor", 1) * head_dim // 2)
            return stretched * (pairs < turning)
        case "llama3":
            # Slow pairs are stretched by `factor`, fast ones are kept, and those between blend.
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            return torch.lerp(stretched, frequencies, ((turns - low) / (high - low)).clamp(0, 1))
        case "longrope" if (  # `fix_long_rope` gives it this form.
            rope["short_factor"] == rope["long_factor"] and rope.get("attention_factor")
        ):
            return frequencies / torch.tensor(rope["long_factor"], dtype=torch.float64)
        case "yarn" if rope.get("factor"):
            first, last = _yarn_blend(rope, head_dim)
            share = (pairs - first) / max(last - first, 1e-3)
            return torch.lerp(frequencies, stretched, share.clamp(0, 1))
    raise ValueError(f"it uses the rope settings {rope}, which draftwire does not support")


def _yarn_blend(rope: dict[str, Any], head_dim: int) -> tuple[float, float]:
    """Returns the pairs that turn `beta_fast` and `beta_slow` times over the original context."""
    radians = rope["original_max_position_embeddings"] / (2 * math.pi)
    first, last = (
        head_dim / 2 * math.log(radians / turns, rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_dim - 1)


def _gain(rope: dict[str, Any]) -> float:
    """YaRN and LongRoPE multiply the rotated part of queries and keys by this."""
    if rope["rope_type"] not in ("yarn", "longrope"):
        return 1
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
