"""Validates a request once, at the edge, into a frozen type."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, replace

from draftwire.sampling import SamplingOptions
from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.served_model import ServedModel

MAX_REQUEST_BYTES = 4 << 20
MAX_CHAT_MESSAGES = 4096
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    sampling: SamplingOptions
    max_tokens: int  # Already cut to what the context has room for, so it may be zero.
    stop_strings: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()


def validate(message: gateway_pb2.GenerateRequest, model: ServedModel) -> Request:
    """Tokenizes last, since that is the only costly part. Call it off the event loop."""
    sampling = _sampling(message, model.default_sampling)
    _check_stops(message, model)
    if message.HasField("max_tokens") and not message.max_tokens:
        raise InvalidRequest("max_tokens must be at least 1")
    prompt = _prompt(message, model)
    room = model.info.max_model_len - len(prompt)
    return Request(
        prompt=prompt,
        sampling=sampling,
        max_tokens=min(message.max_tokens or room, room),
        stop_strings=tuple(message.stop),
        stop_token_ids=model.eos_token_ids.union(message.stop_token_ids),
    )


def _sampling(message: gateway_pb2.GenerateRequest, defaults: SamplingOptions) -> SamplingOptions:
    names = ("temperature", "top_k", "top_p", "seed")
    given = {name: getattr(message, name) for name in names if message.HasField(name)}
    # 53 bits, so that a drawn seed survives a trip through JSON.
    given.setdefault("seed", secrets.randbits(53))
    try:
        return replace(defaults, **given)
    except ValueError as error:
        raise InvalidRequest(str(error)) from error


def _check_stops(message: gateway_pb2.GenerateRequest, model: ServedModel) -> None:
    _check_count("stop strings", message.stop, MAX_STOP_STRINGS)
    if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in message.stop):
        raise InvalidRequest(f"a stop string must have 1 to {MAX_STOP_LENGTH} characters")
    if message.stop and not model.codec.has_tokenizer:
        raise InvalidRequest("this model has no tokenizer, so it cannot stop at strings")
    _check_count("stop tokens", message.stop_token_ids, MAX_STOP_TOKENS)
    _check_vocabulary("stop token", message.stop_token_ids, model)


def _prompt(message: gateway_pb2.GenerateRequest, model: ServedModel) -> tuple[int, ...]:
    token_ids: Collection[int]
    match message.WhichOneof("prompt"):
        case "text":
            token_ids = model.codec.encode(message.text)
        case "token_ids":
            token_ids = message.token_ids.ids
        case "chat":
            _check_chat(message.chat)
            token_ids = model.codec.encode_chat(message.chat)
        case _:
            raise InvalidRequest("a request needs a prompt: text, token_ids or chat")
    if not token_ids:
        raise InvalidRequest("the prompt is empty")
    if len(token_ids) > model.info.max_model_len:
        raise InvalidRequest(
            f"the prompt has {len(token_ids)} tokens; the context holds {model.info.max_model_len}"
        )
    _check_vocabulary("prompt token", token_ids, model)
    return tuple(token_ids)


def _check_chat(chat: gateway_pb2.Chat) -> None:
    _check_count("chat messages", chat.messages, MAX_CHAT_MESSAGES)
    if not chat.messages or not all(turn.role for turn in chat.messages):
        raise InvalidRequest("a chat needs at least one message, and each message a role")


def _check_count(what: str, items: Collection[object], limit: int) -> None:
    if len(items) > limit:
        raise InvalidRequest(f"a request may have {limit} {what}, not {len(items)}")


def _check_vocabulary(what: str, token_ids: Collection[int], model: ServedModel) -> None:
    if (highest := max(token_ids, default=0)) >= model.info.vocab_size:
        raise InvalidRequest(
            f"{what} {highest} is outside the vocabulary of {model.info.vocab_size}"
        )
