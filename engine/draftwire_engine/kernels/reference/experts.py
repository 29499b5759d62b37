"""Routing in plain torch: the definition that the kernels are tested against."""

import math

import torch
from torch import Tensor

from draftwire_engine.kernels.interface import Routing
from draftwire_engine.kernels.reference.rowwise import nan_unless_finite


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid() if routing.is_sigmoid else logits.softmax(1)
    # A softmax may round two logits to one score, so the logits themselves are ranked.
    ranks = scores if routing.is_sigmoid else logits
    if routing.bias is not None:
        ranks = scores + routing.bias
    scores = nan_unless_finite(scores, (logits + ranks).sum(1, keepdim=True))
    if routing.top_groups < routing.groups:
        grouped = ranks.unflatten(1, (routing.groups, -1))
        kept = _best(grouped.topk(2).values.sum(2), routing.top_groups)
        is_kept = torch.zeros(grouped.shape[:2], dtype=torch.bool).scatter_(1, kept, True)
        ranks = grouped.masked_fill(~is_kept[:, :, None], -math.inf).flatten(1)
    expert_ids = _best(ranks, routing.top_k)
    weights = scores.gather(1, expert_ids)
    if routing.renormalizes:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return expert_ids, weights * routing.gains[expert_ids]


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(descending=True, stable=True).indices[:, :count].contiguous()
