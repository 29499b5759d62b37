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
def load_logits(row_ptr, token, VOCAB: tl.constexpr):
    """Finite even if the model's are not, so that the search below ends. -inf past the end."""
    logits = tl.load(row_ptr + token, token < VOCAB, other=0.0).to(tl.float32)
    logits = tl.minimum(tl.where(logits > -LIMIT, logits, -LIMIT), LIMIT)
    return tl.where(token < VOCAB, logits, float("-inf"))


@triton.jit
def scaled(logits, peak, temperature):
    return tl.where(logits == peak, 0.0, (logits - peak) / temperature)


@triton.jit
def mass_of(logits, peak, temperature):
    return (tl.exp(scaled(logits, peak, temperature)) * MASS_UNIT).to(tl.int64)


@triton.jit
def survey(
    row_ptr, cut, peak, temperature, BY_MASS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """The count or mass of the logits from `cut` up, the lowest of them, and the next below."""
    weights = tl.zeros((BLOCK,), tl.int64)
    above = tl.full((BLOCK,), float("inf"), tl.float32)
    below = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        logits = load_logits(row_ptr, start + tl.arange(0, BLOCK), VOCAB)
        kept = logits >= cut
        if BY_MASS:
            weights += tl.where(kept, mass_of(logits, peak, temperature), 0)
        else:
            weights += kept.to(tl.int64)
        above = tl.where(kept, tl.minimum(above, logits), above)
        below = tl.where(kept, below, tl.maximum(below, logits))
    return tl.sum(weights), tl.min(above), tl.max(below)


@triton.jit
def peak_of(row_ptr, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    return survey(row_ptr, 2 * LIMIT, 0.0, 1.0, False, VOCAB, BLOCK)[2]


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
        weight, above, below = survey(row_ptr, middle, peak, temperature, BY_MASS, VOCAB, BLOCK)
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
    gaps_ptr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * VOCAB
    temperature = tl.load(temperatures_ptr + row).to(tl.float32)
    top_k, top_p = tl.load(top_ks_ptr + row), tl.load(top_ps_ptr + row)
    gap = tl.load(gaps_ptr + row).to(tl.float32)
    by_count = (top_k > 0) & (top_k < VOCAB)
    floor = tl.full((), -LIMIT, tl.float32)
    if (temperature > 0) & (by_count | (top_p < 1) | (gap < LIMIT)):
        peak = peak_of(row_ptr, VOCAB, BLOCK)
        floor = tl.maximum(floor, peak - gap)
        if by_count:
            floor = _highest_cut(row_ptr, floor, peak, top_k, temperature, False, VOCAB, BLOCK)
        if top_p < 1:
            total = survey(row_ptr, floor, peak, temperature, True, VOCAB, BLOCK)[0]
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
    scores = load_logits(logits_ptr + row * VOCAB, tokens, VOCAB)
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


@triton.jit
def _log_normalizers(out_ptr, logits_ptr, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peak = peak_of(logits_ptr + row * VOCAB, VOCAB, BLOCK)
    total = survey(logits_ptr + row * VOCAB, -LIMIT, peak, 1.0, True, VOCAB, BLOCK)[0]
    tl.store(out_ptr + row, peak + tl.log(total.to(tl.float32) / MASS_UNIT))


def block_shape(logits: Tensor) -> dict[str, int]:
    vocab = logits.shape[1]
    return {"VOCAB": vocab, "BLOCK": min(_MAX_BLOCK, max(16, triton.next_power_of_2(vocab)))}


def log_normalizers(logits: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape[0], dtype=torch.float32)
    launch.launch(_log_normalizers, out.shape, out, logits, **block_shape(logits), num_warps=16)
    return out


def find_floors(logits: Tensor, sampling: Sampling) -> Tensor:
    """[rows]: the lowest logit that truncation keeps."""
    floors, shape = logits.new_empty(logits.shape[0], dtype=torch.float32), block_shape(logits)
    truncation = sampling.temperatures, sampling.top_ks, sampling.top_ps, sampling.gaps
    launch.launch(_find_floors, floors.shape, floors, logits, *truncation, **shape, num_warps=16)
    return floors


def top_tokens(logits: Tensor, sampling: Sampling, count: int) -> tuple[Tensor, Tensor]:
    rows, shape = logits.shape[0], block_shape(logits)
    blocks = triton.cdiv(shape["VOCAB"], shape["BLOCK"])

    def tokens_and_scores(width: int) -> tuple[Tensor, Tensor]:
        shape = (rows, width)
        return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(
            shape, dtype=torch.float
        )

    floors = find_floors(logits, sampling)
    found, best = tokens_and_scores(blocks * count), tokens_and_scores(count)
    noise = sampling.temperatures, sampling.seeds, sampling.positions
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
