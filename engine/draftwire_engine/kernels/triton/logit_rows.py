"""Loads a row of logits and sums its probability mass, for the kernels that sample."""

import triton
import triton.language as tl
from torch import Tensor

_MAX_BLOCK = 4096
LIMIT = tl.constexpr(1e30)
# Probability is summed as integers, so that no order of addition can change a cut.
MASS_UNIT = tl.constexpr(2.0**40)


@triton.jit
def load_logits(row_ptr, token, length):
    """Makes the logits finite, so that a bisection ends. Tokens past the end get -inf."""
    logits = tl.load(row_ptr + token, token < length, other=0.0).to(tl.float32)
    logits = tl.minimum(tl.where(logits > -LIMIT, logits, -LIMIT), LIMIT)
    return tl.where(token < length, logits, float("-inf"))


@triton.jit
def scaled(logits, peak, temperature):
    return tl.where(logits == peak, 0.0, (logits - peak) / temperature)


@triton.jit
def mass_of(logits, peak, temperature):
    return (tl.exp(scaled(logits, peak, temperature)) * MASS_UNIT).to(tl.int64)


@triton.jit
def survey(row_ptr, cut, peak, temperature, BY_MASS: tl.constexpr, length, BLOCK: tl.constexpr):
    """Returns the count or mass of the logits from `cut` up, their lowest, and the next below."""
    weights = tl.zeros((BLOCK,), tl.int64)
    above = tl.full((BLOCK,), float("inf"), tl.float32)
    below = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, length, BLOCK):
        logits = load_logits(row_ptr, start + tl.arange(0, BLOCK), length)
        kept = logits >= cut
        if BY_MASS:
            weights += tl.where(kept, mass_of(logits, peak, temperature), 0)
        else:
            weights += kept.to(tl.int64)
        above = tl.where(kept, tl.minimum(above, logits), above)
        below = tl.where(kept, below, tl.maximum(below, logits))
    return tl.sum(weights), tl.min(above), tl.max(below)


@triton.jit
def peak_of(row_ptr, length, BLOCK: tl.constexpr):
    return survey(row_ptr, 2 * LIMIT, 0.0, 1.0, False, length, BLOCK)[2]


def block_shape(logits: Tensor) -> dict[str, int]:
    vocab = logits.shape[1]
    return {"VOCAB": vocab, "BLOCK": min(_MAX_BLOCK, max(16, triton.next_power_of_2(vocab)))}
