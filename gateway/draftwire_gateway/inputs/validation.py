"""Validates a request once, at the edge, into a frozen type."""

import hashlib
import secrets
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, cast

from draftwire.sampling import MAX_TOP_LOGPROBS, LogitsAdjustment, OptionError, SamplingOptions
from draftwire.tree import MAX_DRAFT_NODES
from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import InvalidRequest, PromptTooLong
from draftwire_gateway.inputs.chat import encode_chat, must_call_tools, thinking_token_budget
from draftwire_gateway.inputs.grammar import has_structure, needs_grammar
from draftwire_gateway.inputs.parsing import plan_parsing
from draftwire_gateway.inputs.token_filters import filter_tokens
from draftwire_gateway.request import Request
from draftwire_gateway.served_model import ServedModel

MAX_REQUEST_BYTES = 4 << 20
MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_SALT_BYTES = 256
MAX_PREDICTION_BYTES = 1 << 20
# A logprob takes about 30 bytes of JSON.
MAX_REPLY_LOGPROBS = 1 << 22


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
        raise InvalidRequest.of(
            "ignore_eos" if message.ignore_eos else "min_tokens",
            "ignore_eos and min_tokens cannot go with structured output",
        )
    if message.min_tokens and len(stop_token_ids) >= model.info.vocab_size:
        raise InvalidRequest.of(
            "min_tokens", "min_tokens needs at least one token that is not a stop token"
        )
    if message.HasField("resume"):
        _check_resume(message, model)

    prompt = _prompt(message, model, earlier)
    room = model.info.max_model_len - len(prompt)
    room = min(room, model.info.max_output_tokens or room)
    banned, least = _early_bans(message, model, stop_token_ids, len(prompt))
    adjustment = replace(
        adjustment,
        prompt_length=len(prompt),
        banned_token_ids=tuple(banned) if least else (),
        banned_until=len(prompt) + min(least, room),
    )
    adjustment = filter_tokens(adjustment, message, model.codec)
    stop_strings = _stop_strings(message, model)
    skips, salt = _given(message, "skip_special_tokens", True), message.cache_salt.encode()
    only_prefills = _given(message, "max_tokens", 1) == 0 and not _echoes(message)
    return Request(
        prompt=prompt,
        sampling=replace(sampling, adjustment=adjustment),
        max_tokens=min(room, 1) if only_prefills else _max_tokens(message, len(prompt), room),
        only_prefills=only_prefills,
        stop_strings=stop_strings,
        named_stops=frozenset(message.stop),
        stop_token_ids=stop_token_ids,
        min_tokens=message.min_tokens,
        choices=_given(message, "n", 1),
        logprobs=_given(message, "logprobs", None),
        echo=_echoes(message),
        prompt_logprobs=_prompt_logprobs(message),
        skip_special_tokens=skips,
        keeps_stop=message.include_stop_str_in_output,
        hidden_stops=_special_tokens_in(stop_strings, model) if skips else None,
        cache_salt=salt and hashlib.sha256(salt).digest(),
        priority=message.priority,
        parsing=plan_parsing(message, model, prompt),
        thinking_token_budget=thinking_token_budget(message.chat),
        max_draft_nodes=_given(message, "num_speculative_tokens", MAX_DRAFT_NODES),
        prediction=_prediction(message.prediction, model),
        resumed_answers=tuple(tuple(each.ids) for each in message.resume.answers),
    )


def count_logprobs(message: gateway_pb2.GenerateRequest, prompt_tokens: int, tokens: int) -> int:
    """Counts them for answers of `tokens` tokens. Over HTTP each choice repeats the prompt's."""
    counts = (_prompt_logprobs(message), prompt_tokens), (_given(message, "logprobs", None), tokens)
    return (message.n or 1) * sum((1 + top) * count for top, count in counts if top is not None)


def check_reply_size(logprobs: int) -> None:
    if logprobs > MAX_REPLY_LOGPROBS:
        raise InvalidRequest.of(
            "logprobs",
            f"logprobs would number up to {logprobs}, and a reply may have {MAX_REPLY_LOGPROBS}; "
            "ask for fewer choices, tokens or top tokens",
        )


def _max_tokens(message: gateway_pb2.GenerateRequest, prompt_tokens: int, room: int) -> int:
    """The default is lowered until the reply's logprobs are within their limit."""
    if message.HasField("logprobs") and not message.HasField("max_tokens"):
        spare = MAX_REPLY_LOGPROBS - count_logprobs(message, prompt_tokens, 0)
        room = min(room, max(spare // count_logprobs(message, 0, 1), 1))
    most: int = min(_given(message, "max_tokens", room), room)
    check_reply_size(count_logprobs(message, prompt_tokens, most))
    return most


def _early_bans(
    message: gateway_pb2.GenerateRequest,
    model: ServedModel,
    stop_token_ids: frozenset[int],
    prompt_tokens: int,
) -> tuple[frozenset[int], int]:
    """Returns the tokens that cannot end the answer early, and for how many tokens."""
    if message.min_tokens or _is_structured(message):
        return stop_token_ids, message.min_tokens
    return model.eos_token_ids, max(model.min_new_tokens, model.min_length - prompt_tokens)


def _stop_strings(message: gateway_pb2.GenerateRequest, model: ServedModel) -> tuple[str, ...]:
    """The model's own stop strings act as its EOS tokens do, so `ignore_eos` drops them."""
    own = () if message.ignore_eos or _is_structured(message) else model.stop_strings
    return (*message.stop, *own)


def _is_structured(message: gateway_pb2.GenerateRequest) -> bool:
    """Whether a grammar decides where the answer ends, and so the model's defaults do not."""
    return has_structure(message) or must_call_tools(message.chat)


def _echoes(message: gateway_pb2.GenerateRequest) -> bool:
    return message.echo or message.HasField("prompt_logprobs")


def _prompt_logprobs(message: gateway_pb2.GenerateRequest) -> int | None:
    with_echo = _given(message, "logprobs", None) if message.echo else None
    return cast(int | None, _given(message, "prompt_logprobs", with_echo))


def _special_tokens_in(stops: Iterable[str], model: ServedModel) -> dict[int, str]:
    tokenizer, special = model.codec.tokenizer, model.codec.special_tokens
    encodings = (
        tokenizer.encode_batch_fast([*stops], add_special_tokens=False)
        if tokenizer and stops
        else ()
    )
    found = {token: special[token] for each in encodings for token in each.ids if token in special}
    _check_count("stop", "special tokens in its stop strings", found, MAX_STOP_TOKENS)
    return found


def _given(message: gateway_pb2.GenerateRequest, name: Any, default: Any) -> Any:
    return getattr(message, name) if message.HasField(name) else default


def _check_counts(message: gateway_pb2.GenerateRequest) -> None:
    if message.min_tokens > _given(message, "max_tokens", message.min_tokens):
        raise InvalidRequest.of(
            "min_tokens", f"min_tokens is {message.min_tokens}, which is above max_tokens"
        )
    if not 1 <= _given(message, "n", 1) <= MAX_CHOICES:
        raise InvalidRequest.of("n", f"n must be from 1 to {MAX_CHOICES}, not {message.n}")
    for name in ("logprobs", "prompt_logprobs"):
        if (top := getattr(message, name)) > MAX_TOP_LOGPROBS:
            raise InvalidRequest.of(
                name, f"{name} can list {MAX_TOP_LOGPROBS} top tokens, not {top}"
            )
    if _given(message, "truncate_prompt_tokens", 1) == 0:
        raise InvalidRequest.of(
            "truncate_prompt_tokens", "truncate_prompt_tokens must be at least 1"
        )
    for name, limit in (("cache_salt", MAX_SALT_BYTES), ("prediction", MAX_PREDICTION_BYTES)):
        if (size := len(getattr(message, name).encode())) > limit:
            raise InvalidRequest.of(name, f"{name} may have {limit} bytes, not {size}")


def _check_resume(message: gateway_pb2.GenerateRequest, model: ServedModel) -> None:
    resume = message.resume
    if not (message.HasField("seed") and resume.numerics_id):
        raise InvalidRequest.of(
            "resume", "resume needs the seed and the numerics id that Start gave"
        )
    if len(resume.answers) > _given(message, "n", 1):
        raise InvalidRequest.of(
            "resume", f"resume has {len(resume.answers)} answers, which is more than n"
        )
    if _echoes(message) and any(each.ids for each in resume.answers):
        raise InvalidRequest.of(
            "echo", "echo comes before any token, so it cannot go with resumed tokens"
        )
    for answer in resume.answers:
        check_vocabulary("resume", "resumed token", answer.ids, model)


def _sampling(
    message: gateway_pb2.GenerateRequest, model: ServedModel
) -> tuple[SamplingOptions, LogitsAdjustment]:
    check_vocabulary("logit_bias", "logit_bias token", message.logit_bias, model)
    check_vocabulary("allowed_token_ids", "allowed token", message.allowed_token_ids, model)
    defaults = model.default_sampling
    names = ("temperature", "top_k", "top_p", "min_p")
    given = {name: _given(message, name, getattr(defaults, name)) for name in names}
    # A drawn seed has 53 bits, so that it survives a trip through JSON.
    seed = _given(message, "seed", secrets.randbits(53))
    own = defaults.adjustment or LogitsAdjustment()
    try:
        return SamplingOptions(**given, seed=seed), replace(
            own,
            logit_bias=dict(message.logit_bias),
            repetition_penalty=_given(message, "repetition_penalty", own.repetition_penalty),
            frequency_penalty=message.frequency_penalty,
            presence_penalty=message.presence_penalty,
        )
    except OptionError as error:
        raise InvalidRequest.of(error.option, str(error)) from error


def _check_stops(message: gateway_pb2.GenerateRequest, model: ServedModel) -> None:
    _check_count("stop", "stop strings", message.stop, MAX_STOP_STRINGS)
    if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in message.stop):
        raise InvalidRequest.of(
            "stop", f"a stop string must have 1 to {MAX_STOP_LENGTH} characters"
        )
    if message.stop and not model.codec.tokenizer:
        raise InvalidRequest.of("stop", "this model has no tokenizer, so it cannot stop at strings")
    _check_count("stop_token_ids", "stop tokens", message.stop_token_ids, MAX_STOP_TOKENS)
    check_vocabulary("stop_token_ids", "stop token", message.stop_token_ids, model)


def _prompt(
    message: gateway_pb2.GenerateRequest, model: ServedModel, earlier: Collection[int]
) -> tuple[int, ...]:
    token_ids: Collection[int]
    match message.WhichOneof("prompt"):
        case _ if message.resume.prompt_token_ids:
            earlier, token_ids = (), message.resume.prompt_token_ids
        case "text":
            adds = _given(message, "add_special_tokens", not earlier)
            token_ids = model.codec.encode(message.text, add_special_tokens=adds)
        case "token_ids":
            token_ids = message.token_ids.ids
        case "chat":
            schema = '{"type": "object"}' if message.json_object else message.json_schema
            token_ids = encode_chat(message.chat, model, message.add_special_tokens, schema)
        case _:
            raise InvalidRequest.of("prompt", "a request needs a prompt: text, token_ids or chat")
    prompt, limit = (*earlier, *token_ids), model.info.max_model_len
    answer = _given(message, "max_tokens", 1)
    if (kept := message.truncate_prompt_tokens) > limit:  # It then means as many as fit.
        if answer >= limit:
            raise PromptTooLong(limit, f"max_tokens is {answer}, which leaves none for the prompt")
        kept = limit - answer
    prompt = prompt[-kept:]
    if not prompt:
        raise InvalidRequest.of("prompt", "the prompt is empty")
    if len(prompt) > limit:
        raise PromptTooLong(limit, f"the prompt has {len(prompt)} tokens")
    if len(prompt) == limit and answer:
        raise PromptTooLong(limit, f"the prompt has {limit} tokens and leaves none for the answer")
    check_vocabulary("prompt", "prompt token", prompt, model)
    return prompt


def _prediction(text: str, model: ServedModel) -> tuple[int, ...]:
    if not text:
        return ()
    if not model.codec.tokenizer:
        raise InvalidRequest.of("prediction", "prediction needs a model with a tokenizer")
    token_ids = model.codec.encode_what_fits(text)
    # A tokenizer may have added tokens that the model lacks, and so never writes.
    return tuple(token for token in token_ids if token < model.info.vocab_size)


def _check_count(param: str, what: str, items: Collection[object], limit: int) -> None:
    if len(items) > limit:
        raise InvalidRequest.of(param, f"a request may have {limit} {what}, not {len(items)}")


def check_vocabulary(param: str, what: str, token_ids: Collection[int], model: ServedModel) -> None:
    if (highest := max(token_ids, default=0)) >= model.info.vocab_size:
        raise InvalidRequest.of(
            param, f"{what} {highest} is outside the vocabulary of {model.info.vocab_size}"
        )
