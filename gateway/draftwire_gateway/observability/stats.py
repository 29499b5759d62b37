"""One answer's counts and times, for its response and for the gateway's metrics."""

import time

from draftwire.v1 import gateway_pb2, target_pb2
from draftwire_gateway.observability.fallbacks import Fallback
from draftwire_gateway.observability.metrics import Metrics


class Tally:
    def __init__(
        self, metrics: Metrics, prompt_tokens: int, resumed_tokens: int, arrived: float
    ) -> None:
        self.counts = gateway_pb2.SpeculationCounts()
        self._metrics = metrics
        self._prompt_tokens, self._resumed_tokens = prompt_tokens, resumed_tokens
        self.cached_tokens = 0
        self._emitted = 0
        # On the monotonic clock, or zero until they happen.
        self._arrived = arrived
        self._admitted = self._first_token = self._latest_token = 0.0

    def admit(self, cached_tokens: int) -> None:
        """Only the first time counts: a preempted request finds its own tokens in the cache."""
        if not self._admitted:
            cached_tokens = min(cached_tokens, self._prompt_tokens)  # Resumed ones are no prompt.
            self._admitted, self.cached_tokens = time.monotonic(), cached_tokens
            self._metrics.queue_seconds.observe(self._admitted - self._arrived)
            self._metrics.prefix_queries.inc(self._prompt_tokens)
            self._metrics.prefix_hits.inc(cached_tokens)

    def count_round(
        self,
        result: target_pb2.VerifyResult,
        chunk: gateway_pb2.Chunk,
        proposed: int,
        fallback: Fallback | None,
        seconds: tuple[float, float],  # The drafter's and the target's.
    ) -> None:
        counts, metrics, now = self.counts, self._metrics, time.monotonic()
        if self._emitted:
            counts.draft_seconds += seconds[0]
            counts.verify_seconds += seconds[1]
            metrics.inter_token_seconds.observe(now - self._latest_token)
        else:
            self._first_token = now
            metrics.first_token_seconds.observe(now - self._arrived)
            metrics.prompt_tokens.inc(self._prompt_tokens)
        self._latest_token = now
        self._emitted += (emitted := len(chunk.token_ids))
        metrics.generation_tokens.inc(emitted)
        counts.rounds += 1
        if result.can_run_cuda_graph:
            counts.graph_rounds += 1
        if fallback:
            counts.fallback_rounds[fallback.value] += 1
            metrics.fallbacks[fallback].inc()
        if proposed:
            self._count_draft(proposed, len(result.path), chunk.drafted_tokens)

    def _count_draft(self, proposed: int, accepted: int, emitted: int) -> None:
        counts, histogram = self.counts, self.counts.acceptance_histogram
        counts.proposed_draft_tokens += proposed
        counts.accepted_draft_tokens += accepted
        counts.emitted_draft_tokens += emitted
        histogram.extend([0] * (proposed + 1 - len(histogram)))
        histogram[accepted] += 1
        self._metrics.count_draft(proposed, accepted)

    def usage(self) -> gateway_pb2.Usage:
        return gateway_pb2.Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._resumed_tokens + self._emitted,
        )

    def end(self, reason: str) -> None:
        metrics = self._metrics
        metrics.ended[reason].inc()
        if reason in ("abort", "error"):
            metrics.abandoned_tokens.inc(self._emitted)
            return
        metrics.request_seconds.observe(time.monotonic() - self._arrived)
        metrics.request_prompt_tokens.observe(self._prompt_tokens)
        metrics.request_generation_tokens.observe(self._emitted)
        if self._emitted:
            decoding = self._latest_token - self._first_token
            metrics.prefill_seconds.observe(self._first_token - self._admitted)
            metrics.decode_seconds.observe(decoding)
            if self._emitted > 1:
                metrics.seconds_per_token.observe(decoding / (self._emitted - 1))
