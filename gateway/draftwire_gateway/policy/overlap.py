"""What a drafter with hardware of its own should do while the target verifies."""

from draftwire_gateway.policy.timings import Timings

_FEWEST_OUTCOMES, _FIRST_OUTCOMES, _MOST_OUTCOMES = 2, 8, 32
_GROWTH, _SHRINKAGE = 1.1, 0.85
# A hop is saved only if every request's outcome was foreseen, which is rare for more than these.
_MOST_REQUESTS_AHEAD = 4
_SMOOTHING = 0.05
_REST_ROUNDS = 200


class Overlap:
    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self._outcomes = float(_FIRST_OUTCOMES)
        self._profit = 1.0  # In drafts saved each round, less the time spent waiting for them.
        self._resting_rounds = 0

    def halves_pay(self, requests: int, nodes_each: int) -> bool:
        """Whether to verify half of the requests while the other half is drafted for."""
        verify, draft, half = self._timings.verify, self._timings.draft, -(-requests // 2)
        whole = verify.expected(requests * (1 + nodes_each)) + draft.expected(requests)
        halved = 2 * max(verify.expected(half * (1 + nodes_each)), draft.expected(half))
        return requests > 1 and halved < whole

    def outcomes_to_prepare(self, requests: int) -> int:
        """For each request, in this round. Zero when the drafter should stay idle."""
        if self._resting_rounds:
            self._resting_rounds -= 1
            return 0
        return int(self._outcomes) // requests if requests <= _MOST_REQUESTS_AHEAD else 0

    def note_ahead(self, requests: int, late_seconds: float, *, hit: bool) -> None:
        """`late_seconds` is how long after the target the drafter answered."""
        lost = max(late_seconds, 0) / self._timings.draft.expected(requests)
        # Twice the outcomes save about a tenth of a draft more, so a short wait is worth it.
        self._outcomes *= _SHRINKAGE if lost > 0.1 else _GROWTH
        self._outcomes = min(max(self._outcomes, _FEWEST_OUTCOMES * requests), _MOST_OUTCOMES)
        self._profit += _SMOOTHING * (hit - lost - self._profit)
        if self._profit < 0:
            self._profit, self._resting_rounds = 0.2, _REST_ROUNDS
