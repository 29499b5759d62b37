"""Messages and tools as OpenAI writes them, read as a Chat."""

import json
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainValidator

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

TOOL_CHOICES = {
    "auto": gateway_pb2.TOOL_CHOICE_UNSPECIFIED,
    "none": gateway_pb2.TOOL_CHOICE_NONE,
    "required": gateway_pb2.TOOL_CHOICE_REQUIRED,
}


class TextPart(Object):
    # What clients keep on a part of an earlier answer, from LangChain's `id` to Anthropic's
    # `citations`. The text is whole without them.
    labels = frozenset(
        ["annotations", "citations", "extras", "id", "index", "logprobs", "parsed", "parsed_output"]
    )

    type: str
    text: str


class RefusalPart(Object):
    type: str
    text: str = Field(alias="refusal")


# The names of a text part in OpenAI's two APIs, which clients mix.
_PARTS = dict.fromkeys(("text", "input_text", "output_text"), TextPart) | {"refusal": RefusalPart}
Content = Annotated[
    Items[Annotated[TextPart | RefusalPart, by_type(_PARTS)]], BeforeValidator(as_parts)
]


class CalledFunction(Object):
    labels = frozenset({"parsed_arguments"})  # The openai package's own copy of `arguments`.

    name: str
    arguments: SchemaText = ""


class ToolCall(Object):
    # Left over from putting a stream together, from LiteLLM, and from Gemini's answers.
    labels = frozenset({"index", "provider_specific_fields", "extra_content"})

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def to_proto(self) -> gateway_pb2.ToolCall:
        function = self.function
        return gateway_pb2.ToolCall(id=self.id, name=function.name, arguments=function.arguments)


class Message(Object):
    # Clients' own notes and copies, and other providers' signed forms of the reasoning.
    labels = frozenset(
        [
            "annotations",
            "extra_content",
            "id",
            "parsed",
            "provider_specific_fields",
            "reasoning_details",
            "reasoning_items",
            "status",
            "thinking_blocks",
        ]
    )
    neutral: ClassVar = {"images": ([],), "prefix": (False,)}

    role: str
    content: Content | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    name: str = ""
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""

    def to_proto(self) -> gateway_pb2.ChatMessage:
        return gateway_pb2.ChatMessage(
            # OpenAI's newer name for the same role, which open models were not trained on.
            role="system" if self.role == "developer" else self.role,
            content="\n".join(part.text for part in self.content or ()) or self.refusal,
            reasoning=self.reasoning or self.reasoning_content,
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
    labels = frozenset({"defer_loading"})  # It saves context, and the model sees every tool.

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
