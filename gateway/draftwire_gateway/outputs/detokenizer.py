"""Turns tokens into text as they arrive, so that it continues the prompt's text."""

import codecs
import re
from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_REPLACEMENT = "\ufffd"
# How far back in the prompt to look for a token that has text.
_MAX_CONTEXT_TOKENS = 64
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
# A byte-level vocabulary spells printable bytes as themselves, and the rest from U+0100 on.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_BYTE_OF = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}


class Detokenizer:
    """The tokenizer decodes tokens of whole characters, and Python's UTF-8 decoder the others.

    The tokenizer's own stream would decode a run of broken characters again for each new token.
    """

    def __init__(
        self, tokenizer: Tokenizer | None, prompt: Sequence[int], skip_special_tokens: bool = True
    ) -> None:
        self._tokenizer, self._skips = tokenizer, skip_special_tokens
        self._utf8: codecs.IncrementalDecoder | None = None  # While within broken characters.
        # A decoder strips the first token's leading space, so it must see that text came before.
        context: Sequence[int] = ()
        if tokenizer:
            last = reversed(prompt[-_MAX_CONTEXT_TOKENS:])
            token = next((t for t in last if not _is_skipped(tokenizer, t, self._skips)), None)
            if token is not None and _broken_bytes(tokenizer, token) is None:
                context = [token]
            elif token is not None or len(prompt) > _MAX_CONTEXT_TOKENS:
                context = _some_text(tokenizer)
        self._stream = DecodeStream(list(context), skip_special_tokens)

    def add(self, token: int) -> str:
        """The text that this token completes."""
        if (tokenizer := self._tokenizer) is None or _is_skipped(tokenizer, token, self._skips):
            return ""
        if (raw := _broken_bytes(tokenizer, token)) is None:
            before = self.flush() if self._utf8 else ""
            return before + (self._stream.step(tokenizer, token) or "")
        if not self._utf8:
            # Byte fallback gives U+FFFD for each byte of a broken character, and not just one.
            is_byte = _BYTE_TOKEN.fullmatch(tokenizer.id_to_token(token) or "")
            errors = "surrogateescape" if is_byte else "replace"
            self._utf8 = codecs.getincrementaldecoder("utf-8")(errors)
            self._stream = DecodeStream(list(_some_text(tokenizer)), self._skips)
        return _ESCAPED_BYTE.sub(_REPLACEMENT, self._utf8.decode(raw))

    def flush(self) -> str:
        """U+FFFD for an unfinished character."""
        utf8, self._utf8 = self._utf8, None
        return _ESCAPED_BYTE.sub(_REPLACEMENT, utf8.decode(b"", final=True)) if utf8 else ""


@lru_cache(maxsize=8)
def _some_text(tokenizer: Tokenizer) -> Sequence[int]:
    """A token of whole characters."""
    ids = range(tokenizer.get_vocab_size())
    return next(([t] for t in ids if tokenizer.decode([t]).isalnum()), [])


@lru_cache(maxsize=1 << 16)
def _is_skipped(tokenizer: Tokenizer, token: int, skip_special_tokens: bool) -> bool:
    """A special token, or an id that only pads the model's vocabulary."""
    before = list(_some_text(tokenizer))
    return bool(tokenizer.decode([*before, token], skip_special_tokens) == tokenizer.decode(before))


@lru_cache(maxsize=1 << 16)
def _broken_bytes(tokenizer: Tokenizer, token: int) -> bytes | None:
    """The token's bytes, if its own text has U+FFFD."""
    before = list(_some_text(tokenizer))
    text = tokenizer.decode([*before, token], False)[len(tokenizer.decode(before)) :]
    if _REPLACEMENT not in text:
        return None
    if byte := _BYTE_TOKEN.fullmatch(piece := tokenizer.id_to_token(token) or ""):
        return bytes.fromhex(byte[1])
    return bytes(map(_BYTE_OF.__getitem__, piece)) if {*piece} <= _BYTE_OF.keys() else text.encode()
