"""The Python client's keyword options, and the GenerateRequest built from them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import grpc

from draftwire.errors import DraftwireError
from draftwire.v1 import gateway_pb2

# Raw text, token ids, or chat messages such as {"role": "user", "content": "Hello"}.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
Json = Mapping[str, Any] | str

_CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "required_tool",
    "single_tool_call",
    "template_variables",
    "reasoning_effort",
    "separate_reasoning",
    "thinking_token_budget",
    "continue_final_message",
    "add_generation_prompt",
)
_STRUCTURES = ("json_object", "json_schema", "regex", "grammar")


class Options(TypedDict, total=False):
    """The fields of GenerateRequest and of its Chat. None means the same as leaving one out."""

    max_tokens: int | None
    min_tokens: int | None
    n: int | None
    temperature: float | None
    min_p: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    echo: bool | None
    json_object: bool | None
    json_schema: Json | None
    regex: str | None
    grammar: str | None
    num_speculative_tokens: int | None
    prediction: str | None
    prompt_logprobs: int | None
    cache_salt: str | None
    priority: int | None
    request_id: str | None
    add_special_tokens: bool | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    truncate_prompt_tokens: int | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | None
    required_tool: str | None
    single_tool_call: bool | None
    template_variables: Json | None
    reasoning_effort: str | None
    separate_reasoning: bool | None
    thinking_token_budget: int | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None


def build_request(prompt: Prompt, options: Options) -> gateway_pb2.GenerateRequest:
    fields = {name: value for name, value in options.items() if value is not None}
    if fields.get("json_object") is False:
        del fields["json_object"]
    if len(structures := [name for name in _STRUCTURES if name in fields]) > 1:
        raise _invalid(f"{' and '.join(structures)} cannot go together")
    request = gateway_pb2.GenerateRequest()
    for name, value in [_prompt_field(prompt), *fields.items()]:
        if name in _CHAT_OPTIONS and not request.HasField("chat"):
            raise _invalid(f"{name} needs a prompt of chat messages")
        message = request.chat if name in _CHAT_OPTIONS else request
        if name == "separate_reasoning" and value is False:  # On the wire, false is unset.
            request.chat.keep_reasoning_in_text = True
        try:
            message.MergeFrom(type(message)(**{name: _field_value(name, value)}))  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:  # Protobuf's message does not name the field.
            raise _invalid(f"{name}: {error}") from error
    return request


def _prompt_field(prompt: Prompt) -> tuple[str, object]:
    if isinstance(prompt, str):
        return "text", prompt
    if isinstance(prompt, bytes | bytearray | Mapping):
        kind = type(prompt).__name__
        raise _invalid(f"a prompt is text, or a list of token ids or messages, not {kind}")
    if len(prompt) and isinstance(prompt[0], Mapping):
        return "chat", {"messages": [_message(index, each) for index, each in enumerate(prompt)]}
    return "token_ids", {"ids": prompt}


def _message(index: int, message: object) -> object:
    if not isinstance(message, Mapping):
        return message
    if isinstance(parts := message.get("content"), list | tuple):  # As OpenAI's API writes images.
        kinds = [part.get("type") if isinstance(part, Mapping) else part for part in parts]
        raise _invalid(f"messages[{index}].content must be a string, not the parts {kinds!s:.200}")
    return dict(message)


def _field_value(name: str, value: Any) -> Any:
    match name:
        case "stop" if isinstance(value, str):
            return [value]
        case "json_schema" | "template_variables":
            return _json_text(value)
        case "tools":
            return [{**t, "parameters": _json_text(dict(t).get("parameters", ""))} for t in value]
        case "tool_choice":
            return None if value == "auto" else f"TOOL_CHOICE_{str(value).upper()}"
    return value


def _json_text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _invalid(message: str) -> DraftwireError:
    return DraftwireError(grpc.StatusCode.INVALID_ARGUMENT, message)
