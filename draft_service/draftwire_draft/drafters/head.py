"""Drafts with a head, which reads the target's features. `heads/` has one file for each kind."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from draftwire.errors import StartupError
from draftwire.hidden_states import VALUE_BYTES, row_bytes
from draftwire.sequence_table import SequenceKey
from draftwire.tree import TokenTree
from draftwire.v1 import draft_pb2
from draftwire_draft.batching import grow_in_groups
from draftwire_draft.drafters.interface import DraftJob
from draftwire_draft.drafters.paged import PagedDrafter
from draftwire_draft.drawing import Spine
from draftwire_draft.growth import Growth
from draftwire_draft.heads.interface import Head, HeadKind
from draftwire_draft.heads.loading import load_head
from draftwire_draft.heads.passes import HeadPasses
from draftwire_draft.heads.sequences import Sequences, first_entry
from draftwire_engine.batch import Batch, Segment, build_batch
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.device import synchronize
from draftwire_engine.engine import Runtime
from draftwire_engine.graphs import Bucket
from draftwire_engine.logits_processor import LogitsProcessor
from draftwire_engine.options import EngineOptions
from draftwire_engine.text_config import fingerprint, load_tokenizer


class HeadDrafter(PagedDrafter):
    """Keeps KV made from the target's own features only. Accepted nodes run again, on those."""

    _runtime: Runtime[Head]

    def __init__(
        self,
        checkpoint: Checkpoint,
        kind: type[HeadKind],
        target_model: str | None,
        options: EngineOptions,
    ) -> None:
        if target_model is None:
            raise StartupError(f"{checkpoint.name} is a head, so it needs --target-model")
        target = Checkpoint(target_model)
        head, runtime = load_head(checkpoint, kind, target, options)
        info = draft_pb2.DraftServiceInfoResponse(
            drafter=checkpoint.name,
            tokenizer_fingerprint=fingerprint(load_tokenizer(target)),
            features={"state_layers": head.state_layers, "kv_layers": head.kv_layers},
            target_shape=head.target.config.shape(),
            max_depth=head.block_depth,
        )
        super().__init__(runtime, info, head.target.config.vocab_size)
        self._block_rows = head.block_rows
        self._row_values = row_bytes(info.features, info.target_shape) // VALUE_BYTES
        self._sequences = Sequences(runtime.pool, self._vocab_size)
        rows = max((each.rows for each in self._buckets), default=0) if runtime.capture else 0
        self._graph_features = self._zeros(rows)
        self._warm_up(scratch=head.block_rows)

    def restore(self, key: SequenceKey, token_ids: list[int]) -> int:
        return self._sequences.restore(key, token_ids)

    def reserve(self, job: DraftJob) -> bool:
        scratch = max(self._shape(job).cache_entries, self._block_rows) if job.node_budget else 0
        return self._sequences.reserve(job.update, scratch)

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        runtime = self._runtime
        try:
            if reading := [job for job in jobs if job.features and not job.node_budget]:
                batch = build_batch([self._segment(job) for job in reading], runtime.device)
                runtime.model.read(batch, self._features(reading).float(), runtime.cache)
            trees = grow_in_groups(jobs, self._shape, partial(self._grow, jobs))
        finally:
            synchronize(runtime.device)
        for job in jobs:
            self._sequences.commit(job.update)
        return trees

    def release(self, key: SequenceKey) -> None:
        self._sequences.release(key)

    def _grow(
        self, jobs: Sequence[DraftJob], shape: Growth | Spine, group: list[int]
    ) -> list[TokenTree]:
        alike = [jobs[index] for index in group]
        return self._grow_shape(shape, [self._segment(job) for job in alike], alike)

    def _passes(
        self, roots: Batch, jobs: Sequence[DraftJob], processor: LogitsProcessor | None = None
    ) -> HeadPasses:
        if jobs:
            features = self._features(jobs)
        elif (rows := len(roots.token_ids)) <= len(self._graph_features):
            features = self._graph_features[:rows]
        else:
            features = self._zeros(rows)
        return HeadPasses(self._runtime, roots, features, processor)

    def _replay(
        self, bucket: Bucket[Growth], segments: Sequence[Segment], jobs: Sequence[DraftJob]
    ) -> Tensor:
        if jobs:
            features = self._features(jobs)
            self._graph_features[: len(features)] = features
        return super()._replay(bucket, segments, jobs)

    def _tokens(self, job: DraftJob) -> Sequence[int]:
        return self._sequences.tokens_of(job.update.key)[:]

    def _segment(self, job: DraftJob) -> Segment:
        update, start = job.update, first_entry(job.update)
        token_ids = self._sequences.tokens_of(update.key)[start + 1 :]
        pages, tree = (
            self._runtime.pool.pages_of(update.key),
            TokenTree() if job.node_budget else None,
        )
        return Segment(pages, start, token_ids, tree, update.sampling, lead=1)

    def _features(self, jobs: Sequence[DraftJob]) -> Tensor:
        rows = torch.frombuffer(
            bytearray().join(job.features for job in jobs), dtype=torch.bfloat16
        )
        return rows.view(-1, self._row_values).to(self._runtime.device)

    def _zeros(self, rows: int) -> Tensor:
        shape = (rows, self._row_values)
        return torch.zeros(shape, dtype=torch.bfloat16, device=self._runtime.device)
