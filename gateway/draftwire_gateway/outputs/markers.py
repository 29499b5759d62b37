"""Splits text that arrives in pieces at markers, which may themselves be split over pieces."""

import re
from abc import ABC, abstractmethod
from functools import cache
from typing import NamedTuple


class Markers(NamedTuple):
    whole: re.Pattern[str]
    whole_or_begun: re.Pattern[str]  # Its one group is a marker's start, at the end of the text.


@cache
def markers(*texts: str) -> Markers:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    whole = "|".join(map(re.escape, longest_first))
    starts = sorted({text[:end] for text in texts for end in range(1, len(text))})
    begun = "|".join(map(re.escape, starts)) or "(?!)"
    initials = re.escape("".join(text[0] for text in longest_first))
    return Markers(re.compile(whole), re.compile(rf"(?=[{initials}])(?:({begun})\Z|{whole})"))


# An empty marker stands before the next character that is not white space.
NEXT_WORD = Markers(re.compile(r"(?=\S)"), re.compile(r"(?=\S)"))


class MarkerScanner(ABC):
    """Holds back less than one marker, so its time is linear in the text."""

    _markers: Markers  # Those that matter now. A handler may change them.
    _held = ""
    _following = ""  # This is the character after the latest marker, if that has arrived.

    def _scan(self, piece: str, is_last: bool) -> None:
        text, position, self._held = self._held + piece, 0, ""
        while match := (self._markers.whole if is_last else self._markers.whole_or_begun).search(
            text, position
        ):
            if match.start() > position:
                self._on_text(text[position : match.start()])
            if match.lastindex:
                self._held = match[0]
                return
            position = match.end()
            self._following = text[position : position + 1]
            self._on_marker(match[0])
        if position < len(text):
            self._on_text(text[position:])

    @abstractmethod
    def _on_text(self, text: str) -> None: ...

    @abstractmethod
    def _on_marker(self, marker: str) -> None: ...
