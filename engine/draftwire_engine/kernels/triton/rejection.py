"""Rejection sampling by the rule in reference/rejection.py.

The draft's distribution covers a few tokens, so only their weights change. All other tokens share
one total.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.batch import Draws, Sampling
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kernels.triton.logit_rows import (
    block_shape,
    load_logits,
    mass_of,
    peak_of,
    scaled,
    survey,
)
from draftwire_engine.kernels.triton.truncation import find_floors


@triton.jit
def _residual(
    out_ptr,
    logits_ptr,
    floors_ptr,
    temperatures_ptr,
    token_ids_ptr,
    draft_logits_ptr,
    children_ptr,
    thresholds_ptr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    LISTED: tl.constexpr,
):
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, LISTED)
    row_ptr, out_ptr = logits_ptr + row * VOCAB, out_ptr + row * VOCAB
    temperature, floor = tl.load(temperatures_ptr + row).to(tl.float32), tl.load(floors_ptr + row)
    peak = peak_of(row_ptr, VOCAB, BLOCK)
    token_ids = tl.load(token_ids_ptr + row * LISTED + place)
    draft = tl.load(draft_logits_ptr + row * LISTED + place)
    thresholds = tl.load(thresholds_ptr + row * LISTED + place)
    is_listed = draft > float("-inf")

    logits = load_logits(row_ptr, token_ids, VOCAB)
    masses = tl.where(is_listed & (logits >= floor), mass_of(logits, peak, temperature), 0)
    total = survey(row_ptr, floor, peak, temperature, True, VOCAB, BLOCK)[0]
    rest, weights = (total - tl.sum(masses)).to(tl.float32), masses.to(tl.float32)

    child, accepted = tl.zeros((), tl.int32), tl.zeros((), tl.int1)
    while (child < tl.load(children_ptr + row)) & ~accepted:
        left = tl.where(place >= child, draft, float("-inf"))
        q = tl.exp(left - tl.max(left))
        q = q * ((rest + tl.sum(weights)) / tl.sum(q))  # This puts q on the scale of the weights.
        beyond = tl.maximum(weights - q, 0.0)
        passes = tl.sum(((place == child) & (thresholds * q < weights)).to(tl.int32)) > 0
        accepted = passes | (rest + tl.sum(beyond) == 0)
        weights = tl.where(accepted, (place == child).to(tl.float32), beyond)
        child += 1

    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        others = load_logits(row_ptr, token, VOCAB)
        kept = (others >= floor) & ~accepted
        others = tl.where(kept, scaled(others, peak, temperature), float("-inf"))
        tl.store(out_ptr + token, others, token < VOCAB)
    tl.debug_barrier()
    logs = tl.log(tl.maximum(weights, 1e-20) * 2.0**-40)
    tl.store(out_ptr + token_ids, tl.where(weights > 0, logs, float("-inf")), is_listed)


def residual_logits(logits: Tensor, sampling: Sampling, draws: Draws) -> Tensor:
    out = torch.empty_like(logits, dtype=torch.float32)
    launch.launch(
        _residual,
        (logits.shape[0],),
        out,
        logits,
        find_floors(logits, sampling),
        sampling.temperatures,
        draws.token_ids,
        draws.logits,
        draws.children,
        draws.thresholds,
        **block_shape(logits),
        LISTED=draws.token_ids.shape[1],
        num_warps=16,
    )
    return out
