"""Checks a JSON object that arrives in pieces, since clients parse every prefix of a stream."""

import math
import re

from draftwire_gateway.outputs.call_syntax import repair_strings

_MAX_DEPTH = 64
_MAX_SCALAR_LENGTH = 64
_HEX = "[0-9a-fA-F]"
# An escape is passed on only when it is whole, and a surrogate only with its partner.
_CHARACTERS = re.compile(
    rf'(?:[^"\\]++|\\[^u]|\\u(?![dD][89a-fA-F]){_HEX}{{4}}'
    rf"|\\u(?={_HEX}{{0,3}}[^0-9a-fA-F])"  # This starts no escape, as in C:\users.
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})*+"
)
_TOKEN = re.compile(r'[ \t\r\n]++|["{}\[\],:]|([^ \t\r\n"{}\[\],:]++)')
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_VALUE = '{["0'  # The tokens that start a value, with 0 for any number or literal.


class JsonPrefix:
    """Passes on text for as long as it is the start of an object, but never the last brace."""

    def __init__(self) -> None:
        self._expected = "{"
        self._closers: list[str] = []
        self._in_string = self._is_key = self._is_over = False
        self._held = ""

    def feed(self, piece: str) -> str:
        if self._is_over:
            return ""
        text, position = self._held + piece, 0
        quote = '"' * self._in_string
        while position < len(text):
            if self._in_string:
                characters = _CHARACTERS.match(text, position)
                assert characters
                position = characters.end()
                if not text.startswith('"', position):
                    break
                self._in_string, position = False, position + 1
                continue
            token = _TOKEN.match(text, position)
            assert token
            if token[1] and token.end() == len(text):
                break
            if not self._take(token[0], is_scalar=bool(token[1])):
                self._is_over = True
                break
            position = token.end()
        self._held = text[position:]
        self._is_over |= len(self._held) > _MAX_SCALAR_LENGTH
        return repair_strings(quote + text[:position]).removeprefix(quote)

    def _take(self, token: str, *, is_scalar: bool) -> bool:
        if is_scalar:
            if not _is_scalar(token):
                return False
            token = "0"
        if token.isspace():
            return True
        if token not in self._expected:
            return False
        closers, was_key, self._is_key = self._closers, self._is_key, False
        if token in "{[":
            closers.append("}" if token == "{" else "]")
            self._is_key, self._expected = token == "{", '"}' if token == "{" else _VALUE + "]"
        elif token in ",:":
            self._is_key = token == "," and closers[-1] == "}"
            self._expected = '"' if self._is_key else _VALUE
        else:
            self._in_string = token == '"'
            if token in "}]":
                closers.pop()
            self._expected = ":" if was_key and self._in_string else "," + "".join(closers[-1:])
        return 0 < len(closers) <= _MAX_DEPTH


def _is_scalar(token: str) -> bool:
    if len(token) <= _MAX_SCALAR_LENGTH and _NUMBER.fullmatch(token):
        return math.isfinite(float(token))
    return token in ("true", "false", "null")
