"""Drafts with a small model of the target's family."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from draftwire.sequence_table import SequenceKey
from draftwire.tree import TokenTree
from draftwire.v1 import draft_pb2
from draftwire_draft.batching import grow_in_groups
from draftwire_draft.drafters.interface import DraftJob
from draftwire_draft.drafters.paged import PagedDrafter
from draftwire_draft.drawing import Spine
from draftwire_draft.growth import Growth
from draftwire_draft.lookup import History
from draftwire_draft.passes import ModelPasses
from draftwire_draft.search import Search, search_trees
from draftwire_engine.batch import Batch, Segment, build_batch
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.device import synchronize
from draftwire_engine.engine import Engine
from draftwire_engine.logits_processor import LogitsProcessor
from draftwire_engine.options import EngineOptions
from draftwire_engine.text_config import fingerprint, load_tokenizer

Shape = Growth | Search | Spine


class _Root(NamedTuple):
    """The end of a sequence, where its tree grows."""

    job: DraftJob
    pages: list[int]
    history: History


class ModelDrafter(PagedDrafter):
    """Keeps KV for committed tokens only. Accepted nodes run again, in the next first pass."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        self._engine = engine = Engine(checkpoint, replace(options, is_draft=True))
        info = draft_pb2.DraftServiceInfoResponse(
            drafter=checkpoint.name, tokenizer_fingerprint=fingerprint(load_tokenizer(checkpoint))
        )
        super().__init__(engine, info, engine.config.vocab_size)
        self._histories: defaultdict[SequenceKey, History] = defaultdict(History)
        self._warm_up()
        # Asking whether to go on would make a GPU wait at every level.
        self._searches = engine.device.type == "cpu" and not engine.capture

    def restore(self, key: SequenceKey, token_ids: list[int]) -> int:
        held = self._engine.pool.restore(key, token_ids)
        self._histories[key].update(0, token_ids[:held])
        return held

    def reserve(self, job: DraftJob) -> bool:
        self._engine.pool.rewind(job.update.key, job.update.start)
        scratch = self._chosen_shape(job).cache_entries
        return self._engine.pool.reserve(job.update.key, job.update.end + scratch)

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        roots = [self._root(job) for job in jobs]
        try:
            if advancing := [
                self._segment(root, None) for root in roots if not root.job.node_budget
            ]:
                self._engine.logits(build_batch(advancing, self._engine.device))
            trees = grow_in_groups(
                jobs,
                self._chosen_shape,
                lambda shape, group: self._grow_alike(shape, [roots[index] for index in group]),
            )
        finally:
            # Finds a lost device, and keeps a pass that returns nothing within its own round.
            synchronize(self._engine.device)
        for job in jobs:
            self._engine.pool.commit(job.update.key, job.update.token_ids)
        return trees

    def release(self, key: SequenceKey) -> None:
        self._engine.pool.release(key)
        self._histories.pop(key, None)

    def _root(self, job: DraftJob) -> _Root:
        history = self._histories[job.update.key]
        history.update(job.update.start, job.update.token_ids)
        return _Root(job, self._engine.pool.pages_of(job.update.key), history)

    def _grow_alike(self, shape: Shape, roots: Sequence[_Root]) -> list[TokenTree]:
        jobs = [root.job for root in roots]
        segments = [self._segment(root, TokenTree()) for root in roots]
        if isinstance(shape, Search):
            histories = [root.history for root in roots]
            return search_trees(self._engine, shape, segments, histories, self._processor(jobs))
        return self._grow_shape(shape, segments, jobs)

    def _passes(
        self, roots: Batch, jobs: Sequence[DraftJob], processor: LogitsProcessor | None = None
    ) -> ModelPasses:
        return ModelPasses(self._engine, roots, processor)

    def _tokens(self, job: DraftJob) -> Sequence[int]:
        return self._engine.pool.history(job.update.key, job.update.token_ids)

    def _chosen_shape(self, job: DraftJob) -> Shape:
        if self._searches and not (job.draw_from or job.chain):
            return Search(job.node_budget, job.price)
        return self._shape(job)

    def _segment(self, root: _Root, tree: TokenTree | None) -> Segment:
        update = root.job.update
        # The target's padding may be wider than ours. Any stand-in costs only a guess.
        token_ids = [token if token < self._vocab_size else 0 for token in update.token_ids]
        return Segment(root.pages, update.start, token_ids, tree, update.sampling)
