"""What the gateway puts in spans: counts and times, never text."""

import time
from collections.abc import Sequence

from opentelemetry.trace import Span, set_span_in_context

from draftwire.tracing import Attributes, Tracing, format_traceparent
from draftwire.v1 import draft_pb2, gateway_pb2, target_pb2
from draftwire_gateway.core.scheduler import Turn
from draftwire_gateway.inputs.validation import Request
from draftwire_gateway.workers.stream import Hop


class RoundTrace:
    """A round's spans, built afterwards from recorded times, for sampled requests only."""

    def __init__(self, tracing: Tracing) -> None:
        self._tracing = tracing
        self._started_ns = time.time_ns()
        self._span_ids: dict[tuple[str, int], int] = {}
        self._budgets: dict[int, int] = {}
        self.propose_hop: Hop[draft_pb2.ProposeResponse] | None = None

    @property
    def is_sampled(self) -> bool:
        return bool(self._span_ids)

    def propose_parent(self, turn: Turn, node_budget: int) -> str:
        self._budgets[turn.generation.sequence_id] = node_budget
        return self._traceparent("propose", turn)

    def verify_parent(self, turn: Turn) -> str:
        return self._traceparent("verify", turn)

    def _traceparent(self, hop: str, turn: Turn) -> str:
        span = turn.generation.span
        if not (span.is_recording() and (context := span.get_span_context()).trace_flags.sampled):
            return ""
        span_id = self._span_ids[hop, turn.generation.sequence_id] = self._tracing.new_span_id()
        return format_traceparent(context.trace_id, span_id)

    def record(self, turns: Sequence[Turn], verify_hop: Hop[target_pb2.VerifyResponse]) -> None:
        results = verify_hop.response.results if verify_hop.response else None
        for index, turn in enumerate(turns):
            if ("verify", turn.generation.sequence_id) in self._span_ids:
                result = results[index] if results else target_pb2.VerifyResult()
                self._record_turn(turn, result, verify_hop, len(turns))

    def record_apart(self, turns: Sequence[Turn]) -> None:
        """For a draft prefill, which is no step of a round."""
        for turn in turns:
            sequence_id, hop = turn.generation.sequence_id, self.propose_hop
            if hop and (span_id := self._span_ids.get(("propose", sequence_id))):
                request = set_span_in_context(turn.generation.span)
                details = {"draftwire.node_budget": self._budgets[sequence_id], **_times(hop)}
                self._tracing.record(
                    "propose", request, hop.sent_ns, hop.ended_ns, details, span_id=span_id
                )

    def _record_turn(
        self,
        turn: Turn,
        result: target_pb2.VerifyResult,
        verify_hop: Hop[target_pb2.VerifyResponse],
        batch_size: int,
    ) -> None:
        proposed = {"draftwire.proposed_tokens": len(turn.tree)}
        accepted = {"draftwire.accepted_tokens": len(result.path)}
        attributes: dict[str, str | int] = {
            **proposed,
            **accepted,
            "draftwire.new_tokens": turn.end - turn.start,
            "draftwire.batch.items": batch_size,
        }
        if turn.fallback:
            attributes["draftwire.fallback"] = turn.fallback.value
        request = set_span_in_context(turn.generation.span)
        parent = self._tracing.record(
            "round", request, self._started_ns, verify_hop.ended_ns, attributes
        )
        budget = self._budgets.get(turn.generation.sequence_id, 0)
        verified = {
            "draftwire.verified_nodes": result.verified_nodes,
            "draftwire.can_run_cuda_graph": result.can_run_cuda_graph,
        }
        for name, hop, counts in (
            ("propose", self.propose_hop, {**proposed, "draftwire.node_budget": budget}),
            ("verify", verify_hop, accepted | verified),
        ):
            span_id = self._span_ids.get((name, turn.generation.sequence_id))
            if hop and span_id:
                details = {**counts, **_times(hop)}
                self._tracing.record(
                    name, parent, hop.sent_ns, hop.ended_ns, details, span_id=span_id
                )


def _times(hop: Hop[draft_pb2.ProposeResponse] | Hop[target_pb2.VerifyResponse]) -> Attributes:
    if hop.response is None:
        return {"error.type": "no_response"}
    queue, compute, wire = hop.seconds_by_part()
    return {
        "draftwire.queue_ms": queue * 1e3,
        "draftwire.compute_ms": compute * 1e3,
        "draftwire.wire_ms": wire * 1e3,
    }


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
