"""Token recycling (Luo et al., 2024): drafts from the target's logits of earlier rounds."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from draftwire.v1 import common_pb2

TOP_LOGITS = 6
CONTEXT_TOKENS = 2
# The weight of recycled logits, by how many tokens of their context match the current one.
_WEIGHT_BY_CONTEXT = {2: 0.55, 1: 0.3}
_MAX_CONTEXTS = 1 << 17


class RecycledLogits:
    """The target's latest top logits after each token, and after each pair of tokens."""

    def __init__(self) -> None:
        self._latest: OrderedDict[tuple[int, ...], dict[int, float]] = OrderedDict()

    def note(self, context: tuple[int, ...], top: common_pb2.TopLogits) -> None:
        logits = dict(zip(top.token_ids[:TOP_LOGITS], top.logits, strict=False))
        if not (logits and all(map(math.isfinite, logits.values()))):
            return
        peak = max(logits.values())
        masses = {token: math.exp(logit - peak) for token, logit in logits.items()}
        total = sum(masses.values())
        shares = {token: mass / total for token, mass in masses.items()}
        for length in _WEIGHT_BY_CONTEXT:
            self._latest[context[-length:]] = shares
            self._latest.move_to_end(context[-length:])
            if len(self._latest) > _MAX_CONTEXTS:
                self._latest.popitem(last=False)

    def add_followers(self, probs: dict[int, float], context: Sequence[int]) -> None:
        """Adds candidates to `probs`, from the probability mass that it has not assigned."""
        for length, weight in _WEIGHT_BY_CONTEXT.items():
            if shares := self._latest.get(tuple(context[-length:])):
                rest = 1 - sum(probs.values())
                for token, share in shares.items():
                    probs[token] = probs.get(token, 0) + rest * weight * share
