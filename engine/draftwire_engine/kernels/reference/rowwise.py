"""Torch's small ops, changed where they would turn an overflow into a finite number."""

import torch
from torch import Tensor


def nan_unless_finite(result: Tensor, source: Tensor) -> Tensor:
    return result.where(source.isfinite(), torch.nan)


def inverse_root(squares: Tensor) -> Tensor:
    return nan_unless_finite(squares.rsqrt(), squares)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * inverse_root(x.square().mean(-1, keepdim=True) + epsilon) * weight


def sigmoid(x: Tensor) -> Tensor:
    return nan_unless_finite(x.sigmoid(), x)


def add_in_order(parts: Tensor) -> Tensor:
    """Sums [ranks, ...] over its first dimension, in f32 and in rank order."""
    total = parts[0].float() + parts[1]
    for rank in range(2, len(parts)):
        total += parts[rank]
    return total
