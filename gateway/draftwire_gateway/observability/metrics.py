"""The gateway's Prometheus metrics. Those named `vllm:` mean what they mean in vLLM."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from draftwire.v1 import common_pb2
from draftwire_gateway.batch import Rpc, StepResult
from draftwire_gateway.errors import InvalidRequest, Overloaded
from draftwire_gateway.fallback import Fallback

_STEPS = (1, 2, 5)
_SECONDS = [step / 1e4 * 10**power for power in range(7) for step in _STEPS]
_TOKENS = [step * 10**power for power in range(6) for step in _STEPS]
_RPC_PARTS = ("queue", "compute", "wire")

Loads = Callable[[], list[common_pb2.WorkerLoad]]  # It lists the replicas that are up.


class Metrics:
    def __init__(self, model: str) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        # vLLM's dashboards select by both.
        self._labels = {"model_name": model, "engine": "0"}
        counter = partial(self._series, Counter)
        seconds = partial(self._series, Histogram, buckets=_SECONDS)
        tokens = partial(self._series, Histogram, buckets=_TOKENS)

        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached ones included.")
        self.generation_tokens = counter("vllm:generation_tokens", "Emitted tokens.")
        self.prefix_queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up.")
        self.prefix_hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the cache.")
        self.preemptions = counter("vllm:num_preemptions", "Requests that gave up their KV.")
        self.moved = counter("draftwire_moved_requests", "Unfinished when their target was lost.")
        self.recomputed_tokens = counter(
            "draftwire_recalled_tokens", "Tokens whose hidden states the target recomputed."
        )
        self.abandoned_tokens = counter(
            "draftwire_abandoned_tokens", "Emitted tokens of answers that were cancelled or failed."
        )
        self.queue_seconds = seconds("vllm:request_queue_time_seconds", "Arrival to admission.")
        self.prefill_seconds = seconds("vllm:request_prefill_time_seconds", "Admission to token 1.")
        self.decode_seconds = seconds("vllm:request_decode_time_seconds", "First to last token.")
        self.first_token_seconds = seconds(
            "vllm:time_to_first_token_seconds", "Arrival to token 1."
        )
        self.request_seconds = seconds("vllm:e2e_request_latency_seconds", "Arrival to finish.")
        self.inter_token_seconds = seconds("vllm:inter_token_latency_seconds", "Between chunks.")
        self.seconds_per_token = seconds(
            "vllm:request_time_per_output_token_seconds", "An answer's mean, after its first token."
        )
        self.request_prompt_tokens = tokens("vllm:request_prompt_tokens", "Prompt lengths.")
        self.request_generation_tokens = tokens("vllm:request_generation_tokens", "Answer lengths.")

        self._drafts = counter("vllm:spec_decode_num_drafts", "Trees that were verified.")
        self._proposed = counter("vllm:spec_decode_num_draft_tokens", "Proposed draft tokens.")
        self._accepted = counter("vllm:spec_decode_num_accepted_tokens", "Accepted draft tokens.")
        self._at_position = self._family(
            Counter, "vllm:spec_decode_num_accepted_tokens_per_pos", "By depth.", "position"
        )
        self._accepted_by_position: list[Counter] = []

        ended = self._family(Counter, "vllm:request_success", "Ended answers.", "finished_reason")
        self.ended = {reason: ended(reason) for reason in ("stop", "length", "abort", "error")}
        refused = self._family(Counter, "draftwire_refused_requests", "At the edge.", "reason")
        self.refused = {InvalidRequest: refused("invalid"), Overloaded: refused("overloaded")}
        fallbacks = self._family(Counter, "draftwire_fallback_rounds", "Per answer.", "reason")
        self.fallbacks = {reason: fallbacks(reason.value) for reason in Fallback}
        passes = self._family(Counter, "draftwire_verified_items", "By how they ran.", "mode")
        self._graph_items, self._eager_items = passes("graph"), passes("eager")
        rpcs = self._family(
            Histogram, "draftwire_hop_seconds", "Round trips.", "hop", "part", buckets=_SECONDS
        )
        self._rpcs = {
            rpc: [rpcs(rpc, part) for part in _RPC_PARTS] for rpc in ("propose", "verify")
        }

        self._worker_up = self._family(Gauge, "draftwire_worker_up", "Replicas.", "worker")
        self._sequences = self._family(Gauge, "draftwire_worker_sequences", "Held.", "worker")
        self._kv_pages = self._family(Gauge, "draftwire_kv_pages", "By state.", "worker", "state")

    def watch(self, name: str, help: str, read: Callable[[], float]) -> None:
        self._series(Gauge, name, help).set_function(read)

    def watch_workers(self, worker: str, loads: Loads) -> None:
        self._worker_up(worker).set_function(lambda: len(loads()))
        self._sequences(worker).set_function(lambda: sum(each.sequences for each in loads()))
        for state in ("used", "cached", "free"):
            self._kv_pages(worker, state).set_function(
                lambda state=state: sum(_pages(each)[state] for each in loads())
            )

    def watch_targets(self, load: common_pb2.WorkerLoad, loads: Loads) -> None:
        self.watch_workers("target", loads)
        usage = "Share of the targets' KV that sequences hold, from 0 to 1."
        self.watch("vllm:kv_cache_usage_perc", usage, lambda: _used_share(loads()))
        labels = ("block_size", "num_gpu_blocks")
        info = self._family(Gauge, "vllm:cache_config_info", "A target's KV cache.", *labels)
        info(load.page_tokens, sum(_pages(load).values())).set(1)

    def count_draft(self, proposed: int, accepted: int) -> None:
        self._drafts.inc()
        self._proposed.inc(proposed)
        self._accepted.inc(accepted)
        while (position := len(self._accepted_by_position)) < proposed:
            self._accepted_by_position.append(self._at_position(position))
        for counter in self._accepted_by_position[:accepted]:
            counter.inc()

    def count_rpc(self, name: str, rpc: Rpc[Any] | None) -> None:
        if rpc and rpc.response:
            for histogram, seconds in zip(self._rpcs[name], rpc.seconds_by_part(), strict=True):
                histogram.observe(seconds)

    def count_step(self, step: StepResult) -> None:
        self.count_rpc("verify", step.rpc)
        ok = common_pb2.ITEM_STATUS_OK
        ran = [each.can_run_cuda_graph for each in step.results if each.outcome.status == ok]
        self._graph_items.inc(sum(ran))
        self._eager_items.inc(len(ran) - sum(ran))

    def _family(self, kind: Any, name: str, help: str, *labels: str, **settings: Any) -> Any:
        """Returns a function from the values of `labels` to their series."""
        family = kind(name, help, [*self._labels, *labels], registry=self.registry, **settings)
        return partial(family.labels, *self._labels.values())

    def _series(self, kind: Any, name: str, help: str, **settings: Any) -> Any:
        return self._family(kind, name, help, **settings)()


def _used_share(loads: Sequence[common_pb2.WorkerLoad]) -> float:
    """Returns the usage of the fuller KV cache group."""
    groups = (
        (sum(e.free_kv_tokens for e in loads), sum(e.total_kv_tokens for e in loads)),
        (sum(e.free_window_tokens for e in loads), sum(e.total_window_tokens for e in loads)),
    )
    return max(1 - free / total if total else 0 for free, total in groups)


def _pages(load: common_pb2.WorkerLoad) -> dict[str, int]:
    tokens = {
        "used": load.total_kv_tokens - load.free_kv_tokens,
        "cached": load.cached_kv_tokens,
        "free": load.free_kv_tokens - load.cached_kv_tokens,
    }
    return {state: count // (load.page_tokens or 1) for state, count in tokens.items()}
