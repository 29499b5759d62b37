"""One sequence's tokens, as a draft model or a head reads them."""

import sys
from array import array
from collections.abc import Iterator, Sequence
from itertools import count

from draftwire.lookup import LONGEST_MATCH, PROB_BY_LENGTH, as_text, find_matches, round_length


class TokenHistory:
    def __init__(self) -> None:
        self.token_ids = array("q")
        self._text = ""

    def update(self, start: int, token_ids: Sequence[int]) -> None:
        self.token_ids[start:] = array("q", token_ids)
        # A drafter takes any id, since its target's vocabulary may be padded wider.
        self._text = self._text[:start] + as_text(min(each, sys.maxunicode) for each in token_ids)

    def copy(self, path: Sequence[int]) -> Iterator[tuple[int, float]]:
        """The tokens after the best match, each with the probability that it is right so far."""
        tail = self._text[-LONGEST_MATCH:] + as_text(path)
        for length, start in find_matches(self._text, tail, 1):
            # A copy that reaches the end goes on repeating itself.
            source, prob = self._text[start:] + as_text(path), 1.0
            for index in count():
                prob *= PROB_BY_LENGTH[round_length(length + index)]
                yield ord(source[index % len(source)]), prob
