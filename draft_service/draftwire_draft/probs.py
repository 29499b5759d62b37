"""Turns a draft model's scores into the probability that the target picks each token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftwire_engine.batch import Segment, build_batch
from draftwire_engine.engine import Engine
from draftwire_engine.logits_processor import LogitsProcessor

CHILDREN = 8
# Fitted to SmolLM2-135M and 1.7B, and corrected for other pairs by the gateway's calibration. All
# the tokens past the best few, together, score this much above the last of those.
_SHARPNESS, _OTHERS_SCORE = 1.13, 1.8
# No guess is sure, however sure the draft model is.
_BEST_CHANCE = 0.99


def probs_from(scores: Tensor, confidences: Tensor | None = None) -> Tensor:
    """[rows, CHILDREN], best first. A confidence replaces the first's probability."""
    shares = (torch.cat([scores, scores[:, -1:] + _OTHERS_SCORE], dim=1) * _SHARPNESS).softmax(1)
    if confidences is not None:
        best, first, rest = confidences[:, None], shares[:, :1], shares[:, 1:]
        # The rest keep their order behind the first, and all together stay within one.
        scale = torch.minimum(best / first, (1 - best) / rest.sum(1, keepdim=True))
        shares = torch.cat([best, rest * scale], dim=1)
    return shares[:, :-1].nan_to_num(0) * _BEST_CHANCE


def likely_children(
    engine: Engine, segments: Sequence[Segment], processor: LogitsProcessor | None
) -> list[dict[int, float]]:
    """Runs a pass. For each of its outputs, the probabilities of the likeliest next tokens."""
    batch = build_batch([each for each in segments if each.rows], engine.device)
    logits = engine.logits(batch)
    if processor:
        logits = processor.apply_to_segments(logits, batch, segments)
    token_ids, scores = engine.ops.top_tokens(logits, batch.sampling, CHILDREN)
    return [
        {token: share for token, share in zip(*row, strict=True) if share}
        for row in zip(token_ids.tolist(), probs_from(scores).tolist(), strict=True)
    ]
