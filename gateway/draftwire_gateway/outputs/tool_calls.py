"""Finds Hermes-style tool calls in text that arrives in pieces. Pure but for the calls' ids.

    <tool_call>
    {"name": "weather", "arguments": {"city": "Oslo"}}
    </tool_call>

A call's arguments stream as they come. What does not turn out to be a call stays text.
"""

import hashlib
import json
import re
from collections.abc import Callable

from draftwire.v1.gateway_pb2 import ToolCall

OPEN, CLOSE = "<tool_call>", "</tool_call>"
NAME = r"[\w.-]{1,128}"

_HEAD = re.compile(rf'\s*\{{\s*"name"\s*:\s*"({NAME})"\s*,\s*"arguments"\s*:\s*\{{')
_LONGEST_HEAD = 512


class ToolCallParser:
    """Each state takes one character, so the pieces' boundaries cannot matter."""

    def __init__(self, *, single: bool, origin: int = 0) -> None:
        """Ids are made from `origin`, so that an answer that is resumed keeps them."""
        self._origin = origin
        self.calls = 0
        self.stopped = False  # After the first call, when there may be only one.
        self._single = single
        self._state: Callable[[str], None] = self._in_text
        self._held = ""
        self._depth = 0
        self._text: list[str] = []
        self._pieces: list[ToolCall] = []

    @property
    def has_whole_calls(self) -> bool:
        """False if the text so far ends within a call's arguments."""
        unfinished = (self._in_arguments, self._in_string, self._in_escape)
        return self.calls > 0 and self._state not in unfinished

    def feed(self, piece: str, *, is_last: bool) -> str:
        """Returns the text that is now known to be outside any call."""
        for character in piece:
            if not self.stopped:
                self._state(character)
        if is_last and self._state == self._in_text:
            self._text.append(self._held)
        elif is_last and self._state == self._in_head:
            self._read_whole(self._held, "")
        text, self._text = "".join(self._text), []
        return text

    def take_pieces(self) -> list[ToolCall]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def _in_text(self, character: str) -> None:
        self._held += character
        while not OPEN.startswith(self._held):
            self._text.append(self._held[0])
            self._held = self._held[1:]
        if self._held == OPEN:
            self._state, self._held = self._in_head, ""

    def _in_head(self, character: str) -> None:
        self._held += character
        if character == "{" and len(self._held) < _LONGEST_HEAD:
            if head := _HEAD.fullmatch(self._held):
                self._start_call(head[1])
                self._state, self._held, self._depth = self._in_arguments, "", 0
                self._in_arguments(character)
        elif self._held.endswith(CLOSE):
            self._read_whole(self._held.removesuffix(CLOSE), CLOSE)

    def _in_arguments(self, character: str) -> None:
        if character == "<":  # The model closes the call before it has closed its braces.
            self._state = self._in_tail
            self._in_tail(character)
            return
        self._add_arguments(character)
        self._depth += (character in "{[") - (character in "}]")
        if character == '"':
            self._state = self._in_string
        elif not self._depth:
            self._state = self._in_tail

    def _in_string(self, character: str) -> None:
        self._add_arguments(character)
        if character == "\\":
            self._state = self._in_escape
        elif character == '"':
            self._state = self._in_arguments

    def _in_escape(self, character: str) -> None:
        self._add_arguments(character)
        self._state = self._in_string

    def _in_tail(self, character: str) -> None:
        self._held = (self._held + character)[-len(CLOSE) :]
        if self._held == CLOSE:
            self._end_call()

    def _after_call(self, character: str) -> None:
        if not character.isspace():
            self._state = self._in_text
            self._in_text(character)

    def _read_whole(self, body: str, closing: str) -> None:
        """For a call whose name does not come first, or which has no arguments."""
        try:
            call = json.loads(body)
            name, arguments = call["name"], call.get("arguments", {})
            is_call = re.fullmatch(NAME, name) is not None
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            arguments.encode()  # An escape can make half a surrogate pair.
        except (ValueError, TypeError, KeyError, RecursionError):
            is_call = False
        if is_call:
            self._start_call(name)
            self._add_arguments(arguments)
            self._end_call()
        else:
            self._text.append(OPEN + body + closing)
            self._state, self._held = self._in_text, ""

    def _start_call(self, name: str) -> None:
        digest = hashlib.sha256(f"{self._origin} {self.calls}".encode()).hexdigest()
        self._pieces.append(ToolCall(index=self.calls, id=f"call_{digest[:24]}", name=name))
        self.calls += 1

    def _add_arguments(self, text: str) -> None:
        if not self._pieces:
            self._pieces.append(ToolCall(index=self.calls - 1))
        self._pieces[-1].arguments += text

    def _end_call(self) -> None:
        self._state, self._held, self.stopped = self._after_call, "", self._single
