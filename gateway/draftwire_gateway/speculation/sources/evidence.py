"""What a source can say for a token."""

from enum import IntEnum, auto
from typing import NamedTuple


class Source(IntEnum):
    LOOKUP = auto()  # In the sequence's own text.
    LOOKUP_RESUMED = auto()  # There, just after the place where a copy left off.
    PREDICTION = auto()
    PREDICTION_RESUMED = auto()
    CORPUS = auto()  # In other answers.
    RUNNER_UP = auto()  # A match that is not the best of its source.
    RECYCLED_TOKEN = auto()  # The target's logits after the same token.
    RECYCLED_PAIR = auto()  # After the same two tokens.


FROM_PREDICTION = (Source.PREDICTION, Source.PREDICTION_RESUMED)
# A source, and how sure it is: a match's rounded length, or a recycled probability in eighths.
Evidence = tuple[Source, int]


class Match(NamedTuple):
    """`text[position]` follows `length` tokens that equal the sequence's last ones."""

    source: Source
    text: str
    position: int
    length: int
