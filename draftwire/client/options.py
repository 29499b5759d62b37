"""The Python client's keyword options, and the GenerateRequest built from them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from draftwire.client import shapes
from draftwire.client.shapes import Message, PydanticModel, Shape, invalid, naming
from draftwire.v1 import gateway_pb2

# A prompt is raw text, token ids, or chat messages such as {"role": "user", "content": "Hello"}.
Prompt = str | Sequence[int] | Sequence[Message]
Json = Mapping[str, Any] | str

_CHAT_FIELDS = set(gateway_pb2.Chat.DESCRIPTOR.fields_by_name) - {"messages"}
_STRUCTURES = ("json_object", "json_schema", "regex", "grammar")


class Options(TypedDict, total=False):
    """The fields of GenerateRequest and its Chat, and OpenAI's. None means leaving one out."""

    model: str | None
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
    bad_words: str | Sequence[str] | None
    allowed_token_ids: Sequence[int] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    echo: bool | None
    response_format: Shape | type[PydanticModel] | None
    json_object: bool | None
    json_schema: Json | None
    regex: str | None
    grammar: str | None
    num_speculative_tokens: int | None
    prediction: str | Shape | None
    prompt_logprobs: int | None
    cache_salt: str | None
    priority: int | None
    request_id: str | None
    stream_interval: int | None
    add_special_tokens: bool | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    truncate_prompt_tokens: int | None
    tools: Iterable[Shape | gateway_pb2.Tool] | None
    tool_choice: Literal["auto", "none", "required"] | Shape | None
    parallel_tool_calls: bool | None
    required_tool: str | None
    single_tool_call: bool | None
    stream_tool_calls: bool | None
    template_variables: Json | None
    reasoning_effort: str | None
    separate_reasoning: bool | None
    thinking_token_budget: int | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None


def build_request(prompt: Prompt, options: Options) -> gateway_pb2.GenerateRequest:
    request = _with_prompt(prompt)
    set_by: dict[str, str] = {}
    for name, given in options.items():
        if given is None:
            continue
        with naming(name):
            for field, value in _read_option(name, given).items():
                slot = "structure" if field in _STRUCTURES else field
                if (other := set_by.setdefault(slot, name)) != name:
                    raise invalid(f"{other} and {name} cannot go together")
                if field in _CHAT_FIELDS and not request.HasField("chat"):
                    raise invalid(f"{name} needs a prompt of chat messages")
                message: Any = request.chat if field in _CHAT_FIELDS else request
                message.MergeFrom(type(message)(**{field: value}))
    return request


def _with_prompt(prompt: Any) -> gateway_pb2.GenerateRequest:
    if isinstance(prompt, str):
        with naming("text"):
            return gateway_pb2.GenerateRequest(text=prompt)
    if isinstance(prompt, bytes | bytearray) or shapes.is_message(prompt):
        kind = type(prompt).__name__
        raise invalid(f"a prompt is text, or a list of token ids or messages, not {kind}")
    with naming("token_ids"):
        if not (len(prompt) and shapes.is_message(prompt[0])):
            return gateway_pb2.GenerateRequest(token_ids={"ids": prompt})
    return gateway_pb2.GenerateRequest(chat={"messages": shapes.read_messages(prompt)})


def _read_option(name: str, value: Any) -> dict[str, Any]:
    """Returns the fields of GenerateRequest or Chat that an option sets."""
    match name:
        case "allowed_token_ids" if not len(value):  # On the wire, an empty list allows all.
            raise ValueError("it needs at least one token")
        case "stop" | "bad_words" if isinstance(value, str):
            value = [value]
        case "json_schema" | "template_variables":
            value = shapes.json_text(value)
        case "tools":
            value = shapes.read_tools(value)
        case "prediction":
            value = shapes.read_prediction(value)
        case "json_object" if value is False:
            return {}
        case "separate_reasoning" if value is False:
            return {"keep_reasoning_in_text": True}
        case "parallel_tool_calls":
            if not isinstance(value, bool):
                raise TypeError("it must be True or False")
            return {"single_tool_call": not value}
        case "tool_choice":
            return shapes.read_tool_choice(value)
        case "response_format":
            return shapes.read_response_format(value)
    return {name: value}
