"""Rotary position tables."""

import math
from typing import Any

import torch

from draftwire.errors import StartupError


def rotary_frequencies(rope: dict[str, Any], head_dim: int) -> torch.Tensor:
    """Radians per position for each pair of dimensions: [head_dim / 2], f64."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim
    frequencies: torch.Tensor = float(rope["rope_theta"]) ** -exponents
    match rope["rope_type"]:
        case "default":
            return frequencies
        case "linear":
            return frequencies / float(rope["factor"])
        case "llama3":
            # Slow pairs are stretched by `factor`, fast ones are kept, and those between blend.
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            return torch.lerp(frequencies / rope["factor"], frequencies, kept)
    raise StartupError(f"rope type {rope['rope_type']} is not supported")


def rotary_table(frequencies: torch.Tensor, positions: int) -> torch.Tensor:
    """[positions, head_dim], f32: a position's cosines, then its sines."""
    angles = torch.arange(positions, dtype=torch.float64).outer(frequencies)
    return torch.cat([angles.cos().float(), angles.sin().float()], dim=1)
