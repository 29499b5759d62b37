"""Picks tokens by the rule in reference/sampling.py, from the same noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.batch import Sampling
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kernels.triton.logit_rows import (
    LIMIT,
    MASS_UNIT,
    block_shape,
    load_logits,
    peak_of,
    survey,
)
from draftwire_engine.kernels.triton.truncation import find_floors

NO_TOKEN = tl.constexpr(2**31 - 1)


@triton.jit
def _gumbel(seed, position, first_token, BLOCK: tl.constexpr):
    """Returns the noise of BLOCK tokens."""
    counter = first_token // 4 + tl.arange(0, BLOCK // 4)
    zero = tl.zeros_like(counter)
    a, b, c, d = tl.philox(seed, counter, zero + position.to(tl.int32), zero, zero)
    bits = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
    # In f32, 1 - u would lose a small u's digits, so -log(1 - u) then comes from its series.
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


def log_normalizers(logits: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape[0], dtype=torch.float32)
    launch.launch(_log_normalizers, out.shape, out, logits, **block_shape(logits), num_warps=16)
    return out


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
