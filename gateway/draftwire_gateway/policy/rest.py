"""Lets a choice not to speculate stand for a few rounds.

Making it anew costs about a millisecond, which a fast target's plain rounds would feel.
"""

_MOST_ROUNDS, _MOST_SECONDS = 15, 0.4


class Rest:
    def __init__(self) -> None:
        self._requests = self._rounds = 0

    def begin(self, requests: int, pass_seconds: float) -> None:
        self._requests = requests
        self._rounds = int(_MOST_SECONDS / max(pass_seconds, _MOST_SECONDS / _MOST_ROUNDS))

    def goes_on(self, requests: int) -> bool:
        """Counts a round. Fewer requests leave more rows for trees, so that ends it."""
        self._rounds = self._rounds - 1 if requests >= self._requests else -1
        return self._rounds >= 0
