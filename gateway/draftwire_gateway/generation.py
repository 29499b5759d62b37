"""One request's state while it is served."""

import asyncio

from opentelemetry.trace import Span

from draftwire.v1 import common_pb2, gateway_pb2, target_pb2
from draftwire_gateway.answer import Answer
from draftwire_gateway.errors import RequestError
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.requests import Request


class Generation:
    """`tokens` is the truth: the prompt, then what was emitted.

    The target has KV for `tokens[:target_held]`, and `target_held < len(tokens)` until the end,
    since the last token is the next tree's root. Setting it to zero is all that preemption or a
    lost target takes.
    """

    def __init__(self, sequence_id: int, request: Request, answer: Answer, span: Span) -> None:
        self.sequence_id = sequence_id
        self.request = request
        self.span = span
        self.tokens = list(request.prompt)
        self.target_held = 0
        self.done = False
        # Unbounded, so that a slow reader holds up nobody. The context limits its length.
        self.events: asyncio.Queue[gateway_pb2.GenerateResponse | RequestError] = asyncio.Queue()
        self._answer = answer
        self._counts = gateway_pb2.SpeculationCounts()
        self._sampling = request.sampling.to_proto()
        self._finish_if_over()

    @property
    def emitted(self) -> int:
        return self._answer.length

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - self.emitted

    def update(self, held: int, end: int, traceparent: str) -> common_pb2.SequenceUpdate:
        return common_pb2.SequenceUpdate(
            sequence_id=self.sequence_id,
            held=held,
            token_ids=self.tokens[held:end],
            sampling=self._sampling,
            traceparent=traceparent,
        )

    def count_time(self, draft_seconds: float, verify_seconds: float) -> None:
        self._counts.draft_seconds += draft_seconds
        self._counts.verify_seconds += verify_seconds

    def commit(
        self, result: target_pb2.VerifyResult, proposed: int, fallback: Fallback | None
    ) -> None:
        chunk = self._answer.commit(result.token_ids)
        self.tokens += chunk.token_ids
        counts = self._counts
        counts.rounds += 1
        counts.proposed_draft_tokens += proposed
        counts.accepted_draft_tokens += len(result.path)
        counts.emitted_draft_tokens += chunk.drafted_tokens
        counts.graph_rounds += result.can_run_cuda_graph
        if fallback:
            counts.fallback_rounds[fallback.value] += 1
        self.events.put_nowait(gateway_pb2.GenerateResponse(chunk=chunk))
        self._finish_if_over()

    def fail(self, error: RequestError) -> None:
        self.done = True
        self.events.put_nowait(error)

    def _finish_if_over(self) -> None:
        if self._answer.finish_reason:
            self.done = True
            usage = gateway_pb2.Usage(
                prompt_tokens=len(self.request.prompt), completion_tokens=self.emitted
            )
            finish = gateway_pb2.Finish(
                reason=self._answer.finish_reason, usage=usage, speculation=self._counts
            )
            self.events.put_nowait(gateway_pb2.GenerateResponse(finish=finish))
