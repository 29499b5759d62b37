"""Splits a chat's answer into reasoning, text and tool calls."""

from draftwire.v1 import gateway_pb2
from draftwire.v1.gateway_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS, FinishReason
from draftwire_gateway.outputs.reasoning import ReasoningParser
from draftwire_gateway.outputs.tool_calls import ThoughtCallParser, ToolCallParser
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
        self._shown_thought_length = 0
        self._tools: ToolCallParser | None = None
        self._thought_tools: ThoughtCallParser | None = None
        if format := parsing.tool_format:
            tools, single, streams = parsing.tools, parsing.single_tool_call, parsing.streams_calls
            self._tools = ToolCallParser(
                format, tools, single=single, streams=streams, origin=origin
            )
            if parsing.prefill:
                self._tools.prefill(parsing.prefill)
            if format.open and not parsing.reasoning.framing:
                self._thought_tools = ThoughtCallParser(
                    format, tools, streams=streams, origin=origin
                )

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning.tokens if self._parsing.separates else 0

    def feed(self, piece: str, reason: FinishReason | None) -> str:
        """Takes one token's text, and returns what is now known to be the answer's.

        `reason` is why the answer ends with this token, if it does.
        """
        was_thinking, is_last = self._reasoning.is_thinking, bool(reason)
        thought, text = self._reasoning.feed(piece, is_last=is_last)
        if thought or was_thinking:
            thought = self._without_last_calls(thought, reason)
        if self._tools and (text or is_last):
            text = self._tools.feed(text, is_last=is_last)
        if not thought:
            return text
        if self._parsing.separates:
            self._thought.append(thought)
            return text
        for marker in self._parsing.skipped_markers:
            thought = thought.replace(marker, "")
        self._shown_thought_length += len(thought)
        return thought + text

    def finish_reason(self, reason: FinishReason | None) -> FinishReason | None:
        """An incomplete call must not be run, so an answer that has one does not end in calls."""
        tools = self._tools
        if not (tools and tools.count):
            return reason
        if tools.has_incomplete_call:
            return reason or (FINISH_REASON_STOP if tools.stopped else None)
        return FINISH_REASON_TOOL_CALLS if tools.stopped or reason == FINISH_REASON_STOP else reason

    def move_into(self, chunk: gateway_pb2.Chunk) -> None:
        """Moves the reasoning and the calls since the last chunk."""
        if self._thought:
            chunk.reasoning, self._thought = "".join(self._thought), []
        if self._tools and self._tools.calls:
            for piece in self._tools.calls if self._parsing.streams_calls else ():
                piece.text_offset += self._shown_thought_length
            chunk.tool_calls.extend(self._tools.calls)
            self._tools.calls.clear()

    def _without_last_calls(self, thought: str, reason: FinishReason | None) -> str:
        """Some models go from a thought straight to their calls, and never close it."""
        if not ((found := self._thought_tools) and self._tools):
            return thought
        may_end_in_calls = self._reasoning.is_thinking and reason in (None, FINISH_REASON_STOP)
        thought = found.feed(thought, is_last=may_end_in_calls and bool(reason))
        if not may_end_in_calls:
            return thought + found.as_thought()
        if reason:
            self._tools.calls = found.calls[:1] if self._parsing.single_tool_call else found.calls
            self._tools.count = len(self._tools.calls)
            for call in self._tools.calls:
                call.text_offset = 0
        return thought
