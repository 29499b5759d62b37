"""What followed a sequence's last few tokens when they last appeared in it."""

from collections.abc import Sequence
from typing import NamedTuple

_LONGEST_MATCH = 4


class Match(NamedTuple):
    follower: int  # Index of the token that came next.
    length: int


class History:
    """One sequence's tokens. Nothing in it ever drafts for another sequence."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._follower: dict[tuple[int, ...], int] = {}

    def update(self, start: int, token_ids: list[int]) -> None:
        if start < len(self.tokens):
            token_ids = self.tokens[:start] + token_ids
            self.tokens, self._follower = [], {}
        for token in token_ids:
            for suffix in _suffixes(self.tokens):
                self._follower[suffix] = len(self.tokens)
            self.tokens.append(token)

    def match(self) -> Match | None:
        """The latest of the longest matches."""
        known = (suffix for suffix in _suffixes(self.tokens) if suffix in self._follower)
        return next((Match(self._follower[suffix], len(suffix)) for suffix in known), None)

    def copy_from(self, start: int, count: int) -> list[int]:
        period = len(self.tokens) - start  # A copy that reaches the end goes on repeating itself.
        return [self.tokens[start + index % period] for index in range(count)]


def _suffixes(tokens: Sequence[int]) -> list[tuple[int, ...]]:
    """Longest first."""
    tail = tuple(tokens[-_LONGEST_MATCH:])
    return [tail[start:] for start in range(len(tail))]
