"""Writes a grammar in llguidance's Lark syntax, over text that has special tokens in it.

To llguidance an added token in angle brackets is not text, and is named by its id. Its lexer is
greedy and never goes back, so text that belongs together is kept in one terminal.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from draftwire_gateway.errors import InvalidRequest

MAX_GRAMMAR_LENGTH = 8 << 20

# Unbounded, a model that would rather not go on can write spaces until it runs out of tokens.
_JSON_STYLE = {"whitespace_pattern": r"[ \n\r\t]{1,40}"}
_ANYTHING = "/(?s:.*)/"


class Lark:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._tokens = special_tokens
        texts = sorted(special_tokens, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, texts)) or '(?!)'})")
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._length = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._length += len(body)
        if self._length > MAX_GRAMMAR_LENGTH:
            raise InvalidRequest(f"the schemas make a grammar of over {MAX_GRAMMAR_LENGTH} bytes")

    def rule(self, body: str, prefix: str = "rule", options: str = "") -> str:
        if (key := f"{prefix}{options} {body}") not in self._names:
            self._names[key] = f"{prefix}_{len(self._names)}"
            self.define(self._names[key] + options, body or '""')
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.rule(body, "TERMINAL")

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(f"%json {json.dumps({'x-guidance': _JSON_STYLE} | schema)}")

    def literal(self, text: str) -> str:
        parts = filter(None, self._splitter.split(text))
        return " ".join(f"<[{self._tokens[p]}]>" if p in self._tokens else quoted(p) for p in parts)

    def tokens_in(self, text: str) -> list[str]:
        return [self.literal(each) for each in dict.fromkeys(self._splitter.findall(text))]

    def text_without(self, markers: Iterable[str]) -> str:
        """A terminal. The parser goes by text, so it would take a marker that was spelled out."""
        banned = " | ".join(quoted(marker) for marker in markers if marker)
        return self.terminal(f"{_ANYTHING} & ~({_ANYTHING} ({banned}) {_ANYTHING})")

    def then(self, terminal: str, text: str, *, lazy: bool = False) -> str:
        """A terminal, and literal text that it must not run on into."""
        plain = self._splitter.split(text)[0]
        if not plain:
            return f"{terminal} {self.literal(text)}"
        joined = f"({terminal}) {quoted(plain)}"
        is_lazy = lazy and plain == text
        first = self.rule(joined, options="[lazy]") if is_lazy else self.terminal(joined)
        return f"{first} {self.literal(text[len(plain) :])}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"
