"""Turns prompts into tokens, and tokens into text as they arrive."""

import logging
from collections.abc import Sequence
from typing import Any

from llguidance import LLTokenizer
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from transformers.utils.chat_template_utils import render_jinja_template

from draftwire.v1 import gateway_pb2, target_pb2
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.chat import check_chat, template_inputs
from draftwire_gateway.outputs import tool_calls

logger = logging.getLogger(__name__)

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


class TextCodec:
    """The target's tokenizer and chat template. Without them only token ids are served."""

    def __init__(self, config: target_pb2.TextConfig, max_model_len: int, vocab_size: int) -> None:
        self._chat_template = config.chat_template
        self._special_tokens = dict(config.special_tokens)
        self._max_model_len = max_model_len
        self._tokenizer: Tokenizer | None = None
        self._longest_token = 0
        self.vocabulary: LLTokenizer | None = None  # Each token's bytes, for grammars.
        self.special_tool_markers: dict[int, str] = {}  # The detokenizer would skip these.
        if config.tokenizer_json:
            self._tokenizer = Tokenizer.from_str(config.tokenizer_json)
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
            self._longest_token = max(map(len, self._tokenizer.get_vocab()))
            self.vocabulary = _read_vocabulary(config, self._tokenizer, vocab_size)
            self.special_tool_markers = {
                token: added.content
                for token, added in self._tokenizer.get_added_tokens_decoder().items()
                if added.special and added.content in (tool_calls.OPEN, tool_calls.CLOSE)
            }

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def has_chat_template(self) -> bool:
        return bool(self._chat_template)

    def detokenizer(self, prompt: Sequence[int], skip_special_tokens: bool = True) -> Detokenizer:
        return Detokenizer(self._tokenizer, prompt, skip_special_tokens)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens included. Empty without a tokenizer."""
        if self._tokenizer is None:
            return ""
        return str(self._tokenizer.decode_batch([list(token_ids)], skip_special_tokens=False)[0])

    def token_bytes(self, token: int) -> bytes:
        if self.vocabulary is None:
            return self.decode([token]).encode()
        # llguidance marks special tokens with this byte, and strips it from the real one too.
        return self.vocabulary.decode_bytes([token]) or b"\xff"

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if self._tokenizer is None:
            raise InvalidRequest("this model has no tokenizer; send token ids")
        if len(text) > self._max_model_len * self._longest_token:
            raise InvalidRequest(
                f"a prompt of {len(text)} characters cannot fit the context of "
                f"{self._max_model_len} tokens"
            )
        # Unlike `encode`, this lets go of the GIL, so other requests' rounds go on.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def encode_chat(self, chat: gateway_pb2.Chat) -> list[int]:
        if not self._chat_template:
            raise InvalidRequest("this model has no chat template; send text or token ids")
        check_chat(chat)
        if chat.tools and tool_calls.OPEN not in self._chat_template:
            raise InvalidRequest(f"tools need a chat template that writes {tool_calls.OPEN} tags")
        inputs: dict[str, Any] = self._special_tokens | template_inputs(chat)
        try:
            rendered = render_jinja_template(chat_template=self._chat_template, **inputs)
            rendered[0][0].encode()  # An escape in JSON text can make half a surrogate pair.
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequest(f"the chat template refused the messages: {error}") from error
        return self.encode(rendered[0][0], add_special_tokens=False)


def _read_vocabulary(
    config: target_pb2.TextConfig, tokenizer: Tokenizer, vocab_size: int
) -> LLTokenizer | None:
    size = max(vocab_size, tokenizer.get_vocab_size())
    try:
        return LLTokenizer(config.tokenizer_json, size, list(config.eos_token_ids))
    except ValueError as error:
        logger.warning("structured output is off, as llguidance refuses the tokenizer: %s", error)
        return None
