"""What a draft model and a head share: paged KV, and trees grown in passes, on graphs or not."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire.v1 import common_pb2, draft_pb2
from draftwire_draft.drafters.interface import DraftJob
from draftwire_draft.drawing import Spine, draw_trees
from draftwire_draft.growth import MAX_PASSES, Growth, grow_trees, read_trees
from draftwire_draft.passes import Passes
from draftwire_engine.batch import Batch, Segment, build_batch
from draftwire_engine.device import processor_names
from draftwire_engine.engine import Runtime
from draftwire_engine.graphs import Bucket, Graphs
from draftwire_engine.logits_processor import LogitsProcessor
from draftwire_engine.warm_up import time_step, warm_up

_GRAPH_SEQUENCES = (1, 2, 4, 8, 16, 32, 64)
_ONE_STEP = Growth.chain(1)


class PagedDrafter(ABC):
    def __init__(
        self, runtime: Runtime[object], info: draft_pb2.DraftServiceInfoResponse, vocab_size: int
    ) -> None:
        self._runtime, self._info, self._vocab_size = runtime, info, vocab_size
        self.max_model_len = runtime.max_model_len
        self._depth = info.max_depth or MAX_DRAFT_NODES
        self._buckets = self._graph_buckets(runtime.options.max_cudagraph_capture_size)
        info.processors.extend(processor_names(runtime.device))

    @abstractmethod
    def _passes(
        self, roots: Batch, jobs: Sequence[DraftJob], processor: LogitsProcessor | None = None
    ) -> Passes:
        """Without jobs it is for a graph, or for warming up."""

    @abstractmethod
    def _tokens(self, job: DraftJob) -> Sequence[int]:
        """A copy of the sequence's, the update's included."""

    def describe(self) -> draft_pb2.DraftServiceInfoResponse:
        info = draft_pb2.DraftServiceInfoResponse(graphs=[s for _, s in self._graphs.shapes()])
        info.MergeFrom(self._info)
        return info

    def load(self) -> common_pb2.WorkerLoad:
        return self._runtime.pool.load()

    def _warm_up(self, scratch: int = 0) -> None:
        warm_up(self._runtime, partial(self._graph_step, _ONE_STEP), scratch)
        self._graphs = Graphs(self._runtime, self._buckets, self._graph_step)
        self._info.step_seconds = time_step(
            self._runtime, partial(self._grow_shape, _ONE_STEP, jobs=()), scratch
        )

    def _shape(self, job: DraftJob) -> Growth | Spine:
        if job.draw_from:
            return Spine.of(job.node_budget, job.draw_from, self._depth)
        if job.chain:
            return Growth.chain(min(job.node_budget, self._depth))
        return self._growth(job.node_budget)

    def _growth(self, nodes: int) -> Growth:
        return Growth.of_block(nodes, self._depth) if self._info.max_depth else Growth.fixed(nodes)

    def _grow_shape(
        self, shape: Growth | Spine, segments: Sequence[Segment], jobs: Sequence[DraftJob]
    ) -> list[TokenTree]:
        # A graph guesses without penalties, which costs less than giving up the graph would.
        if isinstance(shape, Growth) and (bucket := self._graphs.fitting(shape, segments)):
            return read_trees(self._replay(bucket, segments, jobs)[: len(segments)])
        roots = build_batch(segments, self._runtime.device)
        passes = self._passes(roots, jobs, self._processor(jobs))
        if isinstance(shape, Spine):
            return draw_trees(passes, shape)
        return read_trees(grow_trees(passes, shape))

    def _replay(
        self, bucket: Bucket[Growth], segments: Sequence[Segment], jobs: Sequence[DraftJob]
    ) -> Tensor:
        return self._graphs.replay(bucket, segments)

    def _graph_step(self, growth: Growth, roots: Batch) -> Tensor:
        return grow_trees(self._passes(roots, ()), growth)

    def _processor(self, jobs: Sequence[DraftJob]) -> LogitsProcessor | None:
        if not any(adjustments := [job.update.sampling.adjustment for job in jobs]):
            return None
        histories = [self._tokens(job) for job in jobs]
        return LogitsProcessor(adjustments, histories, self._vocab_size, self._runtime.device)

    def _graph_buckets(self, most_rows: int) -> list[Bucket[Growth]]:
        """The first pass has room for a whole accepted path and its bonus token."""
        chains = [Growth.chain(nodes) for nodes in range(1, min(self._depth, MAX_PASSES) + 1)]
        growths = dict.fromkeys(chains + [self._growth(n) for n in range(1, MAX_DRAFT_NODES + 1)])
        return [
            Bucket(growth, sequences * (growth.passes + 1), sequences, sequences)
            for growth in growths
            for sequences in _GRAPH_SEQUENCES
            # Left out if its smallest batch of its smallest trees is more rows than that already.
            if (sequences // 2 + 1) * (growth.nodes // 2 + 2) <= most_rows
        ]
