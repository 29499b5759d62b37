"""Chooses each row's experts, one row at a time and in f32.

With a dense router the same launch computes the logits first. As in the matmul, programs take
splits of the inputs, and the last of them to finish adds their sums in order.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.kernels.interface import Routing
from draftwire_engine.kernels.triton import launch, matmul
from draftwire_engine.kernels.triton.rowwise import nan_unless_finite

_ROWS, _COLUMNS, _DEPTH = tl.constexpr(16), tl.constexpr(16), tl.constexpr(128)
# A program routes its rows in turn, so it takes several only when there are more than this.
_MOST_SINGLE_ROWS = 16


@dataclass(frozen=True)
class _Rule:
    """The routing kernels are compiled for each value of this."""

    experts: int
    top_k: int
    is_sigmoid: bool
    renormalizes: bool
    groups: int
    top_groups: int
    group_block: int
    member_block: int

    @classmethod
    def of(cls, routing: Routing, experts: int) -> "_Rule":
        kind = routing.top_k, routing.is_sigmoid, routing.renormalizes
        blocks = map(triton.next_power_of_2, (routing.groups, experts // routing.groups))
        return cls(experts, *kind, routing.groups, routing.top_groups, *blocks)


@triton.jit
def _within_best_groups(ranks, expert, TOP_GROUPS: tl.constexpr):
    """`ranks` has a row for each group. Those of the other groups become -inf."""
    best = tl.max(ranks, 1, keep_dims=True)
    best_expert = tl.max(tl.where(ranks == best, expert, -1), 1, keep_dims=True)
    sums = best + tl.max(tl.where(expert == best_expert, -float("inf"), ranks), 1, keep_dims=True)
    group, others = tl.arange(0, ranks.shape[0]), tl.trans(sums)
    is_ahead = (others > sums) | ((others == sums) & (group[None, :] < group[:, None]))
    is_kept = tl.sum(is_ahead.to(tl.int32), 1, keep_dims=True) < TOP_GROUPS
    return tl.where(is_kept, ranks, -float("inf"))


@triton.jit
def _experts(RULE: tl.constexpr):
    """Returns the experts' ids, with a row for each group, and which of them exist."""
    group = tl.arange(0, RULE.group_block)[:, None]
    member = tl.arange(0, RULE.member_block)[None, :]
    MEMBERS: tl.constexpr = RULE.experts // RULE.groups
    return group * MEMBERS + member, (group < RULE.groups) & (member < MEMBERS)


@triton.jit
def _choose(ids_ptr, weights_ptr, gains_ptr, bias_ptr, row, logits, RULE: tl.constexpr):
    expert, inside = _experts(RULE)
    logits = tl.where(inside, logits, -float("inf"))
    gains = tl.load(gains_ptr + expert, inside, 0.0)
    if RULE.is_sigmoid:
        scores = tl.sigmoid(logits)
        ranks = scores
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
        ranks = logits
    if bias_ptr is not None:
        ranks = scores + tl.load(bias_ptr + expert, inside, 0.0)
    scores = nan_unless_finite(scores, tl.sum(tl.where(inside, logits + ranks, 0.0)))
    # A broken row must still get distinct experts that exist.
    ranks = tl.where(inside & (ranks == ranks), ranks, -float("inf"))
    if RULE.top_groups < RULE.groups:
        ranks = _within_best_groups(ranks, tl.where(inside, expert, -1), RULE.top_groups)

    places = tl.full(expert.shape, -1, tl.int32)
    for place in range(RULE.top_k):
        is_free = inside & (places < 0)
        best = tl.max(tl.where(is_free, ranks, -float("inf")))
        chosen = tl.min(tl.where(is_free & (ranks == best), expert, RULE.experts))
        places = tl.where(is_free & (expert == chosen), place, places)
    is_chosen = places >= 0
    if RULE.renormalizes:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    tl.store(ids_ptr + row * RULE.top_k + places, expert, is_chosen)
    tl.store(weights_ptr + row * RULE.top_k + places, scores * gains, is_chosen)


@triton.jit
def _route(ids_ptr, weights_ptr, gains_ptr, bias_ptr, logits_ptr, RULE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    expert, inside = _experts(RULE)
    logits = tl.load(logits_ptr + row * RULE.experts + expert, inside, 0.0).to(tl.float32)
    _choose(ids_ptr, weights_ptr, gains_ptr, bias_ptr, row, logits, RULE)


@triton.jit(do_not_specialize=["rows", "rows_each"])
def _route_linear(
    ids_ptr,
    weights_ptr,
    gains_ptr,
    bias_ptr,
    x_ptr,
    matrix_ptr,
    logit_bias_ptr,
    partials_ptr,
    arrivals_ptr,
    rows,
    rows_each,
    inputs,
    span,
    RULE: tl.constexpr,
    TERMS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    first_row, own = tl.program_id(0).to(tl.int64) * rows_each, tl.program_id(2)
    end_row, row = tl.minimum(first_row + rows_each, rows), first_row + tl.arange(0, _ROWS)[:, None]
    column, depth = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS), tl.arange(0, _DEPTH)
    # Columns past the end read the first ones.
    matrix_at = matrix_ptr + (column % RULE.experts)[None, :] * inputs + depth[:, None]
    sums = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for start in range(own * span, (own + 1) * span, _DEPTH):
        is_input = start + depth < inputs
        x_at = x_ptr + row * inputs + start + depth[None, :]
        x = tl.load(x_at, (row < end_row) & is_input[None, :], 0.0)
        for term in tl.static_range(TERMS):
            matrix = tl.load(
                matrix_at + term * RULE.experts * inputs + start, is_input[:, None], 0.0
            )
            sums = tl.dot(x, matrix, sums)
    partials_at = partials_ptr + (row * SPLITS + own) * RULE.experts + column[None, :]
    tl.store(partials_at, sums, (row < end_row) & (column[None, :] < RULE.experts))

    tl.debug_barrier()  # One thread counts the arrival, and releases all threads' stores.
    arrivals_at = arrivals_ptr + tl.program_id(0)
    if tl.atomic_add(arrivals_at, 1, sem="acq_rel", scope="gpu") == tl.num_programs(1) * SPLITS - 1:
        expert, inside = _experts(RULE)
        for each in range(first_row, end_row):
            logits = tl.zeros(expert.shape, tl.float32)
            for split in tl.static_range(SPLITS):  # These loads bypass L1, which is per SM.
                split_at = partials_ptr + (each * SPLITS + split) * RULE.experts + expert
                logits += tl.load(split_at, inside, 0.0, cache_modifier=".cg")
            if logit_bias_ptr is not None:
                logits += tl.load(logit_bias_ptr + expert, inside, 0.0)
            _choose(ids_ptr, weights_ptr, gains_ptr, bias_ptr, each, logits, RULE)
        tl.store(arrivals_at, 0)


def _new_choices(like: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    expert_ids = like.new_empty((len(like), routing.top_k), dtype=torch.int64)
    return expert_ids, torch.empty_like(expert_ids, dtype=torch.float32)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    chosen, rule = _new_choices(logits, routing), _Rule.of(routing, logits.shape[1])
    arguments = *chosen, routing.gains, routing.bias, logits.contiguous()
    # With one warp, its reductions need no barrier.
    launch.launch(_route, (len(logits),), *arguments, RULE=rule, num_warps=1)
    return chosen


def route_linear(
    x: Tensor, matrix: Tensor, bias: Tensor | None, routing: Routing, arrivals: Tensor
) -> tuple[Tensor, Tensor]:
    """`matrix` is [terms * experts, inputs], and a weight is the sum of its terms."""
    (rows, inputs), experts = x.shape, len(routing.gains)
    chosen, splits = _new_choices(x, routing), matmul.split_count(experts, inputs)
    rows_each = min(triton.cdiv(rows, _MOST_SINGLE_ROWS), _ROWS.value)
    grid = triton.cdiv(rows, rows_each), triton.cdiv(experts, _COLUMNS.value), splits
    if grid[0] > len(arrivals):
        arrivals = matmul.new_arrivals(x.device, grid[0])
    workspace = x.new_empty((rows, splits, experts), dtype=torch.float32), arrivals
    span = triton.cdiv(inputs, splits * _DEPTH.value) * _DEPTH.value
    launch.launch(
        _route_linear,
        grid,
        *chosen,
        routing.gains,
        routing.bias,
        x,
        matrix,
        bias,
        *workspace,
        rows,
        rows_each,
        inputs,
        span,
        RULE=_Rule.of(routing, experts),
        TERMS=len(matrix) // experts,
        SPLITS=splits,
        num_warps=1,
        num_stages=3,
    )
    return chosen
