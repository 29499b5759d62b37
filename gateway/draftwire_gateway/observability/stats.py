"""One sequence's counts and times, for its response and for the gateway's metrics."""

import time

from draftwire.v1 import gateway_pb2, target_pb2
from draftwire_gateway.batch import Proposal
from draftwire_gateway.observability.metrics import Metrics


class SequenceStats:
    def __init__(self, metrics: Metrics, prompt_tokens: int, arrived: float) -> None:
        self._metrics, self.prompt_tokens = metrics, prompt_tokens
        self.cached_tokens, self.reason = 0, ""
        self.counts, self.emitted = gateway_pb2.SpeculationCounts(), 0
        # These times are on the monotonic clock, and are zero until their event happens.
        self._arrived = arrived
        self.scheduled = self._first_token = self._latest_token = 0.0

    def note_scheduled(self, scheduled: float, cached_tokens: int) -> None:
        self.scheduled, self.cached_tokens = scheduled, cached_tokens
        self._metrics.queue_seconds.observe(scheduled - self._arrived)
        self._metrics.prefix_queries.inc(self.prompt_tokens)
        self._metrics.prefix_hits.inc(cached_tokens)

    def count_round(
        self,
        proposal: Proposal,
        result: target_pb2.VerifyResult,
        chunk: gateway_pb2.Chunk,
        verify_seconds: float,
    ) -> None:
        counts, metrics, now = self.counts, self._metrics, time.monotonic()
        if self.emitted:
            counts.draft_seconds += proposal.draft_seconds
            counts.verify_seconds += verify_seconds
            metrics.inter_token_seconds.observe(now - self._latest_token)
        else:
            self._first_token = now
            metrics.first_token_seconds.observe(now - self._arrived)
            metrics.prompt_tokens.inc(self.prompt_tokens)
        self._latest_token = now
        self.emitted += (emitted := len(chunk.token_ids))
        metrics.generation_tokens.inc(emitted)
        counts.rounds += 1
        counts.graph_rounds += result.can_run_cuda_graph
        if fallback := proposal.fallback:
            counts.fallback_rounds[fallback] += 1
            metrics.fallbacks[fallback].inc()
        if proposed := len(proposal.tree):
            histogram, accepted = counts.acceptance_histogram, len(result.path)
            counts.proposed_draft_tokens += proposed
            counts.accepted_draft_tokens += accepted
            counts.emitted_draft_tokens += chunk.drafted_tokens
            if predicted := proposal.predicted:
                ran = sum(node <= result.verified_nodes for node in predicted)
                kept = len(set(predicted).intersection(result.path[: chunk.drafted_tokens]))
                counts.accepted_prediction_tokens += kept
                counts.rejected_prediction_tokens += ran - kept
            histogram.extend([0] * (proposed + 1 - len(histogram)))
            histogram[accepted] += 1
            metrics.count_draft(proposed, accepted)

    def end(self, reason: str) -> None:
        self.reason, metrics = reason, self._metrics
        metrics.ended[reason].inc()
        if reason in ("abort", "error"):
            metrics.abandoned_tokens.inc(self.emitted)
            return
        metrics.request_seconds.observe(time.monotonic() - self._arrived)
        metrics.request_prompt_tokens.observe(self.prompt_tokens)
        metrics.request_generation_tokens.observe(self.emitted)
        if self.emitted:
            decoding = self._latest_token - self._first_token
            metrics.prefill_seconds.observe(self._first_token - self.scheduled)
            metrics.decode_seconds.observe(decoding)
            if self.emitted > 1:
                metrics.seconds_per_token.observe(decoding / (self.emitted - 1))
