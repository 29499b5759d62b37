"""Picks tokens by the rule in reference_sampling.py, from the same noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.batch import Sampling
from draftwire_engine.kernels.triton import launch

_MAX_BLOCK = 4096
LIMIT = tl.constexpr(1e30)
# Probability is summed as integers, so that no order of addition can change a cut.
MASS_UNIT = tl.constexpr(2.0**40)
NO_TOKEN = tl.constexpr(2**31 - 1)


@triton.jit
def _load_logits(row_ptr, token, VOCAB: tl.constexpr):
    """Finite even if the model's are not, so that the search below ends. -inf past the end."""
    logits = tl.load(row_ptr + token, token < VOCAB, other=0.0).to(tl.float32)
    logits = tl.minimum(tl.where(logits > -LIMIT, logits, -LIMIT), LIMIT)
    return tl.where(token < VOCAB, logits, float("-inf"))


@triton.jit
def _survey(
    row_ptr, cut, peak, temperature, BY_MASS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """The count or mass of the logits from `cut` up, the lowest of them, and the next below."""
    weights = tl.zeros((BLOCK,), tl.int64)
    above = tl.full((BLOCK,), float("inf"), tl.float32)
    below = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        logits = _load_logits(row_ptr, start + tl.arange(0, BLOCK), VOCAB)
        kept = logits >= cut
        if BY_MASS:
            exponent = tl.where(logits == peak, 0.0, (logits - peak) / temperature)
            weights += tl.where(kept, tl.exp(exponent) * MASS_UNIT, 0.0).to(tl.int64)
        else:
            weights += kept.to(tl.int64)
        above = tl.where(kept, tl.minimum(above, logits), above)
        below = tl.where(kept, below, tl.maximum(below, logits))
    return tl.sum(weights), tl.min(above), tl.max(below)


@triton.jit
def _highest_cut(
    row_ptr,
    low,
    peak,
    goal,
    temperature,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Bisects for the highest logit from which the tokens still weigh `goal`.

    Both ends snap to real logits, so it takes about a dozen passes and not a float's 32.
    """
    high = peak
    while low < high:
        middle = (low + high) * 0.5
        middle = tl.where(middle > low, middle, high)
        weight, above, below = _survey(row_ptr, middle, peak, temperature, BY_MASS, VOCAB, BLOCK)
        low = tl.where(weight >= goal, above, low)
        high = tl.where(weight >= goal, high, below)
    return low


@triton.jit
def _find_floors(
    floors_ptr,
    logits_ptr,
    temperatures_ptr,
    top_ks_ptr,
    top_ps_ptr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * VOCAB
    temperature = tl.load(temperatures_ptr + row).to(tl.float32)
    top_k, top_p = tl.load(top_ks_ptr + row), tl.load(top_ps_ptr + row)
    by_count = (top_k > 0) & (top_k < VOCAB)
    floor = tl.full((), -LIMIT, tl.float32)
    if (temperature > 0) & (by_count | (top_p < 1)):
        peak = _survey(row_ptr, 2 * LIMIT, floor, temperature, False, VOCAB, BLOCK)[2]
        if by_count:
            floor = _highest_cut(row_ptr, floor, peak, top_k, temperature, False, VOCAB, BLOCK)
        if top_p < 1:
            total = _survey(row_ptr, floor, peak, temperature, True, VOCAB, BLOCK)[0]
            goal = tl.ceil(top_p * total.to(tl.float64)).to(tl.int64)
            floor = _highest_cut(row_ptr, floor, peak, goal, temperature, True, VOCAB, BLOCK)
    tl.store(floors_ptr + row, floor)


@triton.jit
def _gumbel(seed, position, first_token, BLOCK: tl.constexpr):
    """The noise of BLOCK tokens."""
    counter = first_token // 4 + tl.arange(0, BLOCK // 4)
    zero = tl.zeros_like(counter)
    a, b, c, d = tl.philox(seed, counter, zero + position.to(tl.int32), zero, zero)
    bits = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
    # -log(1 - u) in f32: by its series where 1 - u would lose the digits of u.
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    one_less_u = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u / 6)))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(one_less_u)))


@triton.jit
def _store_best(tokens_ptr, scores_ptr, tokens, scores, COUNT: tl.constexpr):
    """Ties go to the lowest id. Once the scores run out it stores token 0 with -inf."""
    for place in range(COUNT):
        best = tl.max(scores)
        token = tl.min(tl.where(scores == best, tokens, NO_TOKEN))
        tl.store(tokens_ptr + place, tl.where(best > float("-inf"), token, 0))
        tl.store(scores_ptr + place, best)
        scores = tl.where(tokens == token, float("-inf"), scores)


@triton.jit
def _best_of_block(
    tokens_ptr,
    scores_ptr,
    logits_ptr,
    floors_ptr,
    temperatures_ptr,
    seeds_ptr,
    positions_ptr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
):
    row, first_token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    tokens = first_token + tl.arange(0, BLOCK)
    scores = _load_logits(logits_ptr + row * VOCAB, tokens, VOCAB)
    temperature = tl.load(temperatures_ptr + row).to(tl.float32)
    if temperature > 0:
        noise = _gumbel(tl.load(seeds_ptr + row), tl.load(positions_ptr + row), first_token, BLOCK)
        kept = scores >= tl.load(floors_ptr + row)
        scores = tl.where(kept, scores + temperature * noise, float("-inf"))
    at = (row * tl.num_programs(1) + tl.program_id(1)) * COUNT
    _store_best(tokens_ptr + at, scores_ptr + at, tokens, scores, COUNT)


@triton.jit
def _best_of_row(
    tokens_ptr,
    scores_ptr,
    found_tokens_ptr,
    found_scores_ptr,
    FOUND: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
):
    row, index = tl.program_id(0), tl.arange(0, BLOCK)
    tokens = tl.load(found_tokens_ptr + row * FOUND + index, index < FOUND, other=0)
    scores = tl.load(found_scores_ptr + row * FOUND + index, index < FOUND, other=float("-inf"))
    _store_best(tokens_ptr + row * COUNT, scores_ptr + row * COUNT, tokens, scores, COUNT)


def top_tokens(logits: Tensor, sampling: Sampling, count: int) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    block = min(_MAX_BLOCK, max(16, triton.next_power_of_2(vocab)))
    blocks = triton.cdiv(vocab, block)

    def tokens_and_scores(width: int) -> tuple[Tensor, Tensor]:
        shape = (rows, width)
        return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(
            shape, dtype=torch.float
        )

    floors = logits.new_empty(rows, dtype=torch.float32)
    found, best = tokens_and_scores(blocks * count), tokens_and_scores(count)
    truncation = sampling.temperatures, sampling.top_ks, sampling.top_ps
    noise = sampling.temperatures, sampling.seeds, sampling.positions
    shape = {"VOCAB": vocab, "BLOCK": block}
    launch.launch(_find_floors, (rows,), floors, logits, *truncation, **shape, num_warps=16)
    launch.launch(
        _best_of_block,
        (rows, blocks),
        *found,
        logits,
        floors,
        *noise,
        **shape,
        COUNT=count,
        num_warps=8,
    )
    shape = {"FOUND": blocks * count, "BLOCK": triton.next_power_of_2(blocks * count)}
    launch.launch(_best_of_row, (rows,), *best, *found, **shape, COUNT=count)
    return best
