"""The body of /v1/responses."""

import json
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from llguidance import regex_to_lark
from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, model_validator

from draftwire.openai_chat import TOOL_CHOICES
from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.block_request import AgentRequest, History
from draftwire_gateway.entrypoints.http.common.conversation import Content, TextPart
from draftwire_gateway.entrypoints.http.common.fields import Count, Items, JsonText, Object, by_type
from draftwire_gateway.entrypoints.http.common.structure import Structure
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.formats.tools import INPUT_SCHEMA
from draftwire_gateway.inputs.chat import MAX_TOOLS

_STATELESS = "this server keeps no responses, so send the whole history as `input`"


class Item(Object):
    labels = frozenset({"id", "status", "phase", "caller", "parsed_arguments"})

    type: str


class Message(Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class Reasoning(Item):
    labels = Item.labels | {"encrypted_content"}  # Only OpenAI can read it.

    content: Items[TextPart] = Field(default_factory=list)
    summary: Items[TextPart] = Field(default_factory=list)


class Named(Item):
    name: str = Field(min_length=1)
    namespace: str = ""


class FunctionCall(Named):
    call_id: str
    arguments: str


class CustomCall(Named):
    call_id: str
    input: str


class CallOutput(Item):
    labels = Item.labels | {"name", "namespace"}

    call_id: str
    output: Content


_ITEMS: dict[str, type[Object]] = {
    "message": Message,
    "reasoning": Reasoning,
    "function_call": FunctionCall,
    "function_call_output": CallOutput,
    "custom_tool_call": CustomCall,
    "custom_tool_call_output": CallOutput,
}


class Tool(Object):
    # The model sees every tool, and the client checks what a tool returns.
    labels = frozenset({"defer_loading", "output_schema"})
    neutral: ClassVar = {"allowed_callers": (["direct"],), "async": (False,)}

    type: str
    name: str
    description: str = ""


class Function(Tool):
    parameters: JsonText = ""
    strict: bool = False


class InputFormat(Object):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""

    @model_validator(mode="after")
    def _check_grammar(self) -> Self:
        if not (self.type == "grammar") == bool(self.syntax) == bool(self.definition):
            raise ValueError('A format has a syntax and a definition if its type is "grammar"')
        return self

    def as_lark(self) -> str:
        is_regex = self.syntax == "regex"
        return f"start: /{regex_to_lark(self.definition, '')}/" if is_regex else self.definition


class Custom(Tool):
    format: InputFormat = InputFormat()


_CALLABLE: dict[str, type[Object]] = {"function": Function, "custom": Custom}


class Namespace(Tool):
    tools: Items[Annotated[Tool, by_type(_CALLABLE)]] = Field(max_length=MAX_TOOLS)


class ReasoningConfig(Object):
    # The reasoning is returned in full, in place of a summary.
    labels = frozenset({"summary", "generate_summary"})
    neutral: ClassVar = {"context": ("auto", "all_turns"), "mode": ("standard",)}

    effort: str = ""


class TextFormat(Object):
    labels = frozenset({"name", "description", "strict"})

    type: Literal["text", "json_object", "json_schema"] = "text"
    text: JsonText = Field(default="", alias="schema")

    def structure(self) -> Structure | None:
        if (self.type == "json_schema") != bool(self.text):
            raise InvalidRequest(
                'text.format has a schema if, and only if, its type is "json_schema"',
                param="text.format.schema",
            )
        return None if self.type == "text" else (self.type, self.text or True)


class TextConfig(Object):
    neutral: ClassVar = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat()


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


_NAMED = TypeAdapter[Named](Annotated[Named, by_type(dict.fromkeys(_CALLABLE, Named))])


def _tool_choice(given: object) -> object:
    if not isinstance(given, str):
        return _NAMED.validate_python(given)
    if given not in TOOL_CHOICES:
        raise ValueError("Input should be 'auto', 'none', 'required' or a named function")
    return given


class ResponsesRequest(AgentRequest):
    neutral: ClassVar = AgentRequest.neutral | {
        "background": (False,),
        "context_management": ([],),
        # Reasoning comes as plain text, which can go back in `input` just as well.
        "include": (["reasoning.encrypted_content"], []),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
    reasons: ClassVar = dict.fromkeys(("previous_response_id", "conversation"), _STATELESS)
    renamed: ClassVar = {
        "max_tokens": "max_output_tokens",
        "template_variables": "chat_template_kwargs",
    }

    input: Annotated[Items[Annotated[Item, by_type(_ITEMS, "message")]], BeforeValidator(_as_items)]
    instructions: str = ""
    max_output_tokens: Count | None = None
    tools: Items[Annotated[Tool, by_type(_CALLABLE | {"namespace": Namespace})]] = Field(
        default_factory=list, max_length=MAX_TOOLS
    )
    tool_choice: Annotated[str | Named, PlainValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    metadata: JsonText = "{}"

    def to_requests(self, default_max_tokens: int) -> list[gateway_pb2.GenerateRequest]:
        chat = gateway_pb2.Chat(
            messages=self._history().messages(),
            tools=[_function(*each) for each in self.callable_tools()],
            single_tool_call=not self.parallel_tool_calls,
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
            thinking_token_budget=self.thinking_token_budget,
        )
        if isinstance(choice := self.tool_choice, Named):
            chat.required_tool = full_name(choice.namespace, choice.name)
        else:
            chat.tool_choice = TOOL_CHOICES[choice]
        limit = self.max_output_tokens
        max_tokens = (default_max_tokens or None) if limit is None else limit
        return [self._chat_request(chat, max_tokens, self.text.format.structure())]

    def callable_tools(self) -> Iterator[tuple[Namespace | None, Tool]]:
        for tool in self.tools:
            if isinstance(tool, Namespace):
                yield from ((tool, member) for member in tool.tools)
            else:
                yield None, tool

    def _history(self) -> History:
        history = History()
        if self.instructions:
            history.text("system", [self.instructions])
        for item in self.input:
            match item:
                case Message():
                    history.text(item.role, (part.text for part in item.content))
                case Reasoning() if parts := item.content or item.summary:
                    history.reasoning(part.text for part in parts)
                case FunctionCall():
                    history.call(item.call_id, full_name(item.namespace, item.name), item.arguments)
                case CustomCall():
                    arguments = json.dumps({"input": item.input}, ensure_ascii=False)
                    history.call(item.call_id, full_name(item.namespace, item.name), arguments)
                case CallOutput():
                    history.result(item.call_id, "\n".join(part.text for part in item.output))
        return history


def full_name(namespace: str, name: str) -> str:
    """What the model calls a tool. Some families' syntax gives "." a meaning."""
    return f"{namespace}__{name}" if namespace else name


def _function(namespace: Namespace | None, tool: Tool) -> gateway_pb2.Tool:
    function = gateway_pb2.Tool(name=full_name(namespace.name if namespace else "", tool.name))
    # A namespace is described once, with its first tool.
    notes = [namespace.description] if namespace and tool is namespace.tools[0] else []
    notes.append(tool.description)
    if isinstance(tool, Function):
        function.parameters, function.strict = tool.parameters, tool.strict
    elif isinstance(tool, Custom) and (grammar := tool.format.definition):
        function.input_grammar = tool.format.as_lark()
        notes.append(f"`input` must match this {tool.format.syntax} grammar:\n{grammar}")
    else:
        function.parameters = json.dumps(INPUT_SCHEMA)
    function.description = "\n".join(filter(None, notes))
    return function
