"""The target's tokenizer and chat template, as the gateway got them in the handshake."""

import logging
from collections.abc import Sequence

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from draftwire.v1 import target_pb2
from draftwire_gateway.errors import InvalidRequest, PromptTooLong

logger = logging.getLogger(__name__)


class TextCodec:
    """Without a tokenizer, only token ids are served."""

    def __init__(self, config: target_pb2.TextConfig, max_model_len: int, vocab_size: int) -> None:
        self.chat_template = config.chat_template
        self.tool_use_template = config.tool_use_template or config.chat_template
        self.template_tokens = dict(config.special_tokens)
        self._max_model_len = max_model_len
        self.tokenizer: Tokenizer | None = None
        self._longest_token = 0
        self.vocabulary: LLTokenizer | None = None  # Grammars need each token's bytes.
        self.special_tokens: dict[int, str] = {}  # The detokenizer skips these.
        if config.tokenizer_json:
            self.tokenizer = Tokenizer.from_str(config.tokenizer_json)
            self.tokenizer.no_truncation()
            self.tokenizer.no_padding()
            self._longest_token = max(map(len, self.tokenizer.get_vocab()))
            self.vocabulary = _read_vocabulary(config, self.tokenizer, vocab_size)
            self.special_tokens = {
                token: added.content
                for token, added in self.tokenizer.get_added_tokens_decoder().items()
                if added.special
            }

    def decode(self, token_ids: Sequence[int]) -> str:
        """Keeps special tokens. Returns an empty string if there is no tokenizer."""
        if self.tokenizer is None:
            return ""
        return str(self.tokenizer.decode_batch([list(token_ids)], skip_special_tokens=False)[0])

    def added_tokens_in(self, text: str) -> dict[str, int]:
        added = self.tokenizer.get_added_tokens_decoder() if self.tokenizer else {}
        return {each.content: token for token, each in added.items() if each.content in text}

    def token_bytes(self, token: int) -> bytes:
        if self.vocabulary is None:
            return self.decode([token]).encode()
        # llguidance marks special tokens with this byte, and strips it from the real one too.
        return self.vocabulary.decode_bytes([token]) or b"\xff"

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if self.tokenizer is None:
            raise InvalidRequest("this model has no tokenizer; send token ids")
        if len(text) > self._max_model_len * self._longest_token:
            raise PromptTooLong(self._max_model_len, f"the prompt has {len(text)} characters")
        # Unlike `encode`, this lets go of the GIL, so other requests' rounds go on.
        [encoding] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_what_fits(self, text: str) -> list[int]:
        """The text's first tokens, as many as the context holds, with no special token added."""
        start = text[: self._max_model_len * self._longest_token]
        return self.encode(start, add_special_tokens=False)[: self._max_model_len]


def _read_vocabulary(
    config: target_pb2.TextConfig, tokenizer: Tokenizer, vocab_size: int
) -> LLTokenizer | None:
    size = max(vocab_size, tokenizer.get_vocab_size())
    try:
        return LLTokenizer(config.tokenizer_json, size, list(config.eos_token_ids))
    except ValueError as error:
        logger.warning("structured output is off, as llguidance refuses the tokenizer: %s", error)
        return None
