"""The drafter for a draft model or a head. Their subclasses only load it and run its passes."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from draftwire.sampling import SamplingOptions
from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire.v1 import common_pb2, draft_pb2
from draftwire.worker.sequence_table import SequenceKey
from draftwire_draft.drafters.sequences import Sequences
from draftwire_draft.interface import DraftJob
from draftwire_draft.passes import Passes
from draftwire_draft.trees.best_first import MAX_PASSES, BestFirst, read_trees
from draftwire_draft.trees.interface import Roots, TreeBuilder
from draftwire_draft.trees.sampled import SampledTrees
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.engine import Runtime
from draftwire_engine.graphs import Bucket, Graphs
from draftwire_engine.logits_processor import NO_PROCESSING, LogitsProcessor
from draftwire_engine.platform.device import processor_names, synchronize
from draftwire_engine.warm_up import time_step, warm_up

_GRAPH_SEQUENCES = (1, 2, 4, 8, 16, 32, 64)


class PagedDrafter(ABC):
    def __init__(
        self,
        runtime: Runtime[object],
        info: draft_pb2.DraftServiceInfoResponse,
        vocab_size: int,
        shift: int = 0,
        block_rows: int = 0,
    ) -> None:
        """`shift` is as in Sequences, and `block_rows` as in HeadKind."""
        self._runtime, self._info, self._vocab_size = runtime, info, vocab_size
        self._sequences, self._block_rows = Sequences(runtime.pool, vocab_size, shift), block_rows
        self.max_model_len = runtime.max_model_len
        self._depth = info.max_depth or MAX_DRAFT_NODES
        self._buckets = self._graph_buckets(runtime.options.max_cudagraph_capture_size)
        info.processors.extend(processor_names(runtime.device))

    @abstractmethod
    def _prefill(self, batch: Batch, jobs: Sequence[DraftJob]) -> None:
        """Writes the batch's KV. `jobs` is empty during warm-up."""

    @abstractmethod
    def _passes(self, roots: Batch, jobs: Sequence[DraftJob], processor: LogitsProcessor) -> Passes:
        """`jobs` is empty during warm-up and graph capture."""

    def describe(self) -> draft_pb2.DraftServiceInfoResponse:
        info = draft_pb2.DraftServiceInfoResponse(graphs=[s for _, s in self._graphs.shapes()])
        info.MergeFrom(self._info)
        return info

    def restore(
        self, key: SequenceKey, token_ids: list[int], cache_salt: int = 0, prompt_tokens: int = 0
    ) -> int:
        return self._sequences.restore(key, token_ids, cache_salt)

    def reserve(self, job: DraftJob) -> bool:
        scratch = max(self._builder(job).cache_entries, self._block_rows) if job.node_budget else 0
        return self._sequences.reserve(job.update, scratch)

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        trees, device = [TokenTree()] * len(jobs), self._runtime.device
        # There is usually one group, since budgets differ only when a request is about to end.
        groups: defaultdict[TreeBuilder | None, list[int]] = defaultdict(list)
        for index, job in enumerate(jobs):
            groups[self._builder(job) if job.node_budget else None].append(index)
        try:
            for builder, indices in groups.items():
                group, root = [jobs[index] for index in indices], TokenTree() if builder else None
                segments = [self._sequences.segment(job, root) for job in group]
                if builder:
                    grown = self._grow(builder, segments, group)
                    for index, tree in zip(indices, grown, strict=True):
                        trees[index] = tree.prefix(jobs[index].node_budget)
                elif segments := [each for each in segments if each.rows]:
                    self._prefill(build_batch(segments, device), group)
        finally:
            # A prefill reads nothing back, so its time and its errors would land in the next round.
            synchronize(device)
        for job in jobs:
            self._sequences.commit(job.update)
        return trees

    def release(self, key: SequenceKey) -> None:
        self._sequences.release(key)

    def load(self) -> common_pb2.WorkerLoad:
        return common_pb2.WorkerLoad(**self._runtime.pool.usage()._asdict())

    def _warm_up(self) -> None:
        runtime, one_pass, scratch = self._runtime, BestFirst.chain(1), self._block_rows
        warm_up(runtime, partial(self._prefill, jobs=()))
        warm_up(runtime, partial(self._graph_step, one_pass), scratch)
        # This compiles what runs between passes, and what draws for rejection sampling.
        with runtime.pool.borrowed(2 + scratch) as pages:
            root = Segment(pages, 0, [0], TokenTree(), SamplingOptions(temperature=1))
            two_passes = BestFirst.chain(min(2, self._depth))
            self._graph_step(two_passes, build_batch([root], runtime.device))
            self._grow(SampledTrees.of(2, self._vocab_size, self._depth), [root])
        self._graphs = Graphs(runtime, self._buckets, self._graph_step)
        self._info.step_seconds = time_step(runtime, partial(self._grow, one_pass), scratch)

    def _builder(self, job: DraftJob) -> TreeBuilder:
        if job.draw_from:
            return SampledTrees.of(job.node_budget, job.draw_from, self._depth)
        if job.chain:
            return BestFirst.chain(min(job.node_budget, self._depth))
        return self._best_first(job.node_budget)

    def _best_first(self, nodes: int) -> BestFirst:
        is_block = self._info.max_depth
        return BestFirst.of_block(nodes, self._depth) if is_block else BestFirst.fixed(nodes)

    def _grow(
        self, builder: TreeBuilder, segments: Sequence[Segment], jobs: Sequence[DraftJob] = ()
    ) -> list[TokenTree]:
        # A graph drafts without penalties. That loses less than running eagerly would.
        if isinstance(builder, BestFirst) and (bucket := self._graphs.fitting(builder, segments)):
            return read_trees(self._replay(bucket, segments, jobs)[: len(segments)])
        device = self._runtime.device
        histories = [self._sequences.histories[job.update.key] for job in jobs]
        token_ids = [each.token_ids for each in histories]
        processor = LogitsProcessor(segments, token_ids, self._vocab_size, device)

        def start_passes() -> Passes:
            return self._passes(build_batch(segments, device), jobs, processor)

        return builder.grow(Roots(jobs, segments, histories, processor, start_passes))

    def _replay(
        self, bucket: Bucket[BestFirst], segments: Sequence[Segment], jobs: Sequence[DraftJob]
    ) -> Tensor:
        return self._graphs.replay(bucket, segments)

    def _graph_step(self, builder: BestFirst, roots: Batch) -> Tensor:
        return builder.run(self._passes(roots, (), NO_PROCESSING))

    def _graph_buckets(self, most_rows: int) -> list[Bucket[BestFirst]]:
        """A graph's first pass has rows for a whole accepted path and its bonus token."""
        chains = [BestFirst.chain(nodes) for nodes in range(1, min(self._depth, MAX_PASSES) + 1)]
        trees = [self._best_first(nodes) for nodes in range(1, MAX_DRAFT_NODES + 1)]
        return [
            Bucket(builder, sequences * (builder.passes + 1), sequences, sequences)
            for builder in dict.fromkeys(chains + trees)
            for sequences in _GRAPH_SEQUENCES
            # Skips a graph if even its smallest batch would take over `most_rows` rows to verify.
            if (sequences // 2 + 1) * (builder.nodes // 2 + 2) <= most_rows
        ]
