"""Online softmax, which all the attention kernels share.

A query's state is (peak, total, sums): its highest score so far, and the sum of its weights and
of its weighted values, both relative to that peak. Every sum here is a tl.dot and all else is
elementwise or a maximum, so no choice of layout by the compiler can change a bit.
"""

import triton
import triton.language as tl

# It is finite, so that a state which has seen no key needs no special case.
NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def empty_state(QUERIES: tl.constexpr, DIM: tl.constexpr):
    peak = tl.full((QUERIES,), NO_PEAK, tl.float32)
    return peak, tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, DIM), tl.float32)


@triton.jit
def weigh(peak, total, products, visible, scale, DTYPE: tl.constexpr):
    """Returns the peak and total after a block of keys, the old sums' decay, and the weights."""
    scores = tl.where(visible, products * scale, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    decay = tl.exp2(peak - new_peak)
    weights = tl.exp2(scores - new_peak[:, None]).to(DTYPE)
    ones = tl.full((weights.shape[1], 16), 1, tl.float32).to(DTYPE)
    return new_peak, total * decay + tl.max(tl.dot(weights, ones), 1), decay, weights


@triton.jit
def add_values(sums, decay, weights, values):
    """Takes in a block's values. A query that sees none of its keys keeps its sums exactly."""
    return tl.dot(weights, values, sums * decay[:, None])


@triton.jit
def merge(peak, total, sums, other_peak, other_total, other_sums):
    new_peak = tl.maximum(peak, other_peak)
    ours, theirs = tl.exp2(peak - new_peak), tl.exp2(other_peak - new_peak)
    total = total * ours + other_total * theirs
    return new_peak, total, sums * ours[:, None] + other_sums * theirs[:, None]


@triton.jit
def load_stats(stats_ptr, index, present):
    peak = tl.load(stats_ptr + index * 2, present, other=NO_PEAK)
    return peak, tl.load(stats_ptr + index * 2 + 1, present, other=0.0)


@triton.jit
def save_stats(stats_ptr, index, mask, peak, total):
    tl.store(stats_ptr + index * 2, peak, mask)
    tl.store(stats_ptr + index * 2 + 1, total, mask)


@triton.jit
def load_state(stats_ptr, sums_ptr, index, present, DIM: tl.constexpr):
    """Loads the saved states at `index`, and an empty state where `present` is false."""
    peak, total = load_stats(stats_ptr, index, present)
    sums_at = sums_ptr + index[:, None] * DIM + tl.arange(0, DIM)[None, :]
    return peak, total, tl.load(sums_at, present[:, None], other=0.0)


@triton.jit
def save_state(stats_ptr, sums_ptr, index, mask, peak, total, sums, DIM: tl.constexpr):
    save_stats(stats_ptr, index, mask, peak, total)
    tl.store(sums_ptr + index[:, None] * DIM + tl.arange(0, DIM)[None, :], sums, mask[:, None])
