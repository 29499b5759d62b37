"""Learns while serving how often each source is right: an online softmax regression.

A node's candidates compete with one another and with "none of them", which scores zero. A
candidate scores its log odds by the drafter, if it has any, plus a weight for each evidence.
"""

import math
from collections.abc import Container, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from draftwire.lookup import PROB_BY_LENGTH
from draftwire_gateway.speculation.sources.evidence import FROM_PREDICTION, Evidence, TokenSource


class Drafted(IntEnum):
    """A draft model copies too, so the same evidence means less beside it."""

    NOTHING = 0  # The drafter has no child at this node.
    THIS = 1  # It proposed the same token.
    OTHERS = 2  # It proposed only other tokens.


# The priors were fitted to replays of SmolLM2-1.7B's answers, with the 135M as its draft.
# A candidate starts with the base score, and evidence with a share of its weight.
_BASE_SCORE = {Drafted.NOTHING: -3.0, Drafted.THIS: -0.3, Drafted.OTHERS: -4.2}
_PRIOR_SHARE = {Drafted.NOTHING: 1.0, Drafted.THIS: 0.25, Drafted.OTHERS: 0.8}
# No drafter reads these sources' text, so their evidence keeps its whole weight beside one.
_UNSEEN_BY_DRAFTER = (*FROM_PREDICTION, TokenSource.CORPUS)
# Each kind of match adds this to the log odds that PROB_BY_LENGTH gives it.
_PRIOR_BONUS = {
    TokenSource.LOOKUP: 0.0,
    TokenSource.LOOKUP_RESUMED: 0.2,
    TokenSource.PREDICTION: 1.0,
    TokenSource.PREDICTION_RESUMED: 1.5,
    TokenSource.CORPUS: -0.5,
}
_RUNNER_UP_WEIGHT = 0.55
# A recycled token is right with this share of the probability that it had.
_RECYCLED_SHARE = {TokenSource.RECYCLED_TOKEN: 0.25, TokenSource.RECYCLED_PAIR: 0.5}
_LEARNING_RATE = 0.06
# These keep every probability off 0 and 1, from where it could not be learned back.
_MAX_SCORE = 7.0
_LEAST_REST = 0.005

_Feature = tuple[Drafted, Evidence | None]  # None stands for the base score.


class Estimate(NamedTuple):
    """The probability that each candidate is the token after one node."""

    probs: dict[int, float]
    features: dict[int, list[_Feature]]


class AcceptanceModel:
    def __init__(self) -> None:
        self._weights = _Weights()

    def estimate(
        self, evidence: Mapping[int, Sequence[Evidence]], drafted: Mapping[int, float]
    ) -> Estimate:
        """With no evidence, the probabilities are the drafter's own."""
        rest, weight = max(1 - sum(drafted.values()), _LEAST_REST), self._weights.__getitem__
        odds = {token: prob / rest for token, prob in drafted.items()}
        absent, features = Drafted.OTHERS if drafted else Drafted.NOTHING, {}
        for token, items in evidence.items():
            case = Drafted.THIS if token in drafted else absent
            features[token] = own = [(case, each) for each in (None, *items)]
            score = min(sum(map(weight, own)), _MAX_SCORE)
            odds[token] = odds.get(token, 1.0) * math.exp(score)
        total = 1 + sum(odds.values())
        return Estimate({token: each / total for token, each in odds.items()}, features)

    def learn(self, estimate: Estimate, next_token: int) -> None:
        weights = self._weights
        for token, features in estimate.features.items():
            step = _LEARNING_RATE * ((token == next_token) - estimate.probs[token])
            for feature in features:
                weights[feature] = min(max(weights[feature] + step, -_MAX_SCORE), 2 * _MAX_SCORE)


def given_allowed(drafted: Mapping[int, float], allowed: Container[int]) -> dict[int, float]:
    """The drafter's probabilities, once a grammar has ruled out the other tokens."""
    rest = 1 - sum(prob for token, prob in drafted.items() if token not in allowed)
    rest = max(rest, _LEAST_REST)
    return {token: min(prob / rest, 1) for token, prob in drafted.items() if token in allowed}


class _Weights(dict[_Feature, float]):
    def __missing__(self, feature: _Feature) -> float:
        case, evidence = feature
        if not evidence:
            return self.setdefault(feature, _BASE_SCORE[case])
        share = 1 if evidence[0] in _UNSEEN_BY_DRAFTER else _PRIOR_SHARE[case]
        return self.setdefault(feature, share * _prior_weight(*evidence))


def _prior_weight(source: TokenSource, strength: int) -> float:
    if source is TokenSource.RUNNER_UP:
        return _RUNNER_UP_WEIGHT
    if source in _RECYCLED_SHARE:
        score = _log_odds(_RECYCLED_SHARE[source] * strength / 8)
    else:
        score = _log_odds(PROB_BY_LENGTH[strength]) + _PRIOR_BONUS[source]
    return max(score - _BASE_SCORE[Drafted.NOTHING], 0)


def _log_odds(prob: float) -> float:
    return math.log(prob / (1 - prob))
