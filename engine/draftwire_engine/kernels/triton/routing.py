"""Chooses each row's experts. A program sees one row, and works in f32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.kernels.interface import Routing
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kernels.triton.rowwise import nan_unless_finite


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
def _route(
    ids_ptr,
    weights_ptr,
    logits_ptr,
    gains_ptr,
    bias_ptr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    MEMBER_BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, MEMBER_BLOCK)[None, :]
    expert = group * (EXPERTS // GROUPS) + member
    inside = (group < GROUPS) & (member < EXPERTS // GROUPS)
    logits = tl.load(logits_ptr + row * EXPERTS + expert, inside, -float("inf")).to(tl.float32)
    gains = tl.load(gains_ptr + expert, inside, 0.0)
    if SIGMOID:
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
    if TOP_GROUPS < GROUPS:
        ranks = _within_best_groups(ranks, tl.where(inside, expert, -1), TOP_GROUPS)

    places = tl.full(expert.shape, -1, tl.int32)
    for place in range(TOP_K):
        is_free = inside & (places < 0)
        best = tl.max(tl.where(is_free, ranks, -float("inf")))
        chosen = tl.min(tl.where(is_free & (ranks == best), expert, EXPERTS))
        places = tl.where(is_free & (expert == chosen), place, places)
    is_chosen = places >= 0
    if RENORMALIZES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    tl.store(ids_ptr + row * TOP_K + places, expert, is_chosen)
    tl.store(weights_ptr + row * TOP_K + places, scores * gains, is_chosen)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    expert_ids = logits.new_empty((rows, routing.top_k), dtype=torch.int64)
    weights = torch.empty_like(expert_ids, dtype=torch.float32)
    launch.launch(
        _route,
        (rows,),
        expert_ids,
        weights,
        logits.contiguous(),
        routing.gains,
        routing.bias,
        EXPERTS=experts,
        TOP_K=routing.top_k,
        SIGMOID=routing.is_sigmoid,
        RENORMALIZES=routing.renormalizes,
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
        GROUP_BLOCK=triton.next_power_of_2(routing.groups),
        MEMBER_BLOCK=triton.next_power_of_2(experts // routing.groups),
        num_warps=1,  # Its reductions then need no barrier.
    )
    return expert_ids, weights
