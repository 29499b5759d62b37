"""Turns tokens into text as they arrive."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

# Enough of the prompt for a decoder to know whether the first token starts with a space.
_PROMPT_CONTEXT_TOKENS = 4
_REPLACEMENT = "\ufffd"


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer | None, prompt: Sequence[int], skip_special_tokens: bool = True
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._pending: list[int] = []  # Tokens whose text is not out yet.
        context = list(prompt[-_PROMPT_CONTEXT_TOKENS:])
        if tokenizer is None or tokenizer.decode(context).endswith(_REPLACEMENT):
            context = []  # The stream would take the broken character for new text, and repeat all.
        self._stream = DecodeStream(context, skip_special_tokens)

    def add(self, token: int) -> str:
        """The text that this token completes."""
        if self._tokenizer is None:
            return ""
        self._pending.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers raises nothing narrower.
            # With byte fallback, an invalid byte can spoil text that is already out.
            self._stream = DecodeStream([token], self._skip_special_tokens)
            return self.flush()
        if text is not None:
            self._pending.clear()
        return text or ""

    def flush(self) -> str:
        """What is left at the end, with U+FFFD for an unfinished character."""
        pending, self._pending = self._pending, []
        return str(self._tokenizer.decode(pending)) if self._tokenizer else ""
