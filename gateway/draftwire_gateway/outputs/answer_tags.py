"""Removes the pair of tags that Granite writes around its answer."""

from draftwire_gateway.outputs.markers import MarkerScanner, markers


class AnswerTags(MarkerScanner):
    """Only the outermost pair goes, so an answer can quote the tags."""

    def __init__(self, open: str, close: str) -> None:
        self._open, self._close, self._markers = open, close, markers(open, close)
        self._is_wrapped = self._has_text = False
        self._pending: list[str] = []  # White space and a closing tag, which may end the answer.
        self._has_closed = False
        self._text = ""

    def remove(self, piece: str, *, is_last: bool) -> str:
        self._scan(piece, is_last)
        if is_last and not self._has_closed:
            self._release("")
        text, self._text = self._text, ""
        return text

    def _on_text(self, text: str) -> None:
        if body := text.rstrip():
            self._release(body)
        self._pending.append(text[len(body) :])

    def _on_marker(self, marker: str) -> None:
        if marker == self._open and not (self._is_wrapped or self._has_text):
            self._is_wrapped, self._pending = True, []
        elif marker == self._close and self._is_wrapped:
            if self._has_closed:
                self._release("")
            self._pending.append(marker)
            self._has_closed = True
        else:
            self._on_text(marker)

    def _release(self, text: str) -> None:
        text = "".join(self._pending) + text
        self._text += text.lstrip("\n") if self._is_wrapped and not self._has_text else text
        self._pending, self._has_text, self._has_closed = [], True, False
