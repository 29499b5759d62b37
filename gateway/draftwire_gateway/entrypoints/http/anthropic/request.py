"""The bodies of Anthropic's /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.block_request import AgentRequest, History
from draftwire_gateway.entrypoints.http.common.body import check_size
from draftwire_gateway.entrypoints.http.common.built_in_tools import ANTHROPIC_TOOLS
from draftwire_gateway.entrypoints.http.common.content import (
    AS_TEXT,
    PARTS,
    Content,
    MediaCheck,
    MixedContent,
    TextPart,
    joined,
)
from draftwire_gateway.entrypoints.http.common.conversation import (
    ThinkingSwitch,
    template_variables,
    thinking_budget,
)
from draftwire_gateway.entrypoints.http.common.fields import (
    Arguments,
    Count,
    Items,
    JsonText,
    LeftOut,
    Object,
    Opaque,
    Strings,
    as_parts,
    by_type,
    unsupported,
    word_or,
)
from draftwire_gateway.entrypoints.http.common.json_wire import Json
from draftwire_gateway.entrypoints.http.common.tools import (
    PROVIDER_TOOLS,
    Callers,
    FunctionDefinition,
    ToolList,
    ToolName,
)
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.chat import MAX_CHAT_MESSAGES, MAX_TOOLS, encode_chat
from draftwire_gateway.served_model import ServedModel

# If a thinking block's text was omitted, its signature is this prefix and then that text.
OMITTED = "omitted:"
# Claude Code starts its system prompt with this note to Anthropic. It changes with each request,
# so no prefix would ever be cached.
_BILLING_NOTE = "x-anthropic-billing-header:"
_TOOL_CHOICES = {
    "auto": gateway_pb2.TOOL_CHOICE_UNSPECIFIED,
    "none": gateway_pb2.TOOL_CHOICE_NONE,
    "any": gateway_pb2.TOOL_CHOICE_REQUIRED,
    "tool": gateway_pb2.TOOL_CHOICE_REQUIRED,
}


class Thinking(Object):
    labels = frozenset({"data"})  # Only Anthropic can read redacted thinking.

    type: str
    thinking: str = ""
    signature: str = ""


class ToolUse(Object):
    labels = frozenset({"caller", "toolset_name"})

    type: str
    id: str
    name: str
    input: Arguments


class ToolResult(Object):
    labels = frozenset({"toolset_name"})

    type: str
    tool_use_id: str
    content: MixedContent = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @property
    def text(self) -> str:
        text = joined(self.content)
        return f"Error: {text}" if self.is_error or self.status == "failed" else text


class AnthropicTool(FunctionDefinition):
    # The model sees every tool, arguments are sent as soon as they are known, and it is the client
    # that cuts a long file short.
    labels = frozenset({"defer_loading", "eager_input_streaming", "max_characters", "type"})

    parameters: JsonText = Field(alias="input_schema")
    input_examples: Items[JsonText] = Field(default_factory=list)
    allowed_callers: Callers | None = None

    def to_proto(self) -> gateway_pb2.Tool:
        tool = super().to_proto()
        examples = (f"Example input: {each}" for each in self.input_examples)
        tool.description = "\n".join(filter(None, [self.description, *examples]))
        return tool


def _built_in_as_custom(given: Any) -> object:
    kind = str(given.get("type")) if isinstance(given, dict) else ""
    if found := ANTHROPIC_TOOLS.get(kind) or ANTHROPIC_TOOLS.get(kind.rpartition("_")[0]):
        return given | {"type": "custom", "description": found[0], "input_schema": found[1]}
    return given


_TOOL = by_type({"custom": AnthropicTool, **PROVIDER_TOOLS}, "custom")
AnyTool = Annotated[Object, _TOOL, BeforeValidator(_built_in_as_custom)]


class ToolDefinition(Object):
    type: str
    definition: AnyTool


class ToolChange(Object):
    type: str
    tool: Annotated[
        Object,
        by_type({"tool_reference": ToolName, "tool_definition": ToolDefinition, "mcp*": LeftOut}),
    ]

    def apply(self, tools: ToolList[AnthropicTool]) -> None:
        match self.tool:
            case ToolName(name=name) if self.type == "tool_removal":
                tools.disable(name)
            case ToolName(name=name):
                tools.enable(name)
            case ToolDefinition(definition=AnthropicTool() as tool):
                tools.define(tool, tool.name, again=True)


_BLOCKS = PARTS | {
    "thinking": Thinking,
    "redacted_thinking": Thinking,
    "tool_use": ToolUse,
    "tool_result": ToolResult,
    "tool_addition": ToolChange,
    "tool_removal": ToolChange,
    "fallback": Opaque,  # It marks where another of Anthropic's models took over.
    **dict.fromkeys(("server_tool_use", "mcp_*", "*_tool_result"), LeftOut),
}


class Effort(Object):
    effort: str = ""


class AnthropicMessage(Object):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[Annotated[Object, by_type(_BLOCKS), AS_TEXT]], BeforeValidator(as_parts)
    ] = Field(default_factory=list)
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Effort = Effort()

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if not self.model_fields_set & {"content", "output_config"}:
            raise unsupported("content", "field required")
        return self

    def add_to(self, history: History) -> None:
        for block in self.content:
            match block:
                case TextPart():
                    history.text(self.role, [block.text])
                case Thinking() if block.signature.startswith(OMITTED):
                    history.reasoning([block.signature.removeprefix(OMITTED)])
                case Thinking() if block.thinking:
                    history.reasoning([block.thinking])
                case ToolUse():
                    history.call(block.id, block.name, block.input)
                case ToolResult():
                    history.result(block.tool_use_id, block.text)


class ToolChoice(Object):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(ThinkingSwitch):
    labels = frozenset({"block_binding"})

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # type: ignore[assignment]
    display: str = "summarized"


class OutputFormat(Object):
    type: Literal["json_schema"]
    text: JsonText = Field(alias="schema")


class OutputConfig(Effort):
    labels = frozenset({"task_budget"})

    format: OutputFormat | None = None


class KeptTurns(Object):
    type: str
    value: Annotated[Count, Field(ge=1)]


_KEEP = word_or(["all"], by_type({"all": Opaque, "thinking_turns": KeptTurns}))


class ClearThinking(Object):
    type: str
    keep: Annotated[str | Object, _KEEP] = KeptTurns(type="thinking_turns", value=1)


class ContextManagement(Object):
    edits: Items[Annotated[ClearThinking, by_type({"clear_thinking_20251015": ClearThinking})]] = (
        Field(default_factory=list)
    )


class CountTokensRequest(AgentRequest):
    labels = AgentRequest.labels | {
        "billing_policy",
        "diagnostics",
        "fallback_credit_token",
        "fallbacks",
        "inference_geo",
        "max_tokens",  # It cannot change a count, and MessagesRequest has it as a field.
        "server_timeout_minutes",
        "speed",
        "user_profile_id",
        "workspace_id",
    }
    provider_tools = frozenset({"mcp_servers"})
    neutral: ClassVar = AgentRequest.neutral | {
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        **dict.fromkeys(("compaction", "container", "thread"), ()),
    }

    messages: Annotated[Items[AnthropicMessage], Field(min_length=1, max_length=MAX_CHAT_MESSAGES)]
    system: Content = Field(default_factory=list)
    context_management: ContextManagement = ContextManagement()
    tools: Annotated[Items[AnyTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The beta had this for `output_config.format`.

    def answer(self, model: ServedModel) -> Json:
        check_size(chat := self._chat())
        schema = self.output_config.format or self.output_format
        tokens = encode_chat(chat, model, answer_schema=schema.text if schema else "")
        return {"input_tokens": len(tokens)}

    def _chat(self) -> gateway_pb2.Chat:
        history, choice = History(), self.tool_choice
        if (choice.type == "tool") != bool(choice.name):
            raise InvalidRequest.of(
                "tool_choice", 'tool_choice has a name if, and only if, its type is "tool"'
            )
        for part in self.system:
            text = (
                part.text.partition("\n")[2] if part.text.startswith(_BILLING_NOTE) else part.text
            )
            if text:
                history.text("system", [text])
        self._check_media()
        for message in self._shown_messages():
            message.add_to(history)
        edits = self.context_management.edits
        if limits := [each.keep.value for each in edits if isinstance(each.keep, KeptTurns)]:
            history.clear_thoughts(min(limits))
        messages, thinking = history.messages(), self._thinking()
        efforts = [self.output_config.effort, *(m.output_config.effort for m in self.messages)]
        return gateway_pb2.Chat(
            messages=messages,
            tools=[tool.to_proto() for tool in self._tools().values()],
            tool_choice=_TOOL_CHOICES[choice.type],
            required_tool=choice.name,
            single_tool_call=choice.disable_parallel_tool_use,
            template_variables=template_variables(
                self.chat_template_kwargs, thinking, keeps_thoughts=bool(edits)
            ),
            reasoning_effort=next(filter(None, reversed(efforts)), ""),
            thinking_token_budget=thinking_budget(self.thinking_token_budget, thinking),
            continue_final_message=bool(messages) and messages[-1].role == "assistant",
        )

    def _check_media(self) -> None:
        media = MediaCheck()
        for index, message in enumerate(self.messages):
            for place, block in enumerate(message.content):
                if isinstance(block, ToolResult):
                    media.result(block.content)
                else:
                    media.part(block, f"messages[{index}].content[{place}]")

    def _shown_messages(self) -> list[AnthropicMessage]:
        """A system message may ask to be hidden once a user's message follows it."""
        last = max((i for i, each in enumerate(self.messages) if each.role == "user"), default=0)
        return [m for i, m in enumerate(self.messages) if i >= last or m.clear_at == "never"]

    def _tools(self) -> dict[str, AnthropicTool]:
        tools = ToolList[AnthropicTool]()
        for tool in self.tools:
            if isinstance(tool, AnthropicTool):
                tools.define(tool, tool.name)
        for block in (block for message in self.messages for block in message.content):
            if isinstance(block, ToolChange):
                block.apply(tools)
        return tools.enabled()

    def _thinking(self) -> ThinkingSwitch | None:
        if not (self.thinking and self.thinking.type == "between_tools"):
            return self.thinking
        turns = [each.content for each in self.messages if each.role != "system"]
        follows_tool = turns and any(isinstance(block, ToolResult) for block in turns[-1])
        return ThinkingSwitch(type="adaptive" if follows_tool else "disabled")


class MessagesRequest(CountTokensRequest):
    max_tokens: Count
    stop_sequences: Strings = Field(default_factory=list)

    def to_requests(self, default_max_tokens: int) -> list[gateway_pb2.GenerateRequest]:
        schema = self.output_config.format or self.output_format
        structure = ("json_schema", schema.text) if schema else None
        request = self._chat_request(self._chat(), self.max_tokens, structure)
        request.stop.extend(self.stop_sequences)
        return [request]
