"""The Responses API's tools, and the references to them."""

import json
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.built_in_tools import OPENAI_TOOLS
from draftwire_gateway.entrypoints.http.common.fields import Items, Object, Opaque, by_type
from draftwire_gateway.entrypoints.http.common.tools import (
    PROVIDER_TOOLS,
    WITHOUT_LEFT_OUT,
    Callers,
    CustomDefinition,
    Definition,
    FunctionDefinition,
    ToolList,
    full_name,
)
from draftwire_gateway.inputs.chat import MAX_TOOLS


class NamedByType(Object):
    """A built-in tool has no name but its type, and nor does a reference to one or its call."""

    name: str = Field(exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _add_name(cls, given: dict[str, Any]) -> object:
        return given | {"name": given["type"].removesuffix("_call")}


class ResponsesTool(Definition):
    # The model sees every tool, and the client runs a tool and checks what it returns.
    labels = frozenset({"async", "defer_loading", "output_schema"})

    type: str
    allowed_callers: Callers | None = None


class FunctionTool(ResponsesTool, FunctionDefinition):
    pass


class CustomTool(ResponsesTool, CustomDefinition):
    pass


class Skill(Definition):
    path: str


class LocalEnvironment(Object):
    type: Literal["local"] = "local"
    skills: Items[Skill] = Field(default_factory=list)


class BuiltInTool(NamedByType, ResponsesTool):
    environment: LocalEnvironment = LocalEnvironment()

    def to_proto(self) -> gateway_pb2.Tool:
        """It is strict, since its call's item has no place for arguments that break the schema."""
        description, schema = OPENAI_TOOLS[self.type]
        description += "".join(
            f"\nTo use the skill {each.name}, read {each.path}/SKILL.md. {each.description}"
            for each in self.environment.skills
        )
        return gateway_pb2.Tool(
            name=self.name, description=description, parameters=json.dumps(schema), strict=True
        )


_MEMBERS: dict[str, type[Object]] = {"function": FunctionTool, "custom": CustomTool}


class Namespace(ResponsesTool):
    tools: Items[Annotated[ResponsesTool, by_type(_MEMBERS)]] = Field(max_length=MAX_TOOLS)


def _hosted_shell_as_container(given: Any) -> object:
    match given:
        case {"type": "shell", "environment": {"type": "container_auto" | "container_reference"}}:
            return given["environment"]
    return given


_TOOLS = _MEMBERS | dict.fromkeys(OPENAI_TOOLS, BuiltInTool) | {"namespace": Namespace}
ToolOrLeftOut = Annotated[
    ResponsesTool, by_type(_TOOLS | PROVIDER_TOOLS), BeforeValidator(_hosted_shell_as_container)
]
Tools = Annotated[Items[ToolOrLeftOut], Field(max_length=MAX_TOOLS), WITHOUT_LEFT_OUT]


class Reference(Opaque):
    type: str
    name: str = Field(min_length=1)
    namespace: str = ""

    @property
    def key(self) -> str:
        """Names the tool or the namespace in a ToolList."""
        if self.type == "namespace":
            return full_name(self.name, "")
        return full_name(self.namespace, self.name)


class BuiltInReference(NamedByType, Reference):
    pass


ONE_TOOL = dict.fromkeys(_MEMBERS, Reference) | dict.fromkeys(OPENAI_TOOLS, BuiltInReference)
_REFERENCE = by_type(ONE_TOOL | {"namespace": Reference} | PROVIDER_TOOLS)
References = Annotated[Items[Annotated[Reference, _REFERENCE]], WITHOUT_LEFT_OUT]


class Member(NamedTuple):
    """A tool that the model can call."""

    tool: ResponsesTool
    namespace: Namespace | None = None

    def to_proto(self) -> gateway_pb2.Tool:
        tool = self.tool.to_proto()
        if namespace := self.namespace:
            tool.name = full_name(namespace.name, tool.name)
            if self.tool is namespace.tools[0]:  # A namespace is described only once.
                notes = namespace.description, tool.description
                tool.description = "\n".join(filter(None, notes))
        return tool


def define(tools: ToolList[Member], given: list[ResponsesTool], *, again: bool) -> None:
    for tool in given:
        if isinstance(tool, Namespace):
            for member in tool.tools:
                tools.define(Member(member, tool), member.name, tool.name, again=again)
        else:
            tools.define(Member(tool), tool.name, again=again)


class ToolEntry(Object):
    definition: ToolOrLeftOut | None = None
    reference: Annotated[Object, _REFERENCE] | None = None


class ToolUpdate(Object):
    replace: Items[ToolEntry] | None = None
    add: Items[ToolEntry] = Field(default_factory=list)
    remove: References = Field(default_factory=list)

    def apply(self, tools: ToolList[Member]) -> None:
        if self.replace is not None:
            tools.keep_only(())
        for entry in (*(self.replace or ()), *self.add):
            if isinstance(entry.definition, ResponsesTool):
                define(tools, [entry.definition], again=True)
            if isinstance(entry.reference, Reference):
                tools.enable(entry.reference.key)
        for reference in self.remove:
            tools.disable(reference.key)
