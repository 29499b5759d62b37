"""What the two APIs' requests share: one answer, and a history that comes in blocks."""

from collections.abc import Iterable
from itertools import chain
from typing import Self

from pydantic import model_validator

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.fields import Count, JsonText, unsupported
from draftwire_gateway.entrypoints.http.common.options import GenerationBody
from draftwire_gateway.entrypoints.http.common.structure import Structure
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.templates.history import is_reminder


class AgentRequest(GenerationBody):
    """Takes the completions' options too, except those that its reply has no place for."""

    chat_template_kwargs: JsonText = ""
    thinking_token_budget: Count | None = None

    @model_validator(mode="after")
    def _refuse_what_has_no_place(self) -> Self:
        asked = {
            "n": self.n not in (None, 1),
            "return_token_ids": self.return_token_ids,
            "prompt_logprobs": self.prompt_logprobs is not None,
            "stream_options": self.stream_options.continuous_usage_stats,
        }
        for name, is_asked in asked.items():
            if is_asked:
                raise unsupported(name, "this API has no place for it; /v1/chat/completions has")
        return self

    def _chat_request(
        self, chat: gateway_pb2.Chat, max_tokens: int | None, structure: Structure | None
    ) -> gateway_pb2.GenerateRequest:
        chat.separate_reasoning = True
        request = self._request(chat=chat, max_tokens=max_tokens)
        if structure:
            if request.WhichOneof("structure"):
                raise InvalidRequest.of(None, "an answer can match only one structure")
            setattr(request, *structure)
        return request


class History:
    """Gathers blocks into messages. Neighbouring blocks of one role share a message."""

    def __init__(self) -> None:
        self._turns: list[tuple[gateway_pb2.ChatMessage, list[str], list[str]]] = []

    def text(self, role: str, parts: Iterable[str]) -> None:
        if role == "assistant" and self._turn(role)[0].tool_calls:  # Its text comes before those.
            self._turns.append((gateway_pb2.ChatMessage(role=role), [], []))
        self._turn("system" if role == "developer" else role)[1].extend(parts)

    def reasoning(self, parts: Iterable[str]) -> None:
        if self._turn("assistant")[1]:  # A message shows its thought before its text.
            self._turns.append((gateway_pb2.ChatMessage(role="assistant"), [], []))
        self._turns[-1][2].extend(parts)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        self._turn("assistant")[0].tool_calls.add(id=call_id, name=name, arguments=arguments)

    def result(self, call_id: str, text: str) -> None:
        self._turns.append((gateway_pb2.ChatMessage(role="tool", tool_call_id=call_id), [text], []))

    def clear_thoughts(self, kept_turns: int = 0) -> None:
        """Leaves thoughts only in the last turns that have any. A turn includes its tool loop.

        With no `kept_turns`, only the thoughts that follow the user's last message stay.
        """
        turns: list[list[list[str]]] = [[]]
        for message, texts, thoughts in self._turns:
            if message.role == "user" and not is_reminder("\n".join(texts)):
                turns.append([])
            elif thoughts:
                turns[-1].append(thoughts)
        cleared = [*filter(None, turns)][:-kept_turns] if kept_turns else turns[:-1]
        for thoughts in chain.from_iterable(cleared):
            thoughts.clear()

    def messages(self) -> list[gateway_pb2.ChatMessage]:
        for message, texts, thoughts in self._turns:
            message.content, message.reasoning = "\n".join(texts), "\n".join(thoughts)
        return [message for message, _, _ in self._turns]

    def _turn(self, role: str) -> tuple[gateway_pb2.ChatMessage, list[str], list[str]]:
        if not self._turns or self._turns[-1][0].role != role:
            self._turns.append((gateway_pb2.ChatMessage(role=role), [], []))
        return self._turns[-1]
