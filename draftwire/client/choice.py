"""One answer, put together from its chunks."""

from typing import Any, cast

from draftwire.v1 import gateway_pb2


class Choice:
    """What has arrived of one of a request's answers."""

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self.logprobs: list[gateway_pb2.Logprobs] = []
        self._calls: list[list[gateway_pb2.ToolCall]] = []
        self._pieces: list[str] = []
        self._reasoning: list[str] = []
        self._events: dict[str, Any] = {}

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def reasoning(self) -> str:
        """It is empty under `--reasoning-parser none`, unless the request keeps it apart."""
        return "".join(self._reasoning)

    @property
    def tool_calls(self) -> list[gateway_pb2.ToolCall]:
        return list(map(_joined, self._calls))

    @property
    def finish(self) -> gateway_pb2.Finish:
        """The finish reason and the counts. Available once the stream is read to its end."""
        return cast(gateway_pb2.Finish, self._event("finish"))

    def _event(self, kind: str) -> object:
        if kind not in self._events:
            raise RuntimeError(f"the stream's {kind} has not arrived; read the stream first")
        return self._events[kind]

    def _add(self, chunk: gateway_pb2.Chunk) -> None:
        self._pieces.append(chunk.text)
        if chunk.reasoning:
            self._reasoning.append(chunk.reasoning)
        self.token_ids.extend(chunk.token_ids)
        self.logprobs.extend(chunk.logprobs)
        for piece in chunk.tool_calls:
            if piece.name or not self._calls:  # A resumed stream may start within a call.
                self._calls.append([])
            self._calls[-1].append(piece)


def _joined(pieces: list[gateway_pb2.ToolCall]) -> gateway_pb2.ToolCall:
    call = gateway_pb2.ToolCall()
    call.CopyFrom(pieces[0])
    call.arguments, call.complete = "".join(each.arguments for each in pieces), pieces[-1].complete
    return call
