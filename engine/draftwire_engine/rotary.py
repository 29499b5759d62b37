"""Rotary position tables."""

import math
from typing import Any

import torch
from torch import Tensor

from draftwire.errors import StartupError


def rotary_table(rope: dict[str, Any], head_dim: int, positions: int) -> Tensor:
    """[positions, head_dim], f32: a position's cosines, then its sines."""
    angles = torch.arange(positions, dtype=torch.float64).outer(_frequencies(rope, head_dim))
    gain = _yarn_gain(rope) if rope["rope_type"] == "yarn" else 1
    return torch.cat([(turn(angles) * gain).float() for turn in (torch.cos, torch.sin)], dim=1)


def _frequencies(rope: dict[str, Any], head_dim: int) -> Tensor:
    """Radians per position for each pair of dimensions: [head_dim / 2], f64."""
    pairs = torch.arange(head_dim // 2, dtype=torch.float64)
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
        case "yarn" if rope.get("factor") and not rope.get("mscale"):
            first, last = _yarn_blend(rope, head_dim)
            share = (pairs - first) / max(last - first, 1e-3)
            return torch.lerp(frequencies, stretched, share.clamp(0, 1))
    raise StartupError(f"rope type {rope['rope_type']} is not supported with these settings")


def _yarn_blend(rope: dict[str, Any], head_dim: int) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times over the original context."""
    radians = rope["original_max_position_embeddings"] / (2 * math.pi)
    first, last = (
        head_dim / 2 * math.log(radians / turns, rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_dim - 1)


def _yarn_gain(rope: dict[str, Any]) -> float:
    return float(rope.get("attention_factor") or 1 + 0.1 * math.log(max(rope["factor"], 1)))
