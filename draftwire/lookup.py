"""Prompt lookup: finds where a sequence's last few tokens occur in a text.

Tokens are held as one character each, since str.rfind is fast and needs no index.
"""

import operator
from bisect import bisect_right
from collections.abc import Iterable
from itertools import takewhile

# How often a match of this length or more predicts the next token, on SmolLM2-1.7B's answers.
PROB_BY_LENGTH = {1: 0.17, 2: 0.4, 3: 0.55, 4: 0.64, 6: 0.78, 12: 0.92, 24: 0.97, 48: 0.98}
_LENGTHS = tuple(PROB_BY_LENGTH)
LONGEST_MATCH = _LENGTHS[-1]


def as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))


def common_length(first: Iterable[object], second: Iterable[object]) -> int:
    """Returns the length of their common prefix."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def round_length(length: int) -> int:
    """Rounds a length down to a key of PROB_BY_LENGTH."""
    return _LENGTHS[bisect_right(_LENGTHS, length, 1) - 1]


def match_length(text: str, end: int, tail: str) -> int:
    """Returns how much of `tail` ends at `end`, rounded down by `round_length`, or zero."""
    matched = 0
    for length in _LENGTHS:
        if length > len(tail) or not text.endswith(tail[-length:], 0, end):
            break
        matched = length
    return matched


def find_matches(text: str, tail: str, count: int) -> list[tuple[int, int]]:
    """Each match's length and the index of its next token: longest first, and then latest."""
    lengths: dict[int, int] = {}
    latest = len(text) - 1
    for length in _LENGTHS:
        # A long match contains a shorter one, so the search resumes from the shorter one.
        if length > len(tail) or (found := text.rfind(tail[-length:], 0, latest)) < 0:
            break
        latest = found + length
        lengths[latest] = length
        for _ in range(count - 1):
            if (found := text.rfind(tail[-length:], 0, found + length - 1)) < 0:
                break
            lengths[found + length] = length
    return sorted(zip(lengths.values(), lengths, strict=True), reverse=True)[:count]
