"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""  # The longest tail of the text that a stop string starts with.
        self.stopped = False

    def feed(self, piece: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        text = self._held + piece
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        safe = next((i for i in range(len(text)) if self._may_start_stop(text[i:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_start_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
