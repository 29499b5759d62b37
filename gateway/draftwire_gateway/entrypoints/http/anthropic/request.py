"""The bodies of Anthropic's /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.block_request import AgentRequest, History
from draftwire_gateway.entrypoints.http.common.conversation import (
    Content,
    TextPart,
    ThinkingSwitch,
    template_variables,
    thinking_budget,
)
from draftwire_gateway.entrypoints.http.common.fields import (
    REQUEST_LABELS,
    Count,
    Items,
    JsonText,
    Object,
    Strings,
    as_parts,
    by_type,
)
from draftwire_gateway.entrypoints.http.common.json_wire import Json
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.chat import MAX_CHAT_MESSAGES, MAX_TOOLS, encode_chat
from draftwire_gateway.served_model import ServedModel

# Starts the signature of a thinking block whose text was omitted. The rest is that text.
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
    labels = frozenset({"data"})  # Of redacted thinking, which only Anthropic can read.

    type: str
    thinking: str = ""
    signature: str = ""


class ToolUse(Object):
    labels = frozenset({"caller"})

    type: str
    id: str
    name: str
    input: JsonText


class ToolResult(Object):
    type: str
    tool_use_id: str
    content: Content = Field(default_factory=list)
    is_error: bool = False


_BLOCKS: dict[str, type[Object]] = {
    "text": TextPart,
    "thinking": Thinking,
    "redacted_thinking": Thinking,
    "tool_use": ToolUse,
    "tool_result": ToolResult,
}


class Message(Object):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[Object, by_type(_BLOCKS)]], BeforeValidator(as_parts)]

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
                    text = "\n".join(part.text for part in block.content)
                    history.result(block.tool_use_id, f"Error: {text}" if block.is_error else text)


class Tool(Object):
    # The model sees every tool, and arguments are sent as soon as they are known.
    labels = frozenset({"defer_loading", "eager_input_streaming"})
    neutral: ClassVar = {"allowed_callers": (["direct"],), "input_examples": ([],)}

    type: str
    name: str
    description: str = ""
    input_schema: JsonText
    strict: bool = False


class ToolChoice(Object):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(ThinkingSwitch):
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Object):
    type: Literal["json_schema"]
    text: JsonText = Field(alias="schema")


class OutputConfig(Object):
    effort: str = ""
    format: OutputFormat | None = None


class CountTokensRequest(AgentRequest):
    labels = REQUEST_LABELS | {"user_profile_id", "workspace_id"}
    neutral: ClassVar = AgentRequest.neutral | {
        "context_management": (
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            {"edits": []},
            {},
        ),
        "mcp_servers": ([],),
        "speed": ("standard",),
    }

    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_CHAT_MESSAGES)]
    system: Content = Field(default_factory=list)
    tools: Items[Annotated[Tool, by_type({"custom": Tool}, "custom")]] = Field(
        default_factory=list, max_length=MAX_TOOLS
    )
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The beta's name for `output_config.format`.

    def answer(self, model: ServedModel) -> Json:
        return {"input_tokens": len(encode_chat(self._chat(), model))}

    def _chat(self) -> gateway_pb2.Chat:
        history, choice = History(), self.tool_choice
        if (choice.type == "tool") != bool(choice.name):
            raise InvalidRequest('tool_choice has a name if, and only if, its type is "tool"')
        for part in self.system:
            text = (
                part.text.partition("\n")[2] if part.text.startswith(_BILLING_NOTE) else part.text
            )
            if text:
                history.text("system", [text])
        for message in self.messages:
            message.add_to(history)
        messages = history.messages()
        return gateway_pb2.Chat(
            messages=messages,
            tools=[
                gateway_pb2.Tool(
                    name=tool.name,
                    description=tool.description,
                    parameters=tool.input_schema,
                    strict=tool.strict,
                )
                for tool in self.tools
            ],
            tool_choice=_TOOL_CHOICES[choice.type],
            required_tool=choice.name,
            single_tool_call=choice.disable_parallel_tool_use,
            template_variables=template_variables(self.chat_template_kwargs, self.thinking),
            reasoning_effort=self.output_config.effort,
            thinking_token_budget=thinking_budget(self.thinking_token_budget, self.thinking),
            continue_final_message=bool(messages) and messages[-1].role == "assistant",
        )


class MessagesRequest(CountTokensRequest):
    max_tokens: Count
    stop_sequences: Strings = Field(default_factory=list)

    def to_requests(self, default_max_tokens: int) -> list[gateway_pb2.GenerateRequest]:
        schema = self.output_config.format or self.output_format
        structure = ("json_schema", schema.text) if schema else None
        request = self._chat_request(self._chat(), self.max_tokens, structure)
        request.stop.extend(self.stop_sequences)
        return [request]
