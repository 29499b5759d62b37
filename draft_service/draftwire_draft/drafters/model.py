"""Drafts with a small model of the target's family."""

from collections.abc import Sequence
from dataclasses import replace

from draftwire.ledger import SequenceKey
from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2
from draftwire_draft.drafters.interface import DraftJob
from draftwire_draft.growth import Growth, grow_trees
from draftwire_engine.batch import Segment, build_batch
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.options import EngineOptions
from draftwire_engine.text_config import fingerprint, load_tokenizer


class ModelDrafter:
    """Keeps KV for committed tokens only. Accepted nodes run again, in the next first pass."""

    def __init__(self, name: str, options: EngineOptions) -> None:
        checkpoint = Checkpoint(name)
        self._engine = Engine(checkpoint, replace(options, is_draft=True))
        self._engine.warm_up()
        self.name = name
        self.tokenizer_fingerprint = fingerprint(load_tokenizer(checkpoint))
        self.max_model_len: int | None = self._engine.max_model_len

    def reserve(self, job: DraftJob) -> bool:
        scratch = Growth.for_budget(job.node_budget).cache_entries
        return self._engine.pool.reserve(job.update.key, job.update.end + scratch)

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        if advancing := [self._segment(job) for job in jobs if not job.node_budget]:
            self._engine.logits(build_batch(advancing))
        trees: dict[SequenceKey, TokenTree] = {}
        # Nearly always one group: budgets differ only where a request is about to end.
        for budget in {job.node_budget for job in jobs} - {0}:
            group = [job for job in jobs if job.node_budget == budget]
            batch = build_batch([self._segment(job) for job in group])
            grown = grow_trees(self._engine, batch, Growth.for_budget(budget))
            trees.update(zip((job.update.key for job in group), grown, strict=True))
        return [trees.get(job.update.key, TokenTree()) for job in jobs]

    def release(self, key: SequenceKey) -> None:
        self._engine.pool.release(key)

    def load(self) -> common_pb2.WorkerLoad:
        pool = self._engine.pool
        return common_pb2.WorkerLoad(
            free_kv_tokens=pool.free_tokens, total_kv_tokens=pool.total_tokens
        )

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
