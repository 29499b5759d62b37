"""Takes a custom tool's input out of the JSON arguments that the model wrapped it in."""

import json
import re
from contextlib import suppress
from json.decoder import scanstring  # type: ignore[attr-defined]

_OPENING = re.compile(r'\s*+\{\s*+"input"\s*+:\s*+"')
_MAX_OPENING_LENGTH = 256


class CustomInput:
    """The gateway never cuts a call's arguments within an escape, so each piece decodes alone."""

    def __init__(self) -> None:
        self._pending: list[str] = []
        self._length = 0
        self._has_opened = self._has_closed = False

    def feed(self, piece: str) -> str:
        if not self._has_opened:
            self._pending.append(piece)
            if self._length > _MAX_OPENING_LENGTH:
                return ""
            self._length += len(piece)
            if not (opening := _OPENING.match(text := "".join(self._pending))):
                return ""
            self._has_opened, piece = True, text[opening.end() :]
        if self._has_closed:
            return ""
        decoded, end = scanstring(piece + '"', 0)
        self._has_closed = end <= len(piece)
        return str(decoded)

    def flush(self) -> str:
        """Returns an input that was wrapped in some other way, which only the whole call shows."""
        if self._has_opened:
            return ""
        text = "".join(self._pending)
        with suppress(ValueError):
            value = _inside(json.loads(text))
            text = json.dumps(value, ensure_ascii=False)  # The tool may take JSON as its text.
            while not isinstance(value, str):
                value = _inside(value)
            return value
        return text


def _inside(wrapper: object) -> object:
    match wrapper:
        case {"input": value} | [value]:
            return value
        case dict():
            return _inside([*wrapper.values()] or [""])
    raise ValueError("it does not wrap one value")
