"""Validates a request once, at the edge, into a frozen type."""

import secrets
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from draftwire.sampling import MAX_TOP_LOGPROBS, Adjustment, SamplingOptions
from draftwire.tree import MAX_DRAFT_NODES
from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import InvalidRequest, OtherNumerics
from draftwire_gateway.inputs.chat import encode_chat, may_call_tools
from draftwire_gateway.inputs.grammar import needs_grammar
from draftwire_gateway.request import Request
from draftwire_gateway.served_model import ServedModel

MAX_REQUEST_BYTES = 4 << 20
MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024


def validate(
    message: gateway_pb2.GenerateRequest, model: ServedModel, earlier: Collection[int] = ()
) -> Request:
    """Tokenizes last, since that is the costly part.

    `earlier` has the tokens of a conversation that the prompt continues.
    """
    _check_counts(message)
    _check_stops(message, model)
    stop_token_ids = frozenset(message.stop_token_ids)
    if not message.ignore_eos:
        stop_token_ids |= model.eos_token_ids
    sampling, adjustment = _sampling(message, model)
    if needs_grammar(message) and (message.ignore_eos or message.min_tokens):
        raise InvalidRequest("ignore_eos and min_tokens cannot go with structured output")
    if message.min_tokens and len(stop_token_ids) >= model.info.vocab_size:
        raise InvalidRequest("min_tokens needs at least one token that is not a stop token")
    if message.HasField("resume"):
        _check_resume(message, model)

    prompt = _prompt(message, model, earlier)
    room = model.info.max_model_len - len(prompt)
    adjustment = replace(
        adjustment,
        prompt_length=len(prompt),
        banned_token_ids=tuple(stop_token_ids) if message.min_tokens else (),
        banned_until=len(prompt) + min(message.min_tokens, room),
    )
    return Request(
        prompt=prompt,
        sampling=replace(sampling, adjustment=adjustment),
        max_tokens=min(_given(message, "max_tokens", room), room),
        stop_strings=tuple(message.stop),
        stop_token_ids=stop_token_ids,
        min_tokens=message.min_tokens,
        choices=_given(message, "n", 1),
        logprobs=_given(message, "logprobs", None),
        echo=message.echo,
        parses_tool_calls=may_call_tools(message.chat),
        single_tool_call=message.chat.single_tool_call,
        max_draft_nodes=_given(message, "num_speculative_tokens", MAX_DRAFT_NODES),
        resumed_answers=tuple(tuple(each.ids) for each in message.resume.answers),
    )


def _given(message: gateway_pb2.GenerateRequest, name: Any, default: Any) -> Any:
    return getattr(message, name) if message.HasField(name) else default


def _check_counts(message: gateway_pb2.GenerateRequest) -> None:
    if _given(message, "max_tokens", 1) == 0 and not message.echo:
        raise InvalidRequest("max_tokens must be at least 1")
    if message.min_tokens > _given(message, "max_tokens", message.min_tokens):
        raise InvalidRequest(f"min_tokens is {message.min_tokens}, which is above max_tokens")
    if not 1 <= _given(message, "n", 1) <= MAX_CHOICES:
        raise InvalidRequest(f"n must be from 1 to {MAX_CHOICES}, not {message.n}")
    if message.logprobs > MAX_TOP_LOGPROBS:
        raise InvalidRequest(
            f"logprobs can list {MAX_TOP_LOGPROBS} top tokens, not {message.logprobs}"
        )


def _check_resume(message: gateway_pb2.GenerateRequest, model: ServedModel) -> None:
    resume, served = message.resume, model.info.numerics_id
    if not (message.HasField("seed") and resume.numerics_id):
        raise InvalidRequest("resume needs the seed and the numerics id that Start gave")
    if resume.numerics_id != served:
        raise OtherNumerics(
            f"the stream began with numerics id {resume.numerics_id[:64]!r}, but this gateway "
            f"serves {served!r}, so it cannot go on with the same text"
        )
    if len(resume.answers) > _given(message, "n", 1):
        raise InvalidRequest(f"resume has {len(resume.answers)} answers, which is more than n")
    if message.echo and any(each.ids for each in resume.answers):
        raise InvalidRequest("echo comes before any token, so it cannot go with resumed tokens")
    for answer in resume.answers:
        _check_vocabulary("resumed token", answer.ids, model)


def _sampling(
    message: gateway_pb2.GenerateRequest, model: ServedModel
) -> tuple[SamplingOptions, Adjustment]:
    _check_vocabulary("logit_bias token", message.logit_bias, model)
    defaults = model.default_sampling
    names = ("temperature", "top_k", "top_p", "min_p")
    given = {name: _given(message, name, getattr(defaults, name)) for name in names}
    # 53 bits, so that a drawn seed survives a trip through JSON.
    seed = _given(message, "seed", secrets.randbits(53))
    repetition = (defaults.adjustment or Adjustment()).repetition_penalty
    try:
        return SamplingOptions(**given, seed=seed), Adjustment(
            logit_bias=dict(message.logit_bias),
            repetition_penalty=_given(message, "repetition_penalty", repetition),
            frequency_penalty=message.frequency_penalty,
            presence_penalty=message.presence_penalty,
        )
    except ValueError as error:
        raise InvalidRequest(str(error)) from error


def _check_stops(message: gateway_pb2.GenerateRequest, model: ServedModel) -> None:
    _check_count("stop strings", message.stop, MAX_STOP_STRINGS)
    if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in message.stop):
        raise InvalidRequest(f"a stop string must have 1 to {MAX_STOP_LENGTH} characters")
    if message.stop and not model.codec.tokenizer:
        raise InvalidRequest("this model has no tokenizer, so it cannot stop at strings")
    _check_count("stop tokens", message.stop_token_ids, MAX_STOP_TOKENS)
    _check_vocabulary("stop token", message.stop_token_ids, model)


def _prompt(
    message: gateway_pb2.GenerateRequest, model: ServedModel, earlier: Collection[int]
) -> tuple[int, ...]:
    token_ids: Collection[int]
    match message.WhichOneof("prompt"):
        case _ if message.resume.prompt_token_ids:
            earlier, token_ids = (), message.resume.prompt_token_ids
        case "text":
            token_ids = model.codec.encode(message.text, add_special_tokens=not earlier)
        case "token_ids":
            token_ids = message.token_ids.ids
        case "chat":
            token_ids = encode_chat(message.chat, model.codec)
        case _:
            raise InvalidRequest("a request needs a prompt: text, token_ids or chat")
    if not (length := len(earlier) + len(token_ids)):
        raise InvalidRequest("the prompt is empty")
    if length > model.info.max_model_len:
        raise InvalidRequest(
            f"the prompt has {length} tokens; the context holds {model.info.max_model_len}"
        )
    _check_vocabulary("prompt token", token_ids, model)
    return (*earlier, *token_ids)


def _check_count(what: str, items: Collection[object], limit: int) -> None:
    if len(items) > limit:
        raise InvalidRequest(f"a request may have {limit} {what}, not {len(items)}")


def _check_vocabulary(what: str, token_ids: Collection[int], model: ServedModel) -> None:
    if (highest := max(token_ids, default=0)) >= model.info.vocab_size:
        raise InvalidRequest(
            f"{what} {highest} is outside the vocabulary of {model.info.vocab_size}"
        )
