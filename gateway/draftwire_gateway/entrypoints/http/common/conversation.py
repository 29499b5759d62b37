"""Messages and tools as OpenAI writes them, read as a Chat."""

import json
from typing import Annotated, Literal

from pydantic import Field

from draftwire import openai_chat
from draftwire.openai_chat import TOOL_CHOICES
from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.content import MediaCheck, MixedContent
from draftwire_gateway.entrypoints.http.common.fields import (
    Arguments,
    Count,
    Items,
    JsonText,
    Object,
    by_type,
    word_or,
)
from draftwire_gateway.entrypoints.http.common.tools import (
    AS_ARGUMENTS,
    PROVIDER_TOOLS,
    WITHOUT_LEFT_OUT,
    CustomDefinition,
    FunctionDefinition,
    ToolList,
    ToolName,
)
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.formats.template_variables import KEEP_THOUGHTS, THINKING_SWITCHES
from draftwire_gateway.inputs.chat import MAX_CHAT_MESSAGES, MAX_TOOLS


class CalledFunction(Object):
    labels = openai_chat.CALLED_FUNCTION_LABELS

    name: str
    arguments: Arguments = ""


class CalledCustomTool(CalledFunction):
    arguments: Annotated[str, AS_ARGUMENTS] = Field(alias="input")


class ChatCall(Object):
    labels = openai_chat.CALL_LABELS

    id: str = ""
    type: str
    function: CalledFunction

    def to_proto(self) -> gateway_pb2.ToolCall:
        return gateway_pb2.ToolCall(id=self.id, **dict(self.function))


class ChatCustomCall(ChatCall):
    function: CalledCustomTool = Field(alias="custom")


_CALLS = by_type({"function": ChatCall, "custom": ChatCustomCall}, "function")


class OpenAIMessage(Object):
    labels = openai_chat.MESSAGE_LABELS
    neutral = openai_chat.MESSAGE_NEUTRAL | {"audio": (), "partial": (False,)}

    role: str
    content: MixedContent | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    name: str = ""
    tool_calls: Items[Annotated[ChatCall, _CALLS]] = Field(default_factory=list)
    tool_call_id: str = ""
    function_call: CalledFunction | None = None  # OpenAI had this before tool_calls.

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


class ChatTool(Object):
    labels = openai_chat.TOOL_LABELS

    type: str
    function: FunctionDefinition


class ChatCustomTool(ChatTool):
    function: CustomDefinition = Field(alias="custom")  # type: ignore[assignment]


class NamedTool(Object):
    type: str
    function: ToolName


class NamedCustomTool(NamedTool):
    function: ToolName = Field(alias="custom")


_NAMED: dict[str, type[Object]] = {"function": NamedTool, "custom": NamedCustomTool}


class ChatAllowedTools(Object):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[
        Items[Annotated[NamedTool, by_type(_NAMED | PROVIDER_TOOLS)]], WITHOUT_LEFT_OUT
    ]


class AllowedChoice(Object):
    type: str
    allowed_tools: ChatAllowedTools


_CHOICE = word_or(TOOL_CHOICES, by_type(_NAMED | {"allowed_tools": AllowedChoice}, "function"))
_TOOL = by_type({"function": ChatTool, "custom": ChatCustomTool, **PROVIDER_TOOLS}, "function")


class ThinkingSwitch(Object):
    """DeepSeek's API and Anthropic's both have this object."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


def thinking_budget(given: int | None, thinking: ThinkingSwitch | None) -> int | None:
    """Returns the lower of vLLM's field and Anthropic's. Not every template has a switch."""
    if thinking and thinking.type == "disabled":
        return 0
    budgets = given, thinking.budget_tokens if thinking else None
    return min((each for each in budgets if each is not None), default=None)


def template_variables(
    given: str, thinking: ThinkingSwitch | None, keeps_thoughts: bool = False
) -> str:
    switches = dict.fromkeys(THINKING_SWITCHES, thinking.type != "disabled") if thinking else {}
    if keeps_thoughts:
        switches[KEEP_THOUGHTS] = True
    if not switches:
        return given
    return json.dumps(switches | json.loads(given or "{}"), ensure_ascii=False)


class ChatFields(Object):
    messages: Annotated[Items[OpenAIMessage], Field(min_length=1, max_length=MAX_CHAT_MESSAGES)]
    tools: Annotated[
        Items[Annotated[ChatTool, _TOOL]], Field(max_length=MAX_TOOLS), WITHOUT_LEFT_OUT
    ] = Field(default_factory=list)
    tool_choice: Annotated[str | NamedTool | AllowedChoice, _CHOICE] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonText = ""
    reasoning_effort: str = ""
    thinking: ThinkingSwitch | None = None
    thinking_token_budget: Count | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def to_chat(self) -> gateway_pb2.Chat:
        chat = gateway_pb2.Chat(
            messages=self._messages(),
            single_tool_call=not self.parallel_tool_calls,
            template_variables=template_variables(self.chat_template_kwargs, self.thinking),
            reasoning_effort=self.reasoning_effort,
            thinking_token_budget=thinking_budget(self.thinking_token_budget, self.thinking),
            continue_final_message=self.continue_final_message,
        )
        if self.add_generation_prompt is not None:
            chat.add_generation_prompt = self.add_generation_prompt
        self._add_tools(chat)
        return chat

    def _messages(self) -> list[gateway_pb2.ChatMessage]:
        messages, media, call_id = [], MediaCheck(), ""
        for index, given in enumerate(self.messages):
            path, message = f"messages[{index}]", given.to_proto()
            if given.content is None and given.role not in ("assistant", "function"):
                raise InvalidRequest.of(f"{path}.content", f"{path}.content: field required")
            if given.role in ("tool", "function"):
                media.result(given.content or ())
            else:
                media.content(given.content or (), path)
            if call := given.function_call:
                call_id = f"call{index:05}"  # Mistral's templates need nine letters and digits.
                message.tool_calls.add(id=call_id, name=call.name, arguments=call.arguments)
            if given.role == "function":
                message.role, message.tool_call_id = "tool", call_id
            messages.append(message)
        return messages

    def _add_tools(self, chat: gateway_pb2.Chat) -> None:
        tools, choice = ToolList[gateway_pb2.Tool](), self.tool_choice
        for tool in self.tools:
            tools.define(tool.function.to_proto(), tool.function.name)
        if isinstance(choice, AllowedChoice):
            tools.keep_only(each.function.name for each in choice.allowed_tools.tools)
            choice = choice.allowed_tools.mode
        chat.tools.extend(tools.enabled().values())
        if isinstance(choice, NamedTool):
            chat.required_tool = choice.function.name
        else:
            chat.tool_choice = TOOL_CHOICES[choice]
