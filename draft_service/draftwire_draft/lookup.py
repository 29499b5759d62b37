"""Prompt lookup: finds what followed a sequence's last few tokens earlier in that sequence."""

import sys
from array import array
from collections.abc import Iterator, Sequence
from itertools import count

# How often a match of this length or more predicts the next token, on SmolLM2-1.7B's answers.
_PROB_BY_LENGTH = {1: 0.17, 2: 0.45, 3: 0.55, 4: 0.64, 5: 0.73, 7: 0.85, 12: 0.93}
LONGEST_MATCH = max(_PROB_BY_LENGTH)
_MATCHES_OF_EACH_LENGTH = 3
# The weight of every match but the best, which is the longest and then the latest.
_RUNNER_UP_WEIGHT = 0.5


def _as_text(token_ids: Sequence[int]) -> str:
    return "".join([chr(min(token, sys.maxunicode)) for token in token_ids])


def _prob_of(length: int) -> float:
    return max(prob for least, prob in _PROB_BY_LENGTH.items() if least <= length)


class History:
    """One sequence's tokens. A `path` is tokens that are assumed to follow them."""

    def __init__(self) -> None:
        self.token_ids = array("q")
        # A character for each token, since str.rfind is fast and needs no index.
        self._text = ""

    def update(self, start: int, token_ids: Sequence[int]) -> None:
        self.token_ids[start:] = array("q", token_ids)
        self._text = self._text[:start] + _as_text(token_ids)

    def last(self, tokens: int, end: int | None = None) -> tuple[int, ...]:
        end = len(self._text) if end is None else end
        return tuple(map(ord, self._text[max(end - tokens, 0) : end]))

    def followers(self, path: Sequence[int]) -> dict[int, float]:
        """The probability of each token that followed a match."""
        probs: dict[int, float] = {}
        rest, weight = 1.0, 1.0
        for length, follower in self._matches(path, _MATCHES_OF_EACH_LENGTH):
            token, share = ord(self._text[follower]), rest * weight * _PROB_BY_LENGTH[length]
            probs[token] = probs.get(token, 0) + share
            rest, weight = rest - share, _RUNNER_UP_WEIGHT
        return probs

    def copy(self, path: Sequence[int]) -> Iterator[tuple[int, float]]:
        """The tokens after the best match, each with the probability that it is right so far."""
        for length, start in self._matches(path, 1)[:1]:
            # A copy that reaches the end goes on repeating itself.
            source, prob = self._text[start:] + _as_text(path), 1.0
            for index in count():
                prob *= _prob_of(length + index)
                yield ord(source[index % len(source)]), prob

    def _matches(self, path: Sequence[int], each: int) -> list[tuple[int, int]]:
        """Each match's length and the index of its next token: longest first, then latest."""
        text, lengths = self._text, {}
        tail, latest = text[-LONGEST_MATCH:] + _as_text(path), len(text) - 1
        for length in _PROB_BY_LENGTH:
            # A long match contains a shorter one, so the search resumes from the shorter one.
            if length > len(tail) or (found := text.rfind(tail[-length:], 0, latest)) < 0:
                break
            latest = found + length
            lengths[latest] = length
            for _ in range(each - 1):
                if (found := text.rfind(tail[-length:], 0, found + length - 1)) < 0:
                    break
                lengths[found + length] = length
        return sorted(zip(lengths.values(), lengths, strict=True), reverse=True)
