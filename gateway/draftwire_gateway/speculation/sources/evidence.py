"""What a source can say for a token."""

from enum import IntEnum, auto
from typing import NamedTuple


class TokenSource(IntEnum):
    LOOKUP = auto()  # The match is in the sequence's own text.
    LOOKUP_RESUMED = auto()  # It is just after the place where a copy of that text left off.
    PREDICTION = auto()
    PREDICTION_RESUMED = auto()
    CORPUS = auto()  # It is in another answer.
    RUNNER_UP = auto()  # It is not the best of its source.
    RECYCLED_TOKEN = auto()  # The target ranked it high after the same token.
    RECYCLED_PAIR = auto()  # The target ranked it high after the same two tokens.


FROM_PREDICTION = (TokenSource.PREDICTION, TokenSource.PREDICTION_RESUMED)
# The number is a match's rounded length, or a recycled probability in eighths.
Evidence = tuple[TokenSource, int]


class Match(NamedTuple):
    """`text[position]` follows `length` tokens that equal the sequence's last ones."""

    source: TokenSource
    text: str
    position: int
    length: int
