"""A Converse call: each turn continues the one before, whose KV is held in between."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from opentelemetry.trace import Span

from draftwire.client.choice import Choice
from draftwire.v1 import gateway_pb2
from draftwire_gateway.core.sequence import Sequence
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.gateway import Gateway
from draftwire_gateway.outputs.processor import OutputProcessor


class Conversation:
    """Holding KV only keeps the prefix cache from evicting it, so a turn's text is always what
    the whole prompt would give in a request of its own."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._messages: list[gateway_pb2.ChatMessage] = []
        self._latest: Sequence | None = None
        self._latest_output: OutputProcessor | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def answer(
        self, turn: gateway_pb2.GenerateRequest, span: Span
    ) -> AsyncGenerator[gateway_pb2.GenerateResponse, None]:
        is_chat, previous = turn.HasField("chat"), self._latest
        if turn.n > 1:
            raise InvalidRequest.of(
                "n", "a conversation has one answer to each turn, so n must be 1"
            )
        if previous and is_chat != bool(self._messages):
            raise InvalidRequest.of(
                None, "a conversation cannot mix chat turns with text or token ids"
            )
        if is_chat:
            self._messages += turn.chat.messages
            turn.chat.ClearField("messages")
            turn.chat.messages.extend(self._messages)

        last = None if is_chat else self._latest_output
        earlier = [*last.request.prompt, *last.token_ids] if last else []
        chunks = []
        events = self._gateway.generate(
            turn, span, is_turn=True, earlier=earlier, on_start=self._hold
        )
        try:
            async with aclosing(events):
                async for event in events:
                    chunks.append(event.chunk)
                    yield event
        finally:
            self._release(previous)
        if is_chat and self._latest_output:
            reply = _reply([self._latest_output.replayed, *chunks], turn.chat.stream_tool_calls)
            if turn.chat.continue_final_message:
                reply = _continued(self._messages.pop(), reply)
            self._messages.append(reply)
        timeout = self._gateway.options.conversation_timeout
        self._timer = asyncio.get_running_loop().call_later(timeout, self.close)

    def close(self) -> None:
        """Lets go of the KV. A later turn still works, from the cache or from its tokens."""
        self._cancel_timer()
        self._release(self._latest)

    def _hold(self, sequence: Sequence, output: OutputProcessor) -> None:
        self._cancel_timer()
        sequence.previous_turn_id = self._latest.id if self._latest else None
        self._latest, self._latest_output, sequence.keeps_kv = sequence, output, True

    def _release(self, sequence: Sequence | None) -> None:
        if sequence:
            self._gateway.fleet.router.release_retained(sequence)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()


def _reply(chunks: list[gateway_pb2.Chunk], streams_calls: bool) -> gateway_pb2.ChatMessage:
    choice = Choice()
    for chunk in chunks:
        choice._add(chunk)
    calls = [call for call in choice.tool_calls if call.complete or not streams_calls]
    return gateway_pb2.ChatMessage(
        role="assistant", content=choice.text, reasoning=choice.reasoning, tool_calls=calls
    )


def _continued(
    start: gateway_pb2.ChatMessage, rest: gateway_pb2.ChatMessage
) -> gateway_pb2.ChatMessage:
    return gateway_pb2.ChatMessage(
        role=start.role,
        name=start.name,
        tool_call_id=start.tool_call_id,
        content=start.content + rest.content,
        reasoning=start.reasoning + rest.reasoning,
        tool_calls=[*start.tool_calls, *rest.tool_calls],
    )
