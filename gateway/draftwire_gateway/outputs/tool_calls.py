"""Finds tool calls in text that arrives in pieces. What turns out not to be a call stays text."""

import hashlib
import re
from collections.abc import Mapping

from draftwire.v1.gateway_pb2 import ToolCall
from draftwire_gateway.formats.tools import AFTER_MENTION, ToolFormat
from draftwire_gateway.outputs.call_stream import CallStream
from draftwire_gateway.outputs.call_syntax import ParsedCall, may_start_call, read_call
from draftwire_gateway.outputs.markers import NEXT_WORD, MarkerScanner, markers


class ToolCallParser(MarkerScanner):
    """With `streams`, a call is given in pieces from its first argument on.

    A stream cannot take a call back. So one that is then cut off or malformed stays incomplete, and
    its arguments never become whole JSON.
    """

    def __init__(
        self,
        format: ToolFormat,
        tools: Mapping[str, str],
        *,
        single: bool,
        streams: bool = False,
        origin: int = 0,
    ) -> None:
        """Ids are made from `origin`, so that an answer that is resumed keeps them."""
        self._format, self._tools, self._single, self._origin = format, tools, single, origin
        self._streams = streams
        self._section_open, self._section_close = (each.strip() for each in format.section)
        self._trailers = (self._section_close, format.close, *format.other_trailers)
        # Within a value, the markers of a call mean nothing.
        within: tuple[str, ...] = ()
        if parameter := format.parameter:
            self._value_open, self._value_close = parameter.open, parameter.close
        elif format.quote:
            self._value_open = self._value_close = format.quote
        else:
            self._value_open = self._value_close = '"'
            within = ("\\\\", '\\"', "\n")
        self._in_value = markers(self._value_close, *within)
        ends = (format.open, format.close, format.inner[1], self._section_close)
        # A JSON string with a raw newline may lack its closing quote, so the call can end in it.
        self._past_newline = markers(self._value_close, *within, *ends)
        brackets = "" if format.close else "{}]" if format.kind == "objects" else "{}"
        self._in_call = markers(*ends, self._value_open, *brackets)
        self._markers = self._in_text = markers(*format.opens, self._section_open, *self._trailers)

        self.count = 0
        self.has_incomplete_call = False
        self.stopped = False  # It stops after the first call, when there may be only one.
        self.calls: list[ToolCall] = []  # The caller takes these.
        self._text, self._text_length, self._prefilled = "", 0, 0
        self._has_text = self._follows_call = self._in_section = False
        self._lead: list[str] = []  # These newlines and markers are dropped if a call follows.
        self._body: list[str] = []
        self._depth = 0
        self._is_marked = self._in_list = False
        self._stream: CallStream | None = None
        self._sent: list[str] = []

    def prefill(self, text: str) -> None:
        """Reads the start of the answer, which the client wrote and does not get back."""
        streams, single, self._streams, self._single = self._streams, self._single, False, False
        self.feed(text, is_last=False)
        self._streams, self._single, self._follows_call = streams, single, False
        self.count, self.calls, self._text_length = 0, [], 0
        self._prefilled = sum(map(len, (*self._lead, *self._body, self._held)))
        if streams and self._markers is not self._in_text:
            self._stream = CallStream(self._format, self._tools)
            self._send("".join(self._body))

    def feed(self, piece: str, *, is_last: bool) -> str:
        """Returns the text that is now known to be outside any call."""
        self._scan(piece, is_last)
        if is_last:
            if self._markers is not self._in_text:
                self._end_call("", is_last=True)
            self._finish()
        text, self._text = self._text, ""
        return text

    @property
    def _is_in_value(self) -> bool:
        return self._markers is self._in_value or self._markers is self._past_newline

    def _on_text(self, text: str) -> None:
        if self._markers is not self._in_text:
            self._append(text)
            return
        if self._follows_call and not self._in_section:
            self._drop(text[: len(text) - len(text.lstrip())])
            text = text.lstrip()
        body = text.rstrip("\n")
        if body and not (self._in_section and body.isspace()):
            self._release(body)
            text = text[len(body) :]
        if text:
            self._lead.append(text)

    def _on_marker(self, marker: str) -> None:
        format = self._format
        if self._markers is self._in_text:
            self._on_marker_in_text(marker)
        elif self._markers is NEXT_WORD:
            self._check_start()
        elif marker == format.close:
            self._end_call(marker)
        elif marker in (format.open, self._section_close):  # The call lacks its closing marker.
            self._end_call("")
            self._on_marker_in_text(marker)
        elif self._is_in_value:
            self._append(marker)
            if marker == self._value_close:
                self._markers = self._in_call
            elif marker == "\n":
                self._markers = self._past_newline
        elif marker == "]" and self._depth == 0:
            self._append(marker)
            self._end_call("")
        else:
            self._append(marker)
            self._depth += (marker == "{") - (marker == "}")
            if marker == self._value_open:
                self._markers = self._in_value
            elif marker == format.inner[1] or (marker == "}" and self._depth <= 0):
                self._end_call("", in_list=format.kind == "objects")

    def _on_marker_in_text(self, marker: str) -> None:
        if self.stopped:
            return
        if marker == self._section_open:
            self._lead.append(marker)
            self._in_section = True
        elif marker in self._trailers:
            if self._in_section or not self._follows_call:
                self._release(marker)
            else:
                self._drop(marker)
        elif marker == "{" and self._has_text:
            self._release(marker)
        elif marker in ("{", self._format.inner[0]):
            self._begin_call(is_marked=False)
            self._markers, self._depth = self._in_call, int(marker == "{")
            self._append(marker)
        else:
            self._lead.append(marker)
            self._begin_call(is_marked=bool(self._format.open))

    def _begin_call(self, *, is_marked: bool) -> None:
        self._markers, self._depth, self._is_marked = NEXT_WORD, 0, is_marked
        self._stream = CallStream(self._format, self._tools) if self._streams else None

    def _check_start(self) -> None:
        """Prose that only mentions a marker is told from a call at once, and is not held back."""
        if may_start_call(self._format, self._following):
            self._markers = self._in_call
        else:
            self._end_call("")

    def _append(self, text: str) -> None:
        self._body.append(text)
        self._send(text)

    def _send(self, text: str) -> None:
        if not (self._stream and (arguments := self._stream.feed(text))):
            return
        if self._is_marked or self._stream.name in self._tools:
            self._add_piece(ParsedCall(self._stream.name, arguments, self._stream.number))

    def _add_piece(self, call: ParsedCall, *, is_last: bool = False) -> None:
        piece = ToolCall(index=self.count, arguments=call.arguments)
        if not self._sent:
            digest = hashlib.sha256(f"{self._origin} {self.count}".encode()).hexdigest()
            piece.id = self._format.call_id.format(digest=digest, **call._asdict())
            piece.name = call.name
        if self._streams:
            piece.complete, piece.text_offset = is_last, self._text_length
        self._sent.append(call.arguments)
        self.calls.append(piece)

    def _end_call(self, close: str, *, is_last: bool = False, in_list: bool = False) -> None:
        body, sent = "".join(self._body), "".join(self._sent)
        # Without its closing marker, a list of parameters cannot show that it is whole.
        may_be_cut = not close and self._format.body.endswith("$parameters")
        if self._in_list and body.strip() in ("", "]"):
            self._leave_call(body + close)
        elif not may_be_cut and (call := self._read(body, sent)):
            self._add_piece(call._replace(arguments=call.arguments[len(sent) :]), is_last=True)
            self._leave_call(body + close)
            self._count_call()
            if in_list and not self.stopped:
                self._begin_call(is_marked=True)
                self._in_list = True
        elif sent and is_last and self._depth + self._is_in_value + may_be_cut:
            self._leave_call(body)  # It was cut off, and the client has what there is of it.
            self._count_call(is_complete=False)
        else:
            self._give_up(close)

    def _read(self, body: str, sent: str) -> ParsedCall | None:
        call = read_call(self._format, body, self._tools, is_marked=self._is_marked)
        if call and sent and self._stream:  # A key that is written twice may undo what was sent.
            return (
                call if call.name == self._stream.name and call.arguments.startswith(sent) else None
            )
        return call

    def _count_call(self, *, is_complete: bool = True) -> None:
        self.count += 1
        self.has_incomplete_call |= not is_complete
        self._sent, self.stopped = [], self._single

    def _leave_call(self, text: str) -> None:
        self._drop("".join(self._lead) + text)
        self._markers, self._lead, self._body, self._prefilled = self._in_text, [], [], 0
        self._follows_call, self._in_section, self._in_list = True, False, False

    def _give_up(self, close: str) -> None:
        self._release("".join(self._body) + close)
        self._markers, self._body, self._in_list = self._in_text, [], False
        if self._sent:
            self._count_call(is_complete=False)

    def _drop(self, text: str) -> None:
        """Takes the text of a call, or around one, which is not part of the answer's text."""

    def _finish(self) -> None:
        self._release("")

    def _release(self, text: str) -> None:
        if self._lead:
            text, self._lead = "".join(self._lead) + text, []
        self._has_text = self._has_text or bool(text.strip())
        text, self._prefilled = text[self._prefilled :], max(self._prefilled - len(text), 0)
        if not self.stopped:
            self._text += text
            self._text_length += len(text)
        self._follows_call = self._in_section = False


class ThoughtCallParser(ToolCallParser):
    """Holds back the calls in a thought, which count only if the answer ends with them."""

    def __init__(
        self, format: ToolFormat, tools: Mapping[str, str], *, streams: bool, origin: int
    ) -> None:
        super().__init__(format, tools, single=False, streams=streams, origin=origin)
        self._dropped: list[str] = []

    def as_thought(self) -> str:
        """Gives back all that is held, since the thought was closed or cut off."""
        text = self.feed("", is_last=True)
        self._release("")
        return text + self.feed("", is_last=False)

    def _send(self, text: str) -> None:
        """Nothing is sent early, because the thought may yet go on."""

    def _read(self, body: str, sent: str) -> ParsedCall | None:
        """A grammar holds no mention to a schema, so none may be taken for a call."""
        follows_marker = not (self._section_open or self._in_list)
        if follows_marker and re.match(AFTER_MENTION, body.removeprefix(self._format.inner[0])):
            return None
        return super()._read(body, sent)

    def _drop(self, text: str) -> None:
        self._dropped.append(text)

    def _finish(self) -> None:
        if self._lead:
            self._release("")

    def _release(self, text: str) -> None:
        self._lead[:0], self._dropped = self._dropped, []
        self.count, self.calls = 0, []
        super()._release(text)
