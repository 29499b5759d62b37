"""Reads messages, tools and response formats: as OpenAI's dicts and objects, or the protos'."""

import inspect
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import grpc

from draftwire import openai_chat
from draftwire.errors import DraftwireError
from draftwire.v1 import gateway_pb2


class PydanticModel(Protocol):
    """The openai package's objects are pydantic models."""

    def model_dump(self) -> dict[str, Any]: ...


Shape = Mapping[str, Any] | PydanticModel
Message = Shape | gateway_pb2.ChatMessage

_MESSAGE_FIELDS = inspect.signature(openai_chat.chat_message).parameters.keys()
_TOOL_FIELDS = gateway_pb2.Tool.DESCRIPTOR.fields_by_name.keys()


def invalid(problem: str) -> DraftwireError:
    return DraftwireError(grpc.StatusCode.INVALID_ARGUMENT, problem)


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Puts `path` in an error's message, since protobuf's and json's do not name the field."""
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"{path}: {error}") from error


def is_message(given: object) -> bool:
    return isinstance(given, Mapping | gateway_pb2.ChatMessage) or hasattr(given, "model_dump")


def json_text(given: object) -> str:
    return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)


def read_messages(given: object) -> list[gateway_pb2.ChatMessage]:
    return [_message(path, each) for path, each in _items("messages", given)]


def read_tools(given: object) -> list[gateway_pb2.Tool]:
    return [_tool(path, each) for path, each in _items("tools", given)]


def read_tool_choice(given: object) -> dict[str, Any]:
    """Returns the fields of Chat that it stands for."""
    if isinstance(given, str):
        if given.lower() not in openai_chat.TOOL_CHOICES:
            raise invalid("tool_choice must be 'auto', 'none', 'required' or a named function")
        return {"tool_choice": openai_chat.TOOL_CHOICES[given.lower()]}
    if not (name := _function("tool_choice", given, {"name"}).get("name")):
        raise invalid("tool_choice must have the name of a function")
    return {"required_tool": name}


def read_response_format(given: Any) -> dict[str, Any]:
    """Returns the fields of GenerateRequest that it stands for."""
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        return {"json_schema": json_text(given.model_json_schema())}
    path, schema = "response_format", None
    kind = _type(path, given, ("text", "json_object", "json_schema"))
    if (named := _fields(path, given, {"type", "json_schema"}).get("json_schema")) is not None:
        path += ".json_schema"
        fields = _fields(path, named, {"schema"}, openai_chat.SCHEMA_LABELS)
        schema = json_text(_required(path, fields, "schema"))
    return {name: value for name, value in openai_chat.structures(kind, schema) if value}


def read_prediction(given: object) -> str:
    if isinstance(given, str):
        return given
    _type("prediction", given, ("content",))
    fields = _fields("prediction", given, {"type", "content"})
    return "".join(_texts("prediction.content", _required("prediction", fields, "content")))


def _message(path: str, given: object) -> gateway_pb2.ChatMessage:
    if isinstance(given, gateway_pb2.ChatMessage):
        return given
    labels, neutral = openai_chat.MESSAGE_LABELS, openai_chat.MESSAGE_NEUTRAL
    fields = _fields(path, given, _MESSAGE_FIELDS, labels, neutral)
    is_result = fields.get("role") == "tool"
    fields["content"] = _texts(f"{path}.content", fields.get("content", ()), is_result)
    calls = _items(f"{path}.tool_calls", fields.get("tool_calls", ()))
    fields["tool_calls"] = [_tool_call(*each) for each in calls]
    with naming(path):
        return openai_chat.chat_message(**{name: _mended(each) for name, each in fields.items()})


def _mended(given: Any) -> Any:
    """Replaces half a surrogate pair, which UTF-8 cannot carry, with U+FFFD."""
    if isinstance(given, str):
        return given.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return list(map(_mended, given)) if isinstance(given, list) else given


def _texts(path: str, content: object, is_result: bool = False) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_text(*part, is_result) for part in _items(path, content, "a string or a list")]


def _text(path: str, part: object, is_result: bool) -> Any:
    kinds = (*openai_chat.TEXT_PART_TYPES, "refusal")
    if is_result and (given := _mapping(path, part).get("type")) and given not in kinds:
        return openai_chat.media_note(str(given))
    kind = _type(path, part, kinds)
    name = "refusal" if kind == "refusal" else "text"
    return _required(path, _fields(path, part, {"type", name}, openai_chat.PART_LABELS), name)


def _tool_call(path: str, given: object) -> gateway_pb2.ToolCall:
    if isinstance(given, gateway_pb2.ToolCall):
        return given
    labels = openai_chat.CALL_LABELS | openai_chat.CALLED_FUNCTION_LABELS
    fields = _function(path, given, {"id", "name", "arguments"}, labels)
    with naming(path):
        fields["arguments"] = _mended(json_text(fields.get("arguments", "")))
        return gateway_pb2.ToolCall(**fields)


def _tool(path: str, given: object) -> gateway_pb2.Tool:
    if isinstance(given, gateway_pb2.Tool):
        return given
    fields = _function(path, given, _TOOL_FIELDS, openai_chat.TOOL_LABELS)
    with naming(path):
        fields["parameters"] = json_text(fields.get("parameters", ""))
        fields["description"] = _mended(fields.get("description"))
        return gateway_pb2.Tool(**fields)


def _function(
    path: str, given: object, known: Collection[str], labels: Collection[str] = ()
) -> dict[str, Any]:
    """OpenAI nests a function's fields under `function`, and the protos have them flat."""
    _type(path, given, ("function",), default="function")
    outer = _fields(path, given, {"type", "function", *known}, labels)
    outer.pop("type", None)
    inner = outer.pop("function", {})
    return outer | _fields(f"{path}.function", inner, set(known) - outer.keys(), labels)


def _type(path: str, given: object, kinds: tuple[str, ...], default: str = "") -> str:
    kind: str = _mapping(path, given).get("type") or default
    if kind not in kinds:
        raise invalid(f"{path}.type: {kind!r:.100} is not supported here, only {', '.join(kinds)}")
    return kind


def _fields(
    path: str,
    given: object,
    known: Collection[str],
    labels: Collection[str] = (),
    neutral: Mapping[str, tuple[object, ...]] | None = None,
) -> dict[str, Any]:
    """Returns the known fields that are not None, and refuses any other that asks for something."""
    fields = {name: value for name, value in _mapping(path, given).items() if value is not None}
    for name in fields.keys() - {*known, *labels, *openai_chat.CACHE_HINTS}:
        if fields[name] not in (neutral or {}).get(name, ()):
            raise invalid(f"{path}.{name!s:.100}: this field is not supported")
    return {name: value for name, value in fields.items() if name in known}


def _required(path: str, fields: Mapping[str, Any], name: str) -> Any:
    if name not in fields:
        raise invalid(f"{path}.{name}: field required")
    return fields[name]


def _mapping(path: str, given: Any) -> Mapping[str, Any]:
    if hasattr(given, "model_dump") and not isinstance(given, type):
        # The openai package does not validate its objects, so pydantic would warn of their types.
        given = given.model_dump(by_alias=True, warnings=False)
    if not isinstance(given, Mapping):
        raise invalid(f"{path} must be a dict, not {type(given).__name__}")
    return given


def _items(path: str, given: object, expected: str = "a list") -> list[tuple[str, object]]:
    if not isinstance(given, Iterable) or isinstance(given, str | bytes) or is_message(given):
        raise invalid(f"{path} must be {expected}, not {type(given).__name__}")
    return [(f"{path}[{index}]", each) for index, each in enumerate(given)]
