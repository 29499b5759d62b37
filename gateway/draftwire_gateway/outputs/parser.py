"""Splits a chat's answer into reasoning, text and tool calls."""

from draftwire.v1 import gateway_pb2
from draftwire_gateway.outputs.reasoning import ReasoningParser
from draftwire_gateway.outputs.tool_calls import ToolCallParser
from draftwire_gateway.request import Parsing, Thought


class AnswerParser:
    """Even reasoning that stays in the text is found, since a call within it is not a call."""

    def __init__(self, parsing: Parsing, origin: int) -> None:
        self._parsing = parsing
        self._reasoning = ReasoningParser(
            parsing.reasoning,
            is_open=parsing.thought is Thought.OPEN,
            verbatim=not parsing.separates,
        )
        self._thought: list[str] = []
        self._tools: ToolCallParser | None = None
        if parsing.tool_format:
            self._tools = ToolCallParser(
                parsing.tool_format, parsing.tools, single=parsing.single_tool_call, origin=origin
            )

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning.tokens if self._parsing.separates else 0

    def feed(self, piece: str, *, is_last: bool) -> str:
        """Takes one token's text, and returns what is now known to be the answer's."""
        thought, text = self._reasoning.feed(piece, is_last=is_last)
        if self._tools and (text or is_last):
            text = self._tools.feed(text, is_last=is_last)
        if not thought:
            return text
        if self._parsing.separates:
            self._thought.append(thought)
            return text
        for marker in self._parsing.skipped_markers:
            thought = thought.replace(marker, "")
        return thought + text

    def ends_with_calls(self, *, has_stopped: bool) -> bool:
        tools = self._tools
        return tools is not None and (tools.stopped or (has_stopped and tools.count > 0))

    def move_into(self, chunk: gateway_pb2.Chunk) -> None:
        """The reasoning and the calls since the last chunk."""
        if self._thought:
            chunk.reasoning, self._thought = "".join(self._thought), []
        if self._tools and self._tools.calls:
            chunk.tool_calls.extend(self._tools.calls)
            self._tools.calls.clear()
