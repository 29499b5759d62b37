"""Turns the text of an unfinished tool call into the start of its arguments as JSON.

What it gives is a prefix of what `call_syntax` reads from the whole call. Where that is not yet
certain it gives nothing, and the rest is sent when the call ends.
"""

import re
from collections.abc import Mapping

from draftwire_gateway.formats.tools import Parameter, ToolFormat
from draftwire_gateway.outputs import call_syntax as syntax
from draftwire_gateway.outputs.json_prefix import JsonPrefix
from draftwire_gateway.outputs.markers import MarkerScanner, markers

# A head is matched again as it grows, so this bound keeps the time linear.
_MAX_HEAD_LENGTH = 512
# Python's notation, which some models write, would show itself by a single quote here.
_JSON_CONTAINER = re.compile(r'\s*+[\[{][\[{\s]*+"')


class CallStream:
    def __init__(self, format: ToolFormat, tools: Mapping[str, str]) -> None:
        self._format, self._tools = format, tools
        self._head = ""
        self._converter: _Converter | None = None
        self._json = JsonPrefix()
        self.name = self.number = ""

    def feed(self, piece: str) -> str:
        if not self.name:
            if len(self._head) > _MAX_HEAD_LENGTH:
                return ""
            self._head += piece
            if not (head := syntax.match_head(self._format, self._head)):
                return ""
            self.name, self.number = head["name"], head.groupdict().get("number", "")
            piece = self._head[head.end() :]
            if parameter := self._format.parameter:
                self._converter = _Parameters(parameter, self._tools.get(self.name, ""))
            elif self._format.quote:
                self._converter = _Bare(self._format.quote)
        return self._json.feed(self._converter.convert(piece) if self._converter else piece)


class _Converter(MarkerScanner):
    _json = ""

    def convert(self, piece: str) -> str:
        self._scan(piece, is_last=False)
        json, self._json = self._json, ""
        return json


class _Bare(_Converter):
    def __init__(self, quote: str) -> None:
        self._markers = markers(quote)
        self._in_string = False
        self._between: list[str] = []

    def _on_text(self, text: str) -> None:
        if self._in_string:
            self._json += _escaped(text)
        else:
            self._between.append(text)

    def _on_marker(self, marker: str) -> None:
        self._json += syntax.quote_keys("".join(self._between)) + '"'
        self._in_string, self._between = not self._in_string, []


class _Parameters(_Converter):
    def __init__(self, parameter: Parameter, schema: str) -> None:
        self._parameter, self._schema = parameter, syntax.load(schema or "{}")
        self._markers = markers(parameter.close, parameter.padding + parameter.close)
        self._json, self._is_over = "{", False
        self._keys: set[str] = set()
        self._reset()

    def _reset(self) -> None:
        self._value: syntax.ParameterValue | None = None
        self._kind = ""  # It is "string" or "json" once the value is being passed on.
        self._pending: list[str] = []
        self._length = 0

    def _on_text(self, text: str) -> None:
        if self._is_over:
            return
        if self._kind == "string":
            self._json += _escaped(text)
        elif self._kind == "json":
            if body := text.rstrip():
                self._json += "".join(self._pending) + body
                self._pending = []
            self._pending.append(text[len(body) :])
        else:
            self._pending.append(text)
            if self._length <= _MAX_HEAD_LENGTH:
                self._length += len(text)
                self._look_at("".join(self._pending))

    def _look_at(self, text: str) -> None:
        if not self._value:
            if not (head := syntax.parameter_head(self._parameter).match(text)):
                return
            self._value, text = syntax.ParameterValue(head, self._schema), text[head.end() :]
            if self._value.key in self._keys:
                self._is_over = True
                return
            self._json += f"{', ' if self._keys else ''}{syntax.dump(self._value.key)}: "
            self._keys.add(self._value.key)
            self._pending = [text]
        if not text:  # The padding may yet come.
            return
        text = text.removeprefix(self._parameter.padding)
        if self._value.is_string(text):
            self._kind, self._pending, self._json = "string", [], self._json + '"'
            self._on_text(text)
        elif self._value.is_container and _JSON_CONTAINER.match(text):
            self._kind, self._pending = "json", []
            self._on_text(text.lstrip())

    def _on_marker(self, marker: str) -> None:
        if self._is_over or not self._value:
            self._is_over = True
        elif self._kind == "string":
            self._json += '"'
        elif not self._kind:
            text = "".join(self._pending).removeprefix(self._parameter.padding)
            try:
                json = self._value.as_json(text)
                json.encode()  # An escape can make half a surrogate pair.
                self._json += json
            except (ValueError, RecursionError):
                self._is_over = True
        self._reset()


def _escaped(text: str) -> str:
    return syntax.dump(text)[1:-1]
