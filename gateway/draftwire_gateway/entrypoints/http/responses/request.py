"""The body of /v1/responses."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from draftwire.openai_chat import TOOL_CHOICES
from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.block_request import AgentRequest, History
from draftwire_gateway.entrypoints.http.common.content import (
    MediaCheck,
    MixedContent,
    TextPart,
    joined,
)
from draftwire_gateway.entrypoints.http.common.conversation import template_variables
from draftwire_gateway.entrypoints.http.common.fields import (
    Count,
    Items,
    JsonText,
    LeftOut,
    Object,
    Opaque,
    by_type,
    word_or,
)
from draftwire_gateway.entrypoints.http.common.structure import Structure
from draftwire_gateway.entrypoints.http.common.tools import (
    PROVIDER_TOOLS,
    WITHOUT_LEFT_OUT,
    Callers,
    InputFormat,
    ToolList,
    custom_arguments,
    custom_tool,
    full_name,
)
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.chat import MAX_TOOLS

_STATELESS = "this server keeps no responses, so send the whole history as `input`"


class Item(Object):
    labels = frozenset({"async", "id", "status", "phase", "caller", "parsed_arguments"})

    type: str


class Message(Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: MixedContent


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

    call_id: str = ""
    output: MixedContent


class TimeReminder(Item):
    current_time: str


class Tool(Object):
    # The model sees every tool, and the client runs a tool and checks what it returns.
    labels = frozenset({"async", "defer_loading", "output_schema"})

    type: str
    name: str
    description: str = ""
    allowed_callers: Callers | None = None


class Function(Tool):
    parameters: JsonText = ""
    strict: bool = False


class Custom(Tool):
    format: InputFormat = InputFormat()


_CALLABLE: dict[str, type[Object]] = {"function": Function, "custom": Custom}


class Namespace(Tool):
    tools: Items[Annotated[Tool, by_type(_CALLABLE)]] = Field(max_length=MAX_TOOLS)


Member = tuple[Namespace | None, Tool]
_TOOL = by_type(_CALLABLE | {"namespace": Namespace} | PROVIDER_TOOLS)
Tools = Annotated[Items[Annotated[Tool, _TOOL]], Field(max_length=MAX_TOOLS), WITHOUT_LEFT_OUT]


class Reference(Named, Opaque):
    @property
    def key(self) -> str:
        """Names the tool or the namespace in a ToolList."""
        if self.type == "namespace":
            return full_name(self.name, "")
        return full_name(self.namespace, self.name)


_REFERENCE = by_type(dict.fromkeys((*_CALLABLE, "namespace"), Reference) | PROVIDER_TOOLS)
References = Annotated[Items[Annotated[Reference, _REFERENCE]], WITHOUT_LEFT_OUT]


class AllowedTools(Object):
    type: str
    mode: Literal["auto", "required"] = "auto"
    tools: References


class AddedTools(Item):
    labels = Item.labels | {"call_id", "execution", "role"}

    tools: Tools


class ToolEntry(Object):
    definition: Annotated[Object, _TOOL] | None = None
    reference: Annotated[Object, _REFERENCE] | None = None


class ToolUpdate(Object):
    replace: Items[ToolEntry] | None = None
    add: Items[ToolEntry] = Field(default_factory=list)
    remove: References = Field(default_factory=list)

    def apply(self, tools: ToolList[Member]) -> None:
        if self.replace is not None:
            tools.keep_only(())
        for entry in (*(self.replace or ()), *self.add):
            if isinstance(entry.definition, Tool):
                _define(tools, [entry.definition], again=True)
            if isinstance(entry.reference, Reference):
                tools.enable(entry.reference.key)
        for reference in self.remove:
            tools.disable(reference.key)


class ReasoningConfig(Object):
    # The reasoning is returned in full, in place of a summary.
    labels = frozenset({"summary", "generate_summary"})
    neutral: ClassVar = {
        "mode": ("standard",),
        "experimental": ({},),
    }

    effort: str = ""
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class TextFormat(Object):
    labels = frozenset({"name", "description", "strict"})

    type: Literal["text", "json_object", "json_schema"] = "text"
    text: JsonText = Field(default="", alias="schema")

    def structure(self) -> Structure | None:
        if (self.type == "json_schema") != bool(self.text):
            raise InvalidRequest.of(
                "text.format.schema",
                'text.format has a schema if, and only if, its type is "json_schema"',
            )
        return None if self.type == "text" else (self.type, self.text or True)


class TextConfig(Object):
    labels = frozenset({"verbosity"})

    format: TextFormat = TextFormat()


class ConfigurationUpdate(Item):
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig | None = None
    tools: ToolUpdate = ToolUpdate()


class CacheOptions(Opaque):
    prewarm: bool = False


_PROVIDER_ITEMS = (
    "clock_call*",
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_*",
    "program",
    "program_output",
    "tool_search_call",
    "web_search_call",
)
_ITEMS: dict[str, type[Object]] = {
    "message": Message,
    "reasoning": Reasoning,
    "function_call": FunctionCall,
    "function_call_output": CallOutput,
    "custom_tool_call": CustomCall,
    "custom_tool_call_output": CallOutput,
    "additional_tools": AddedTools,
    "tool_search_output": AddedTools,
    "configuration_update": ConfigurationUpdate,
    "current_time_reminder": TimeReminder,
    "reasoning_deadline": Opaque,
    **dict.fromkeys(_PROVIDER_ITEMS, LeftOut),
}
_CHOICES: dict[str, type[Object]] = {
    **dict.fromkeys(_CALLABLE, Named),
    "allowed_tools": AllowedTools,
}


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _without_logprobs(extras: list[str]) -> list[str]:
    """The others are for providers' tools, and for reasoning, which comes as plain text."""
    if "message.output_text.logprobs" in extras:
        raise ValueError("This API returns no logprobs; /v1/chat/completions does")
    return extras


class ResponsesRequest(AgentRequest):
    labels = AgentRequest.labels | {
        "access_programs",
        "background_options",
        "image",
        "max_tool_calls",  # It counts only providers' tools.
        "storage_routing",
    }
    neutral: ClassVar = AgentRequest.neutral | {
        "context_management": ([],),
        "truncation": ("disabled", "auto"),
    }
    reasons: ClassVar = dict.fromkeys(("previous_response_id", "conversation"), _STATELESS)

    input: Annotated[
        Items[Annotated[Object, by_type(_ITEMS, "message")]], BeforeValidator(_as_items)
    ]
    instructions: str = ""
    max_output_tokens: Count | None = None
    tools: Tools = Field(default_factory=list)
    choice: Annotated[str | Named | AllowedTools, word_or(TOOL_CHOICES, by_type(_CHOICES))] = Field(
        "auto", alias="tool_choice"
    )
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    metadata: JsonText = "{}"
    include: Annotated[Items[str], AfterValidator(_without_logprobs)] | None = None
    prompt_cache_options: CacheOptions = CacheOptions()

    @property
    def tool_choice(self) -> str | Named:
        """Allowed tools narrow `callable_tools`, which leaves only their mode to say here."""
        return self.choice.mode if isinstance(self.choice, AllowedTools) else self.choice

    def to_requests(self, default_max_tokens: int) -> list[gateway_pb2.GenerateRequest]:
        effort, text = self.reasoning.effort, self.text
        for item in self.input:
            if isinstance(item, ConfigurationUpdate):
                effort, text = item.reasoning.effort or effort, item.text or text
        self._check_media()
        chat = gateway_pb2.Chat(
            messages=self._history().messages(),
            tools=[_function(*each) for each in self.callable_tools()],
            single_tool_call=not self.parallel_tool_calls,
            template_variables=template_variables(
                self.chat_template_kwargs,
                None,
                keeps_thoughts=self.reasoning.context == "all_turns",
            ),
            reasoning_effort=effort,
            thinking_token_budget=self.thinking_token_budget,
        )
        if isinstance(choice := self.tool_choice, Named):
            chat.required_tool = full_name(choice.namespace, choice.name)
        else:
            chat.tool_choice = TOOL_CHOICES[choice]
        limit = 0 if self.prompt_cache_options.prewarm else self.max_output_tokens
        max_tokens = (default_max_tokens or None) if limit is None else limit
        return [self._chat_request(chat, max_tokens, text.format.structure())]

    def callable_tools(self) -> list[Member]:
        tools = ToolList[Member]()
        _define(tools, self.tools, again=False)
        for item in self.input:
            if isinstance(item, AddedTools):
                _define(tools, item.tools, again=True)
            elif isinstance(item, ConfigurationUpdate):
                item.tools.apply(tools)
        if isinstance(self.choice, AllowedTools):
            tools.keep_only(each.key for each in self.choice.tools)
        return tools.enabled()

    def _check_media(self) -> None:
        media = MediaCheck()
        for index, item in enumerate(self.input):
            if isinstance(item, CallOutput):
                media.result(item.output)
            elif isinstance(item, Message):
                media.content(item.content, f"input[{index}]")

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
                    arguments = custom_arguments(item.input)
                    history.call(item.call_id, full_name(item.namespace, item.name), arguments)
                case CallOutput(call_id=""):  # It answers no call, so it is a note.
                    history.text("developer", [joined(item.output)])
                case CallOutput():
                    history.result(item.call_id, joined(item.output))
                case TimeReminder():
                    history.text("developer", [f"The time is {item.current_time}."])
        if self.reasoning.context == "current_turn":
            history.clear_thoughts()
        return history


def _define(tools: ToolList[Member], given: list[Tool], *, again: bool) -> None:
    for tool in given:
        if isinstance(tool, Namespace):
            for member in tool.tools:
                tools.define((tool, member), member.name, tool.name, again=again)
        else:
            tools.define((None, tool), tool.name, again=again)


def _function(namespace: Namespace | None, tool: Tool) -> gateway_pb2.Tool:
    name = full_name(namespace.name if namespace else "", tool.name)
    # A namespace is described once, with its first tool.
    notes = [namespace.description] if namespace and tool is namespace.tools[0] else []
    description = "\n".join(filter(None, [*notes, tool.description]))
    if isinstance(tool, Custom):
        return custom_tool(name, description, tool.format)
    assert isinstance(tool, Function)
    return gateway_pb2.Tool(
        name=name, description=description, parameters=tool.parameters, strict=tool.strict
    )
