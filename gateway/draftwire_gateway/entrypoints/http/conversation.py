"""Messages and tools as OpenAI writes them, read as a Chat."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.fields import Items, JsonText, Object, SchemaText
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.chat import MAX_CHAT_MESSAGES, MAX_TOOLS

_TOOL_CHOICES = {
    "auto": gateway_pb2.TOOL_CHOICE_UNSPECIFIED,
    "none": gateway_pb2.TOOL_CHOICE_NONE,
    "required": gateway_pb2.TOOL_CHOICE_REQUIRED,
}


class TextPart(Object):
    type: Literal["text"]
    text: str


def _as_parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of text parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class CalledFunction(Object):
    labels = frozenset({"parsed_arguments"})  # The openai package's own copy of `arguments`.

    name: str
    arguments: SchemaText = ""


class ToolCall(Object):
    labels = frozenset({"index"})  # Left over from putting a stream together.

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def to_proto(self) -> gateway_pb2.ToolCall:
        function = self.function
        return gateway_pb2.ToolCall(id=self.id, name=function.name, arguments=function.arguments)


class Message(Object):
    labels = frozenset({"parsed"})  # The openai package's own copy of `content`.
    neutral: ClassVar = {"annotations": ([],), "reasoning": ("",), "reasoning_content": ("",)}

    role: str
    content: Annotated[Items[TextPart], BeforeValidator(_as_parts)] | None = None
    name: str = ""
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""

    def to_proto(self) -> gateway_pb2.ChatMessage:
        return gateway_pb2.ChatMessage(
            # OpenAI's newer name for the same role, which open models were not trained on.
            role="system" if self.role == "developer" else self.role,
            content="\n".join(part.text for part in self.content or ()),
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
    if isinstance(value, str) and value in _TOOL_CHOICES:
        return value
    raise ValueError("Input should be 'auto', 'none', 'required' or a named function")


class Conversation(Object):
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "add_special_tokens": (False,),
    }

    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_CHAT_MESSAGES)]
    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Annotated[str | NamedTool, PlainValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonText = ""

    def to_chat(self) -> gateway_pb2.Chat:
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                param = f"messages[{index}].content"
                raise InvalidRequest(f"{param}: field required", param=param)
        chat = gateway_pb2.Chat(
            messages=[message.to_proto() for message in self.messages],
            tools=[gateway_pb2.Tool(**dict(tool.function)) for tool in self.tools],
            single_tool_call=not self.parallel_tool_calls,
            template_variables=self.chat_template_kwargs,
        )
        if isinstance(self.tool_choice, NamedTool):
            chat.required_tool = self.tool_choice.function.name
        else:
            chat.tool_choice = _TOOL_CHOICES[self.tool_choice]
        return chat
