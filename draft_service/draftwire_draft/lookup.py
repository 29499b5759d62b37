"""What followed a sequence's last few tokens when they last appeared in it."""

import sys
from typing import NamedTuple

_LONGEST_MATCH = 4


class Match(NamedTuple):
    follower: int  # Index of the token that came next.
    length: int


class History:
    """One sequence's tokens. Nothing in it ever drafts for another sequence."""

    def __init__(self) -> None:
        # A character for each token. Searching a string is quick, and needs no index to be built.
        self._text = ""

    def update(self, start: int, token_ids: list[int]) -> None:
        new = "".join([chr(min(token, sys.maxunicode)) for token in token_ids])
        self._text = self._text[:start] + new

    def match(self) -> Match | None:
        """The latest of the longest matches."""
        for length in range(min(_LONGEST_MATCH, len(self._text)), 0, -1):
            if (found := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                return Match(found + length, length)
        return None

    def copy_from(self, start: int, count: int) -> list[int]:
        period = len(self._text) - start  # A copy that reaches the end goes on repeating itself.
        return [ord(self._text[start + index % period]) for index in range(count)]
