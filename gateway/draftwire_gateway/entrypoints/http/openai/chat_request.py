"""The body of /v1/chat/completions."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.conversation import ChatCustomTool, ChatFields
from draftwire_gateway.entrypoints.http.common.fields import (
    Count,
    Items,
    by_type,
    unsupported,
    word_or,
)
from draftwire_gateway.entrypoints.http.common.options import GenerationBody
from draftwire_gateway.entrypoints.http.common.tools import FunctionDefinition, ToolName
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.chat import MAX_TOOLS

_FUNCTION_CALL = word_or(("auto", "none"), by_type({"function": ToolName}, "function"))


class ChatRequest(GenerationBody, ChatFields):
    provider_tools = frozenset({"web_search_options"})

    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None  # The newer name above overrides this one.
    logprobs: bool = False
    top_logprobs: Count = 0
    include_reasoning: bool = True
    # OpenAI had these before `tools` and `tool_choice`.
    functions: Items[FunctionDefinition] = Field(default_factory=list, max_length=MAX_TOOLS)
    function_call: Annotated[str | ToolName, _FUNCTION_CALL] = "auto"

    @model_validator(mode="after")
    def _check_functions(self) -> Self:
        if self.functions and (self.tools or self.tool_choice != "auto"):
            raise unsupported("functions", "it cannot go with tools or tool_choice")
        if isinstance(self.function_call, ToolName) and not self.functions:
            raise unsupported("function_call", "it needs functions")
        return self

    def custom_tools(self) -> set[str]:
        return {tool.function.name for tool in self.tools if isinstance(tool, ChatCustomTool)}

    def to_chat(self) -> gateway_pb2.Chat:
        chat = super().to_chat()
        if self.functions:
            chat.tools.extend(each.to_proto() for each in self.functions)
            chat.single_tool_call = True
            if isinstance(self.function_call, ToolName):
                chat.required_tool = self.function_call.name
            elif self.function_call == "none":
                chat.tool_choice = gateway_pb2.TOOL_CHOICE_NONE
        return chat

    def to_requests(self, default_max_tokens: int) -> list[gateway_pb2.GenerateRequest]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest.of("top_logprobs", "top_logprobs needs logprobs to be true")
        limits = (self.max_completion_tokens, self.max_tokens, default_max_tokens or None)
        request = self._request(
            chat=self.to_chat(),
            max_tokens=next((limit for limit in limits if limit is not None), None),
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return [request]
