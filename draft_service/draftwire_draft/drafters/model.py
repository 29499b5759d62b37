"""Drafts with a small model of the target's family."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from draftwire.ledger import SequenceKey
from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire.v1 import common_pb2
from draftwire_draft.drafters.interface import DraftJob
from draftwire_draft.drawing import Spine, draw_trees
from draftwire_draft.growth import MAX_PASSES, Growth, grow_trees, read_trees
from draftwire_draft.lookup import History
from draftwire_draft.search import Search, search_trees
from draftwire_engine.adjuster import Adjuster
from draftwire_engine.batch import Segment, build_batch
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.device import synchronize
from draftwire_engine.engine import Engine
from draftwire_engine.graphs import Bucket, Graphs
from draftwire_engine.options import EngineOptions
from draftwire_engine.text_config import fingerprint, load_tokenizer
from draftwire_engine.warm_up import warm_up

Shape = Growth | Search | Spine

_GRAPH_SEQUENCES = (1, 2, 4, 8, 16, 32, 64)


class ModelDrafter:
    """Keeps KV for committed tokens only. Accepted nodes run again, in the next first pass."""

    def __init__(self, name: str, options: EngineOptions) -> None:
        checkpoint = Checkpoint(name)
        self._engine = Engine(checkpoint, replace(options, is_draft=True))
        self.name = name
        self.tokenizer_fingerprint = fingerprint(load_tokenizer(checkpoint))
        self.max_model_len: int | None = self._engine.max_model_len
        # Asking whether to go on would make a GPU wait at every level.
        self._searches = self._engine.device.type == "cpu" and not self._engine.capture
        self._histories: defaultdict[SequenceKey, History] = defaultdict(History)
        warm_up(self._engine, partial(grow_trees, self._engine, Growth.chain(1)))
        buckets = _buckets(options.max_cudagraph_capture_size)
        self._graphs = Graphs(self._engine, buckets, partial(grow_trees, self._engine))

    def restore(self, key: SequenceKey, token_ids: list[int]) -> int:
        held = self._engine.pool.restore(key, token_ids)
        self._remember(key, 0, token_ids[:held])
        return held

    def reserve(self, job: DraftJob) -> bool:
        self._engine.pool.rewind(job.update.key, job.update.start)
        scratch = self._growth(job).cache_entries
        return self._engine.pool.reserve(job.update.key, job.update.end + scratch)

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        for job in jobs:
            self._remember(job.update.key, job.update.start, job.update.token_ids)
        try:
            trees = self._propose(jobs)
        finally:
            # Finds a lost device, and keeps a pass that returns nothing within its own round.
            synchronize(self._engine.device)
        for job in jobs:
            self._engine.pool.commit(job.update.key, job.update.token_ids)
        return [trees.get(job.update.key, TokenTree()).prefix(job.node_budget) for job in jobs]

    def release(self, key: SequenceKey) -> None:
        self._engine.pool.release(key)
        self._histories.pop(key, None)

    def load(self) -> common_pb2.WorkerLoad:
        return self._engine.pool.load()

    def graphs(self) -> list[common_pb2.GraphShape]:
        return [shape for _, shape in self._graphs.shapes()]

    def _remember(self, key: SequenceKey, start: int, token_ids: list[int]) -> None:
        if self._searches:
            self._histories[key].update(start, token_ids)

    def _propose(self, jobs: Sequence[DraftJob]) -> dict[SequenceKey, TokenTree]:
        if advancing := [self._segment(job) for job in jobs if not job.node_budget]:
            self._engine.logits(build_batch(advancing, self._engine.device))
        # Nearly always one group: budgets differ only where a request is about to end.
        groups: dict[Shape, list[DraftJob]] = {}
        for job in jobs:
            if job.node_budget:
                groups.setdefault(self._growth(job), []).append(job)
        return {
            job.update.key: tree
            for growth, group in groups.items()
            for job, tree in zip(group, self._grow(growth, group), strict=True)
        }

    def _grow(self, growth: Shape, jobs: list[DraftJob]) -> list[TokenTree]:
        segments = [self._segment(job) for job in jobs]
        if isinstance(growth, Search):
            histories = [self._histories[job.update.key] for job in jobs]
            return search_trees(self._engine, growth, segments, histories, self._adjuster(jobs))
        # A graph guesses without penalties, which costs less than giving up the graph would.
        if isinstance(growth, Growth) and (bucket := self._graphs.fitting(growth, segments)):
            return read_trees(self._graphs.replay(bucket, segments)[: len(segments)])
        roots = build_batch(segments, self._engine.device)
        if isinstance(growth, Spine):
            return draw_trees(self._engine, growth, roots, self._adjuster(jobs))
        return read_trees(grow_trees(self._engine, growth, roots, self._adjuster(jobs)))

    def _adjuster(self, jobs: list[DraftJob]) -> Adjuster | None:
        engine, updates = self._engine, [job.update for job in jobs]
        adjustments = [update.sampling.adjustment for update in updates]
        if not any(adjustments):
            return None
        histories = [engine.pool.history(each.key, each.token_ids) for each in updates]
        return Adjuster(adjustments, histories, engine.config.vocab_size, engine.device)

    def _growth(self, job: DraftJob) -> Shape:
        if job.draw_from:
            return Spine.of(job.node_budget, job.draw_from)
        if job.chain:
            return Growth.chain(job.node_budget)
        return Search(job.node_budget) if self._searches else Growth.fixed(job.node_budget)

    def _segment(self, job: DraftJob) -> Segment:
        update, vocab_size = job.update, self._engine.config.vocab_size
        # The target's padding may be wider than ours. Any stand-in costs only a guess.
        token_ids = [token if token < vocab_size else 0 for token in update.token_ids]
        return Segment(
            self._engine.pool.pages_of(update.key),
            update.start,
            token_ids,
            TokenTree() if job.node_budget else None,
            update.sampling,
        )


def _buckets(most_rows: int) -> list[Bucket[Growth]]:
    """The first pass has room for a whole accepted path and its bonus token."""
    chains = [Growth.chain(nodes) for nodes in range(1, MAX_PASSES + 1)]
    growths = dict.fromkeys(chains + [Growth.fixed(n) for n in range(1, MAX_DRAFT_NODES + 1)])
    return [
        Bucket(growth, sequences * (growth.passes + 1), sequences, sequences)
        for growth in growths
        for sequences in _GRAPH_SEQUENCES
        # Left out if its smallest batch of its smallest trees is more rows than that already.
        if (sequences // 2 + 1) * (growth.nodes // 2 + 2) <= most_rows
    ]
