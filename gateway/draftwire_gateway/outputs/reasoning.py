"""Tells reasoning from the answer, in text that arrives a token at a time."""

from draftwire_gateway.formats.reasoning import ReasoningFormat
from draftwire_gateway.outputs.answer_tags import AnswerTags
from draftwire_gateway.outputs.markers import MarkerScanner, markers


class ReasoningParser(MarkerScanner):
    """A thought opens only before the answer's first word, so an answer can quote the tags.

    With `verbatim`, the reasoning keeps its markers and its newlines, and so loses nothing.
    """

    def __init__(self, format: ReasoningFormat, *, is_open: bool, verbatim: bool) -> None:
        self._format, self._verbatim = format, verbatim
        self._inside, self._outside = markers(format.close), markers(format.open, *format.framing)
        self._markers = self._inside if is_open else self._outside
        self.tokens = 0  # Of reasoning, its markers included.
        self._undecided_tokens = 0
        self._has_thought = is_open
        self._may_open = True
        self._is_blank = True  # Whether this thought, or the answer, has had no text yet.
        # Held back, since what is beside a marker is part of it.
        self._newlines = 0  # Within a thought.
        self._space: list[str] = []  # Before the answer.
        self._reasoning = self._answer = ""
        tags = format.answer_tags
        self._tags = AnswerTags(*tags) if tags and not verbatim else None

    @property
    def is_thinking(self) -> bool:
        return self._markers is self._inside

    def feed(self, piece: str, *, is_last: bool) -> tuple[str, str]:
        """Takes one token's text. Returns new reasoning and new text of the answer."""
        reasoning, answer = self._split(piece, is_last)
        if self._tags and self._has_thought:
            answer = self._tags.remove(answer, is_last=is_last)
        return reasoning, answer

    def _split(self, piece: str, is_last: bool) -> tuple[str, str]:
        if not (self._may_open or self._is_blank or self._held):
            return "", piece
        self._undecided_tokens += 1
        if self._markers is self._inside:
            self._count_tokens()
        self._scan(piece, is_last)
        if not (self._held or self._space):
            self._undecided_tokens = 0
        if is_last and self._space:
            self._start_answer("")
        parts, self._reasoning, self._answer = (self._reasoning, self._answer), "", ""
        return parts

    def _on_text(self, text: str) -> None:
        if self._markers is self._inside:
            self._reasoning += text if self._verbatim else self._trim(text)
        elif not self._is_blank:
            self._answer += text
        elif text.isspace():
            self._space.append(text)
        else:
            self._start_answer(text)

    def _start_answer(self, text: str) -> None:
        text = "".join(self._space) + text
        self._answer += text.lstrip("\n") if self._has_thought and not self._verbatim else text
        self._space, self._is_blank, self._may_open = [], False, bool(self._format.framing)

    def _on_marker(self, marker: str) -> None:
        if self._markers is self._inside:
            self._markers = self._outside
        elif marker != self._format.open:
            return
        elif self._may_open:
            self._markers, self._has_thought = self._inside, True
            self._count_tokens()
        else:
            self._on_text(marker)
            return
        if self._verbatim:
            self._reasoning += "".join(self._space) + marker
        self._newlines, self._space, self._is_blank = 0, [], True

    def _trim(self, text: str) -> str:
        if not (body := text.rstrip("\n")):
            self._newlines += len(text)
            return ""
        trimmed = body.lstrip("\n") if self._is_blank else "\n" * self._newlines + body
        self._newlines, self._is_blank = len(text) - len(body), False
        return trimmed

    def _count_tokens(self) -> None:
        self.tokens, self._undecided_tokens = self.tokens + self._undecided_tokens, 0
