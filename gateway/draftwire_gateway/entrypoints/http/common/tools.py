"""What the APIs' tools share: their definitions, providers' tools, and changes to the list."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Generic, Literal, Self, TypeVar

from llguidance import regex_to_lark
from pydantic import AfterValidator, Field, model_validator

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.fields import (
    Items,
    JsonText,
    LeftOut,
    Object,
    Opaque,
)
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.formats.tools import INPUT_SCHEMA
from draftwire_gateway.inputs.chat import MAX_TOOLS

AnyTool = TypeVar("AnyTool")

# Only a provider can run these. Many of their types end with a date.
PROVIDER_TOOLS: dict[str, type[Object]] = dict.fromkeys(
    (
        "advisor*",
        "clock",
        "code_execution*",
        "code_interpreter",
        "container*",  # A shell runs in one.
        "file_search",
        "image_generation",
        "mcp*",
        "programmatic_tool_calling",
        "tool_search*",
        "web_fetch*",
        "web_search*",
    ),
    LeftOut,
)
WITHOUT_LEFT_OUT = AfterValidator(lambda items: [i for i in items if not isinstance(i, LeftOut)])


def _allows_the_model(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise ValueError("Input should include 'direct', since only the model calls tools here")
    return callers


Callers = Annotated[Items[str], AfterValidator(_allows_the_model)]


class InputFormat(Object):
    """What a custom tool's input must match."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: object) -> object:
        """A chat nests a grammar's fields one level deeper than the Responses API does."""
        if isinstance(given, dict) and isinstance(grammar := given.get("grammar"), dict):
            return given | grammar | {"grammar": None}
        return given

    @model_validator(mode="after")
    def _check_grammar(self) -> Self:
        if not (self.type == "grammar") == bool(self.syntax) == bool(self.definition):
            raise ValueError('A format has a syntax and a definition if its type is "grammar"')
        return self

    def as_lark(self) -> str:
        is_regex = self.syntax == "regex"
        return f"start: /{regex_to_lark(self.definition, '')}/" if is_regex else self.definition


class ToolName(Opaque):
    name: str = Field(min_length=1)


class Definition(Object):
    name: str
    description: str = ""

    def to_proto(self) -> gateway_pb2.Tool:
        return gateway_pb2.Tool(name=self.name, description=self.description)


class FunctionDefinition(Definition):
    parameters: JsonText = ""
    strict: bool = False

    def to_proto(self) -> gateway_pb2.Tool:
        tool = super().to_proto()
        tool.parameters, tool.strict = self.parameters, self.strict
        return tool


class CustomDefinition(Definition):
    format: InputFormat = InputFormat()

    def to_proto(self) -> gateway_pb2.Tool:
        """The model sees a custom tool as a function of one string."""
        tool, format = super().to_proto(), self.format
        if format.definition:
            note = f"`input` must match this {format.syntax} grammar:\n{format.definition}"
            tool.description += f"\n{note}" if tool.description else note
            tool.input_grammar = format.as_lark()
        else:
            tool.parameters = json.dumps(INPUT_SCHEMA)
        return tool


# It reads a custom tool's input as the arguments of that function.
AS_ARGUMENTS = AfterValidator(lambda text: json.dumps({"input": text}, ensure_ascii=False))


def full_name(namespace: str, name: str) -> str:
    """Returns what the model calls a tool. A dot would have a meaning in some families' syntax."""
    return f"{namespace}__{name}" if namespace else name


class ToolList(Generic[AnyTool]):
    """A request's tools, which its history and its `tool_choice` may turn on and off.

    A reference is a tool's full name, or `full_name(namespace, "")` for a whole namespace.
    """

    def __init__(self) -> None:
        self._tools: dict[str, AnyTool] = {}
        self._enabled: set[str] = set()
        self._names: defaultdict[str, set[str]] = defaultdict(set)

    def define(self, tool: AnyTool, name: str, namespace: str = "", *, again: bool = False) -> None:
        name = full_name(namespace, name)
        if name in self._tools and not again:
            raise InvalidRequest.of("tools", "each tool needs a name of its own")
        self._tools[name] = tool
        if len(self._tools) > MAX_TOOLS:
            raise InvalidRequest.of("tools", f"a request may have {MAX_TOOLS} tools")
        for names in (self._enabled, self._names[name], self._names[full_name(namespace, "")]):
            names.add(name)

    def enable(self, reference: str) -> None:
        self._enabled |= self._named(reference, "tools")

    def disable(self, reference: str) -> None:
        self._enabled -= self._names[reference]

    def keep_only(self, references: Iterable[str]) -> None:
        self._enabled &= set().union(*(self._named(each, "tool_choice") for each in references))

    def enabled(self) -> dict[str, AnyTool]:
        return {name: tool for name, tool in self._tools.items() if name in self._enabled}

    def _named(self, reference: str, param: str) -> set[str]:
        if not (names := self._names[reference]):
            raise InvalidRequest(
                f"{param}: {reference[:100]!r} is not among the tools",
                param=param,
                cause="a tool is named that is not among the tools",
            )
        return names
