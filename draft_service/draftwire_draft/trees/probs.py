"""Turns a draft model's scores into the probability that the target picks each token."""

from torch import Tensor

from draftwire_engine.kernels.interface import ScoreFit
from draftwire_engine.kernels.reference.trees import child_probs

CHILDREN = 8
# These are fitted to SmolLM2-135M and 1.7B. The gateway's calibration corrects for other pairs.
# The target can disagree even when the draft model is certain, so no probability is 1.
FIT = ScoreFit(sharpness=1.13, others_score=1.8, max_prob=0.99)


def probs_from(scores: Tensor, confidences: Tensor | None = None) -> Tensor:
    """[rows, CHILDREN], best first."""
    return child_probs(scores, confidences, FIT)
