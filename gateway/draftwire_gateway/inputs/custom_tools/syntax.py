"""Reads a grammar in the part of Lark's syntax that OpenAI's custom tools take."""

import json
import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Regex:
    pattern: str  # In Rust's syntax, with its slashes escaped.


@dataclass(frozen=True)
class Name:
    name: str


@dataclass(frozen=True)
class Series:
    items: tuple["Expression", ...] = ()


@dataclass(frozen=True)
class Either:
    options: tuple["Expression", ...] = ()


@dataclass(frozen=True)
class Repeat:
    item: "Expression"
    least: int = 0
    most: int | None = None


Expression = Regex | Name | Series | Either | Repeat


@dataclass
class Grammar:
    definitions: dict[str, Expression] = field(default_factory=dict)  # Of rules and terminals.
    ignored: list[Expression] = field(default_factory=list)


_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = r"(?:[eE][+-]?[0-9]+)"
_FLOAT = rf"(?:[0-9]+{_EXPONENT}|{_DECIMAL}{_EXPONENT}?)"
# The terminals of `%import common`.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": r"\/\/.*",
    "C_COMMENT": r"\/\*(?:[^*]|\*+[^*\/])*\*+\/",
    "SQL_COMMENT": "--.*",
}
_TOKEN = re.compile(
    r"(?P<blank>[ \t\r\ufeff]++|(?:#|//).*+)"
    r'|"(?:[^"\\\n]|\\.)*+"(?:i\b)?|/(?:[^/\\]|\\.)++/[imsux]*+'
    r"|%?[A-Za-z_]\w*+(?:-\w++)*+|[0-9]++|->|\.\.|(?s:.)"
)
_NAME = re.compile(r"[A-Za-z_]")
_ENDS = ("|", ")", "]", "->", "\n", "")
_REPEATS = {"?": (0, 1), "*": (0, None), "+": (1, None)}


def read_grammar(source: str) -> Grammar:
    """Raises ValueError."""
    return _Reader(source).read()


def is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


class _Reader:
    def __init__(self, source: str) -> None:
        tokens: list[str] = []
        for match in _TOKEN.finditer(source):
            while match[0] == "|" and tokens and tokens[-1] == "\n":  # The rule goes on.
                tokens.pop()
            if not match["blank"]:
                tokens.append(match[0])
        self._unread, self._grammar = ["", "\n", *reversed(tokens)], Grammar()

    def read(self) -> Grammar:
        while self._unread[-1]:
            if self._takes("%ignore"):
                self._grammar.ignored.append(self._either())
            elif self._takes("%import"):
                self._import()
            elif self._unread[-1] != "\n":
                self._takes("!")  # These two only shape Lark's parse tree.
                self._takes("?")
                name = self._name()
                self._expect(":")
                self._define(name, self._either())
            self._expect("\n")
        return self._grammar

    def _import(self) -> None:
        self._expect("common")
        if self._takes("("):
            names = [self._name()]
            while self._takes(","):
                names.append(self._name())
            self._expect(")")
        else:
            self._expect(".")
            names = [self._name()]
        for name in names:
            if name not in _COMMON:
                raise ValueError(f"common has no {name}")
            self._define(self._name() if self._takes("->") else name, Regex(_COMMON[name]))

    def _define(self, name: str, expression: Expression) -> None:
        if self._grammar.definitions.setdefault(name, expression) != expression:
            raise ValueError(f"{name} is defined twice")

    def _either(self) -> Expression:
        options = [self._series()]
        while self._takes("|"):
            options.append(self._series())
        return options[0] if len(options) == 1 else Either(tuple(options))

    def _series(self) -> Expression:
        items = []
        while self._unread[-1] not in _ENDS:
            items.append(self._repeated(self._atom()))
        if self._takes("->"):
            self._name()
        return items[0] if len(items) == 1 else Series(tuple(items))

    def _repeated(self, item: Expression) -> Expression:
        if self._unread[-1] in _REPEATS:
            return Repeat(item, *_REPEATS[self._unread.pop()])
        if self._takes("~"):
            least = self._number()
            return Repeat(item, least, self._number() if self._takes("..") else least)
        if not self._takes("{"):
            return item
        least = 0 if self._unread[-1] == "," else self._number()
        most: int | None = least
        if self._takes(","):
            most = None if self._unread[-1] == "}" else self._number()
        self._expect("}")
        return Repeat(item, least, most)

    def _atom(self) -> Expression:
        for opening, closing in ("()", "[]"):
            if self._takes(opening):
                inner = self._either()
                self._expect(closing)
                return inner if opening == "(" else Repeat(inner, 0, 1)
        token = self._unread[-1]
        if len(token) < 2 or token[0] not in '"/':
            return Name(self._name())
        body, _, flags = self._unread.pop()[1:].rpartition(token[0])
        if token[0] == '"':
            body = _string_as_regex(token)
            if self._takes(".."):
                body = f"[{body}-{_string_as_regex(self._unread.pop())}]"
        return Regex(f"(?{flags}:{body})")

    def _name(self) -> str:
        if not _NAME.match(self._unread[-1]):
            raise self._unexpected("a name, a string or a regex")
        return self._unread.pop()

    def _number(self) -> int:
        if not self._unread[-1].isdecimal():
            raise self._unexpected("a number")
        return int(self._unread.pop())

    def _takes(self, token: str) -> bool:
        return self._unread[-1] == token and bool(self._unread.pop())

    def _expect(self, token: str) -> None:
        if not self._takes(token):
            raise self._unexpected(repr(token))

    def _unexpected(self, expected: str) -> ValueError:
        return ValueError(f"it has {self._unread[-1][:40]!r} where it needs {expected}")


def _string_as_regex(token: str) -> str:
    written = re.sub(r"\\(x|.)", lambda m: r"\u00" if m[1] == "x" else m[0], token.rstrip("i"))
    text = json.loads(written, strict=False)
    return "".join(each if each.isalnum() else rf"\x{{{ord(each):x}}}" for each in text)
