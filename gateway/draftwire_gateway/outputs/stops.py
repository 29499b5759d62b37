"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Mapping, Sequence


class StopScanner:
    def __init__(
        self, stops: Sequence[str], hidden: Mapping[int, str] | None = None, *, keeps: bool = False
    ) -> None:
        """`hidden` has the special tokens that a stop string names and the text leaves out. With
        `keeps`, the text ends after the stop string and not before it."""
        # Each is scanned as a lone surrogate, which no text has, and is then deleted.
        self._marks = {token: chr(0xD800 + index) for index, token in enumerate(hidden or ())}
        self._deleted = dict.fromkeys(map(ord, self._marks.values()))
        self._stops = {stop: stop for stop in stops}
        for stop in stops if hidden else ():
            marked = stop
            for token, text in (hidden or {}).items():
                marked = marked.replace(text, self._marks[token])
            self._stops[marked] = stop
        self._keeps = keeps
        self._held = ""  # The longest tail of the text that a stop string starts with.
        self.stopped = ""  # The stop string that was found.

    def feed(self, piece: str, token: int = -1) -> str:
        """Returns the text that is now known to come before any stop string."""
        text = self._held + piece + self._marks.get(token, "")
        if found := [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]:
            index, stop = min(found)
            self._held, self.stopped = "", self._stops[stop]
            return text[:index].translate(self._deleted) + (self.stopped if self._keeps else "")
        safe = next((i for i in range(len(text)) if self._may_start_stop(text[i:])), len(text))
        self._held = text[safe:]
        return text[:safe].translate(self._deleted)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held.translate(self._deleted)

    def _may_start_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
