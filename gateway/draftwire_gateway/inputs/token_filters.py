"""Adds a request's `bad_words` and `allowed_token_ids` to its adjustment of the logits."""

import math
from collections.abc import Collection
from dataclasses import replace

from draftwire.sampling import LogitsAdjustment, SequenceBias
from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.tokenizer import TextCodec

# The target compares every word of several tokens with the end of every row's sequence.
MAX_BAD_WORDS = 256
MAX_BAD_WORD_LENGTH = 256


def filter_tokens(
    adjustment: LogitsAdjustment, message: gateway_pb2.GenerateRequest, codec: TextCodec
) -> LogitsAdjustment:
    """Call it last, since it checks that some token is left to start the answer."""
    if not (message.bad_words or message.allowed_token_ids):
        return adjustment
    words = _tokenize(message.bad_words, codec)
    suppressed = {*adjustment.suppressed_token_ids, *(word[0] for word in words if len(word) == 1)}
    allowed = set(message.allowed_token_ids)
    if allowed and allowed <= suppressed.union(adjustment.banned_token_ids):
        raise InvalidRequest.of(
            "allowed_token_ids",
            "allowed_token_ids has no token that bad_words, min_tokens and the model's "
            "generation config allow",
        )
    bans = (SequenceBias(word, -math.inf) for word in words if len(word) > 1)
    try:
        return replace(
            adjustment,
            suppressed_token_ids=tuple(sorted(suppressed)),
            sequence_biases=(*adjustment.sequence_biases, *bans),
            allowed_token_ids=tuple(sorted(allowed)),
        )
    except ValueError as error:  # The model's own bans count towards the limits.
        raise InvalidRequest.of("bad_words", str(error)) from error


def _tokenize(words: Collection[str], codec: TextCodec) -> list[tuple[int, ...]]:
    """A word has other tokens after a space, so both forms are banned."""
    if len(words) > MAX_BAD_WORDS or not all(0 < len(w) <= MAX_BAD_WORD_LENGTH for w in words):
        raise InvalidRequest.of(
            "bad_words",
            f"bad_words may have {MAX_BAD_WORDS} words of 1 to {MAX_BAD_WORD_LENGTH} characters",
        )
    if words and not codec.tokenizer:
        raise InvalidRequest.of("bad_words", "bad_words needs a model with a tokenizer")
    forms = {space + (word.lstrip(" ") or word) for word in words for space in ("", " ")}
    return sorted({tuple(codec.encode(form, add_special_tokens=False)) for form in forms})
