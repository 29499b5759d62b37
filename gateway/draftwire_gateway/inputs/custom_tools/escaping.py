"""Rewrites a regex so that it matches the same texts as they stand within a JSON string."""

import json
import re
from collections.abc import Iterator
from functools import cache, lru_cache

from llguidance import LLMatcher, LLTokenizer

_ESCAPED = [*map(chr, range(32)), '"', "\\"]
_UNESCAPED = r'[^"\\\x00-\x1f]'
_PIECE = re.compile(
    r"(?P<group>\((?:\?P?<\w+>|\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?[:)])?)"
    r"|(?P<operator>[)|*+?^$]|\{[0-9, ]*\}|\\[AzbB])"
    r"|\\(?:[pPxuU]\{[^}]*\}|x..|u....|U.{8}|[pP].|.)|.",
    re.DOTALL,
)
_IN_CLASS = re.compile(r"\[\^?\]?|\\.|.", re.DOTALL)


def within_json(pattern: str) -> str:
    """Replaces each piece that matches one character. Raises ValueError."""
    parts: list[str] = []
    dot_matches_all = [False]  # For each open group.
    for match, piece in _pieces(pattern):
        if match["group"]:
            on, off = match["on"] or "", match["off"] or ""
            if "x" in on:
                raise ValueError("a regex cannot have the flag x")
            matches_all = "s" in on or (dot_matches_all[-1] and "s" not in off)
            if piece.endswith(")"):  # It sets flags for the rest of the open group.
                dot_matches_all.pop()
            dot_matches_all.append(matches_all)
        elif piece == ")":
            dot_matches_all.pop()
            if not dot_matches_all:
                raise ValueError("a regex closes a group that it did not open")
        elif piece == ".":
            piece = _character(r"[\s\S]" if dot_matches_all[-1] else r"[^\n]")
        elif not (match["operator"] or piece.isalnum()):
            piece = _character(piece)
        parts.append(piece)
    return "".join(parts)


def _pieces(pattern: str) -> Iterator[tuple[re.Match[str], str]]:
    position = 0
    while match := _PIECE.match(pattern, position):
        end = _end_of_class(pattern, position) if match[0] == "[" else match.end()
        yield match, pattern[position:end]
        position = end


def _end_of_class(pattern: str, start: int) -> int:
    depth = 0  # Rust's classes nest.
    for match in _IN_CLASS.finditer(pattern, start):
        depth += match[0].startswith("[") - (match[0] == "]")
        if not depth:
            return match.end()
    raise ValueError("a regex leaves a class open")


@lru_cache(maxsize=4096)
def _character(piece: str) -> str:
    """llguidance says which of the characters that JSON escapes the piece matches."""
    matcher = LLMatcher(_bytes(), f"start: /{piece}|a/", log_level=0)
    mask = int.from_bytes(matcher.compute_bitmask(), "little")
    if matcher.is_error():
        raise ValueError(f"a regex cannot have {piece[:40]}")
    escapes = [json.dumps(each)[1:-1] for each in _ESCAPED if mask >> ord(each) & 1]
    if not escapes:
        return piece
    plain = f"[{piece}&&{_UNESCAPED}]|" if piece[0] in "[\\" else ""
    return f"(?:{plain}(?-i:{'|'.join(map(re.escape, escapes))}))"


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
