"""Finds tool calls in text that arrives in pieces.

A call is held back until it is whole, since a stream cannot take one back. What turns out not to
be a call stays text.
"""

import hashlib
from collections.abc import Mapping

from draftwire.v1.gateway_pb2 import ToolCall
from draftwire_gateway.formats.tools import ToolFormat
from draftwire_gateway.outputs.call_syntax import read_calls
from draftwire_gateway.outputs.markers import MarkerScanner, markers


class ToolCallParser(MarkerScanner):
    def __init__(
        self, format: ToolFormat, tools: Mapping[str, str], *, single: bool, origin: int = 0
    ) -> None:
        """Ids are made from `origin`, so that an answer that is resumed keeps them."""
        self._format, self._tools, self._single, self._origin = format, tools, single, origin
        self._section_open = format.section[0].strip()
        self._trailers = (format.section[1].strip(), *format.other_trailers)
        self._brackets = "" if format.close else "[]" if format.kind == "objects" else "{}"
        # Within a value, the markers of a call mean nothing.
        if parameter := format.parameter:
            self._value_open, self._value_ends = parameter.open, [parameter.close]
        elif format.quote:
            self._value_open, self._value_ends = format.quote, [format.quote]
        else:  # No JSON string has a newline, so one that lacks its quote ends there.
            self._value_open, self._value_ends = '"', ['"', "\n"]
        self._in_value = markers(*self._value_ends, *(["\\\\", '\\"'] * (self._value_open == '"')))
        self._in_call = markers(format.open, format.close, self._value_open, *self._brackets)
        self._markers = self._in_text = markers(*format.opens, self._section_open, *self._trailers)

        self.count = 0
        self.stopped = False  # After the first call, when there may be only one.
        self.calls: list[ToolCall] = []  # For the caller to take.
        self._text = ""
        self._has_text = self._follows_call = self._in_section = False
        self._lead: list[str] = []  # Newlines and markers, which are dropped if a call follows.
        self._body: list[str] = []
        self._depth = 0

    def feed(self, piece: str, *, is_last: bool) -> str:
        """Returns the text that is now known to be outside any call."""
        self._scan(piece, is_last)
        if is_last:
            if self._markers is not self._in_text:
                self._end_call("")
            self._release("")
        text, self._text = self._text, ""
        return text

    def _on_text(self, text: str) -> None:
        if self._markers is not self._in_text:
            self._body.append(text)
            return
        if self._follows_call and not self._in_section:
            text = text.lstrip()
        body = text.rstrip("\n")
        if body and not (self._in_section and body.isspace()):
            self._release(body)
            text = text[len(body) :]
        if text:
            self._lead.append(text)

    def _on_marker(self, marker: str) -> None:
        if self._markers is self._in_text:
            self._on_marker_in_text(marker)
        elif self._markers is self._in_value:
            self._body.append(marker)
            if marker in self._value_ends:
                self._markers = self._in_call
        elif marker == self._format.close:
            self._end_call(marker)
        elif marker == self._format.open:  # The one before was only a word.
            self._give_up("")
            self._on_marker_in_text(marker)
        else:
            self._body.append(marker)
            if marker == self._value_open:
                self._markers = self._in_value
                return
            self._depth += 1 if marker == self._brackets[0] else -1
            if self._depth <= 0:
                self._end_call("")

    def _on_marker_in_text(self, marker: str) -> None:
        if self.stopped:
            return
        if marker == self._section_open:
            self._lead.append(marker)
            self._in_section = True
        elif marker in self._trailers:
            if self._in_section or not self._follows_call:
                self._release(marker)
        elif marker != "{":
            self._lead.append(marker)
            self._markers, self._depth = self._in_call, 0
        elif self._has_text:
            self._release(marker)
        else:
            self._markers, self._depth, self._body = self._in_call, 1, [marker]

    def _end_call(self, close: str) -> None:
        format = self._format
        # Without its closing marker, a list of parameters cannot show that it is whole.
        may_be_cut = not close and format.body.endswith("$parameters")
        calls = [] if may_be_cut else read_calls(format, "".join(self._body), self._tools)
        if not calls:
            self._give_up(close)
            return
        for name, arguments, number in calls[:1] if self._single else calls:
            digest = hashlib.sha256(f"{self._origin} {self.count}".encode()).hexdigest()
            call_id = format.call_id.format(digest=digest, name=name, number=number)
            self.calls.append(
                ToolCall(index=self.count, id=call_id, name=name, arguments=arguments)
            )
            self.count += 1
        self._markers, self._lead, self._body = self._in_text, [], []
        self._follows_call, self._in_section, self.stopped = True, False, self._single

    def _give_up(self, close: str) -> None:
        self._release("".join(self._body) + close)
        self._markers, self._body = self._in_text, []

    def _release(self, text: str) -> None:
        if self._lead:
            text, self._lead = "".join(self._lead) + text, []
        if not self.stopped:
            self._text += text
        self._has_text = self._has_text or bool(text.strip())
        self._follows_call = self._in_section = False
