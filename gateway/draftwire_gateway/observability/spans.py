"""What the gateway puts in spans: counts and times, never text."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import Span, set_span_in_context

from draftwire.tracing import Attributes, Tracing, format_traceparent
from draftwire.v1 import gateway_pb2, target_pb2
from draftwire_gateway.batch import Proposal, Rpc, ScheduledSequence, StepResult
from draftwire_gateway.request import Request

# Spans are slow to build, so they wait until the round's text has been written too.
_SPAN_DELAY_SECONDS = 0.001


class RoundTrace:
    """A round's spans, built afterwards from recorded times, for sampled requests only."""

    def __init__(self, tracing: Tracing) -> None:
        self._tracing = tracing
        self._started_ns = time.time_ns()
        # Each sequence's worker spans name these ids as their parents.
        self._verify_ids: dict[int, int] = {}
        self._propose_ids: dict[int, tuple[int, int]] = {}  # Each id has its node budget.
        self.propose_rpc: Rpc[Any] | None = None

    def propose_parent(self, sequence: ScheduledSequence, node_budget: int) -> str:
        span_id = self._tracing.new_span_id()
        self._propose_ids[sequence.sequence_id] = span_id, node_budget
        return _traceparent(sequence, span_id)

    def verify_parent(self, sequence: ScheduledSequence) -> str:
        # Each later step adds one to the id, so it is halved to keep it from overflowing.
        span_id = self._verify_ids[sequence.sequence_id] = self._tracing.new_span_id() // 2 + 1
        return _traceparent(sequence, span_id)

    def record_step(self, step: StepResult) -> None:
        if self._verify_ids:
            asyncio.get_running_loop().call_later(_SPAN_DELAY_SECONDS, self._record_step, step)

    def record_draft_prefill(
        self, sequences: Sequence[ScheduledSequence], rpc: Rpc[Any] | None
    ) -> None:
        """A draft prefill belongs to no round, so its span is a child of the request's."""
        self.propose_rpc = rpc
        for each in sequences:
            if each.request.span:
                self._record_propose(each, set_span_in_context(each.request.span), {})

    def _record_step(self, step: StepResult) -> None:
        for index, proposal in enumerate(step.proposals):
            if span := proposal.sequence.request.span:
                result = step.results[index] if step.results else target_pb2.VerifyResult()
                self._record_round(step, proposal, result, set_span_in_context(span))

    def _record_round(
        self,
        step: StepResult,
        proposal: Proposal,
        result: target_pb2.VerifyResult,
        request: Context,
    ) -> None:
        sequence, rpc = proposal.sequence, step.rpc
        start = step.cache_hits.get(sequence.sequence_id, sequence.start)
        new_tokens = (
            1
            if step.number
            else max(result.outcome.num_computed_tokens - len(result.path) - start, 0)
        )
        proposed = {"draftwire.proposed_tokens": len(proposal.tree)}
        accepted = {"draftwire.accepted_tokens": len(result.path)}
        attributes: dict[str, str | int] = {
            **proposed,
            **accepted,
            "draftwire.request_id": sequence.request.request_id,
            "draftwire.new_tokens": new_tokens,
            "draftwire.batch.items": len(step.proposals),
        }
        if proposal.fallback:
            attributes["draftwire.fallback"] = proposal.fallback.value
        started_ns = rpc.sent_ns if step.number else self._started_ns
        parent = self._tracing.record("round", request, started_ns, rpc.ended_ns, attributes)
        if not step.number:
            self._record_propose(sequence, parent, proposed)
        verified: Attributes = {
            "draftwire.request_id": sequence.request.request_id,
            "draftwire.verified_nodes": result.verified_nodes,
            "draftwire.can_run_cuda_graph": result.can_run_cuda_graph,
        }
        span_id = self._verify_ids[sequence.sequence_id] + step.number
        self._record_rpc("verify", rpc, parent, span_id, {**accepted, **verified})

    def _record_propose(
        self, sequence: ScheduledSequence, parent: Context, attributes: Attributes
    ) -> None:
        if self.propose_rpc and sequence.sequence_id in self._propose_ids:
            span_id, budget = self._propose_ids[sequence.sequence_id]
            named = {"draftwire.request_id": sequence.request.request_id}
            attributes = {**attributes, **named, "draftwire.node_budget": budget}
            self._record_rpc("propose", self.propose_rpc, parent, span_id, attributes)

    def _record_rpc(
        self, name: str, rpc: Rpc[Any], parent: Context, span_id: int, attributes: Attributes
    ) -> None:
        if rpc.response:
            names = ("draftwire.queue_ms", "draftwire.compute_ms", "draftwire.wire_ms")
            times = zip(names, rpc.seconds_by_part(), strict=True)
            attributes = {**attributes, **{key: seconds * 1e3 for key, seconds in times}}
        else:
            attributes = {**attributes, "error.type": "no_response"}
        self._tracing.record(name, parent, rpc.sent_ns, rpc.ended_ns, attributes, span_id=span_id)


def _traceparent(sequence: ScheduledSequence, span_id: int) -> str:
    assert sequence.request.span
    return format_traceparent(sequence.request.span.get_span_context().trace_id, span_id)


def describe_request(span: Span, model: str, request: Request, *, is_chat: bool) -> None:
    span.set_attributes(
        {
            "gen_ai.operation.name": "chat" if is_chat else "text_completion",
            "gen_ai.request.model": model,
            "gen_ai.request.max_tokens": request.max_tokens,
            "gen_ai.request.temperature": request.sampling.temperature,
            "gen_ai.request.top_k": request.sampling.top_k,
            "gen_ai.request.top_p": request.sampling.top_p,
            "gen_ai.usage.input_tokens": len(request.prompt),
        }
    )


def describe_finish(span: Span, finishes: Sequence[gateway_pb2.Finish]) -> None:
    names = (gateway_pb2.FinishReason.Name(finish.reason) for finish in finishes)
    counts = [finish.speculation for finish in finishes]
    span.set_attributes(
        {
            "gen_ai.response.finish_reasons": [
                name.removeprefix("FINISH_REASON_").lower() for name in names
            ],
            "gen_ai.usage.output_tokens": sum(each.usage.completion_tokens for each in finishes),
            "gen_ai.usage.cache_read.input_tokens": finishes[0].cached_tokens,
            "draftwire.rounds": sum(each.rounds for each in counts),
            "draftwire.proposed_tokens": sum(each.proposed_draft_tokens for each in counts),
            "draftwire.accepted_tokens": sum(each.accepted_draft_tokens for each in counts),
        }
    )
