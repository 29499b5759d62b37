"""Turns a draft model's scores into the probability that the target picks each token."""

import torch
from torch import Tensor

CHILDREN = 8
# Fitted to SmolLM2-135M and 1.7B. The gateway's calibration corrects for other pairs.
# All tokens past the top CHILDREN count as one, which scores _OTHERS_SCORE above the last of those.
_SHARPNESS, _OTHERS_SCORE = 1.13, 1.8
# The target can disagree even when the draft model is certain.
_MAX_PROB = 0.99


def probs_from(scores: Tensor, confidences: Tensor | None = None) -> Tensor:
    """[rows, CHILDREN], best first. A head's own confidence replaces the best's probability."""
    shares = (torch.cat([scores, scores[:, -1:] + _OTHERS_SCORE], dim=1) * _SHARPNESS).softmax(1)
    if confidences is not None:
        best, first, rest = confidences[:, None], shares[:, :1], shares[:, 1:]
        # Keeps the others below the best, and the sum at most one.
        scale = torch.minimum(best / first, (1 - best) / rest.sum(1, keepdim=True))
        shares = torch.cat([best, rest * scale], dim=1)
    return shares[:, :-1].nan_to_num(0) * _MAX_PROB
