"""Messages and tools as OpenAI writes them, read as a Chat."""

import json
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from draftwire import openai_chat
from draftwire.openai_chat import TOOL_CHOICES
from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.fields import (
    Count,
    Items,
    JsonText,
    Object,
    SchemaText,
    as_parts,
    by_type,
)
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.chat import MAX_CHAT_MESSAGES, MAX_TOOLS


class TextPart(Object):
    labels = openai_chat.PART_LABELS

    type: str
    text: str


class RefusalPart(Object):
    type: str
    text: str = Field(alias="refusal")


_PARTS = dict.fromkeys(openai_chat.TEXT_PART_TYPES, TextPart) | {"refusal": RefusalPart}
Content = Annotated[
    Items[Annotated[TextPart | RefusalPart, by_type(_PARTS)]], BeforeValidator(as_parts)
]


class CalledFunction(Object):
    labels = openai_chat.CALLED_FUNCTION_LABELS

    name: str
    arguments: SchemaText = ""


class ToolCall(Object):
    labels = openai_chat.CALL_LABELS

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def to_proto(self) -> gateway_pb2.ToolCall:
        function = self.function
        return gateway_pb2.ToolCall(id=self.id, name=function.name, arguments=function.arguments)


class Message(Object):
    labels = openai_chat.MESSAGE_LABELS
    neutral = openai_chat.MESSAGE_NEUTRAL

    role: str
    content: Content | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    name: str = ""
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""

    def to_proto(self) -> gateway_pb2.ChatMessage:
        return openai_chat.chat_message(
            role=self.role,
            content=(part.text for part in self.content or ()),
            refusal=self.refusal,
            reasoning=self.reasoning,
            reasoning_content=self.reasoning_content,
            name=self.name,
            tool_calls=[call.to_proto() for call in self.tool_calls],
            tool_call_id=self.tool_call_id,
        )


class Function(Object):
    name: str
    description: str = ""
    parameters: JsonText = ""
    strict: bool = False


class Tool(Object):
    labels = openai_chat.TOOL_LABELS

    type: Literal["function"] = "function"
    function: Function


class FunctionName(Object):
    name: str = Field(min_length=1)


class NamedTool(Object):
    type: Literal["function"] = "function"
    function: FunctionName


def _tool_choice(value: object) -> str | NamedTool:
    if isinstance(value, dict):
        return NamedTool.model_validate(value)
    if isinstance(value, str) and value in TOOL_CHOICES:
        return value
    raise ValueError("Input should be 'auto', 'none', 'required' or a named function")


class ThinkingSwitch(Object):
    """As DeepSeek's API and Anthropic's have it."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


def thinking_budget(given: int | None, thinking: ThinkingSwitch | None) -> int | None:
    """The lower of vLLM's field and Anthropic's. Some templates have no switch to turn off."""
    if thinking and thinking.type == "disabled":
        return 0
    budgets = given, thinking.budget_tokens if thinking else None
    return min((each for each in budgets if each is not None), default=None)


def template_variables(given: str, thinking: ThinkingSwitch | None) -> str:
    if not thinking:
        return given
    # Qwen's, GLM's and Gemma's templates have the first name, and DeepSeek's the second.
    switches = dict.fromkeys(("enable_thinking", "thinking"), thinking.type != "disabled")
    return json.dumps(switches | json.loads(given or "{}"), ensure_ascii=False)


class Conversation(Object):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_CHAT_MESSAGES)]
    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Annotated[str | NamedTool, PlainValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonText = ""
    reasoning_effort: str = ""
    thinking: ThinkingSwitch | None = None
    thinking_token_budget: Count | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def to_chat(self) -> gateway_pb2.Chat:
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                param = f"messages[{index}].content"
                raise InvalidRequest(f"{param}: field required", param=param)
        chat = gateway_pb2.Chat(
            messages=[message.to_proto() for message in self.messages],
            tools=[gateway_pb2.Tool(**dict(tool.function)) for tool in self.tools],
            single_tool_call=not self.parallel_tool_calls,
            template_variables=template_variables(self.chat_template_kwargs, self.thinking),
            reasoning_effort=self.reasoning_effort,
            thinking_token_budget=thinking_budget(self.thinking_token_budget, self.thinking),
            continue_final_message=self.continue_final_message,
        )
        if self.add_generation_prompt is not None:
            chat.add_generation_prompt = self.add_generation_prompt
        if isinstance(self.tool_choice, NamedTool):
            chat.required_tool = self.tool_choice.function.name
        else:
            chat.tool_choice = TOOL_CHOICES[self.tool_choice]
        return chat
