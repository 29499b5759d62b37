"""Drafts with a head, which reads the target's features. `heads/` has one file for each kind."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftwire.errors import StartupError
from draftwire.features import VALUE_BYTES, row_bytes
from draftwire.ledger import Refusal, SequenceKey
from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire.v1 import common_pb2, draft_pb2
from draftwire_draft.batching import graph_buckets, grow_in_groups
from draftwire_draft.drafters.interface import DraftJob
from draftwire_draft.drawing import Spine, draw_trees
from draftwire_draft.growth import Growth, grow_trees, read_trees
from draftwire_draft.heads.interface import HeadKind
from draftwire_draft.heads.loading import load_head
from draftwire_draft.heads.passes import HeadPasses
from draftwire_draft.heads.sequences import Sequences, first_entry
from draftwire_engine.adjuster import Adjuster
from draftwire_engine.batch import Batch, Segment, build_batch
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.device import processor_names, synchronize
from draftwire_engine.graphs import Graphs
from draftwire_engine.options import EngineOptions
from draftwire_engine.text_config import fingerprint, load_tokenizer
from draftwire_engine.warm_up import time_step, warm_up


class HeadDrafter:
    """Keeps KV made from the target's own features only. Accepted nodes run again, on those."""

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
        self._kind, self._runtime = head, runtime = load_head(checkpoint, kind, target, options)
        self.max_model_len: int | None = runtime.max_model_len
        self._info = draft_pb2.DraftServiceInfoResponse(
            drafter=checkpoint.name,
            tokenizer_fingerprint=fingerprint(load_tokenizer(target)),
            features={"state_layers": head.state_layers, "kv_layers": head.kv_layers},
            target_shape=head.target.config.shape(),
            max_depth=head.block_depth,
            processors=processor_names(runtime.device),
        )
        self._row_bytes = row_bytes(self._info.features, self._info.target_shape)
        self._depth = head.block_depth or MAX_DRAFT_NODES
        self._sequences = Sequences(runtime.pool, head.target.config.vocab_size)

        warm_up(runtime, self._step_on_zeros, head.block_rows)
        buckets = graph_buckets(options.max_cudagraph_capture_size, self._growth, self._depth)
        self._graph_features = self._zeros(
            max(each.rows for each in buckets) if runtime.capture else 0
        )
        self._graphs = Graphs(runtime, buckets, self._graph_step)
        self._info.step_seconds = time_step(
            runtime,
            lambda segments: self._step_on_zeros(build_batch(segments, runtime.device)).tolist(),
            head.block_rows,
        )

    def describe(self) -> draft_pb2.DraftServiceInfoResponse:
        info = draft_pb2.DraftServiceInfoResponse(
            graphs=[shape for _, shape in self._graphs.shapes()]
        )
        info.MergeFrom(self._info)
        return info

    def restore(self, key: SequenceKey, token_ids: list[int]) -> int:
        return self._sequences.restore(key, token_ids)

    def reserve(self, job: DraftJob) -> bool:
        rows = job.update.end - 1 - first_entry(job.update)
        if len(job.features) != rows * self._row_bytes:
            raise Refusal.invalid(
                f"the update needs {rows} rows of features, of {self._row_bytes} bytes each"
            )
        if job.node_budget and not rows:
            raise Refusal.invalid("a head cannot draft before the target has run a token")
        scratch = (
            max(self._shape(job).cache_entries, self._kind.block_rows) if job.node_budget else 0
        )
        return self._sequences.reserve(job.update, scratch)

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        runtime = self._runtime
        try:
            if reading := [job for job in jobs if job.features and not job.node_budget]:
                batch = build_batch([self._segment(job) for job in reading], runtime.device)
                runtime.model.read(batch, self._features(reading).float(), runtime.cache)
            trees = grow_in_groups(
                jobs, self._shape, lambda shape, group: self._grow(shape, [jobs[i] for i in group])
            )
        finally:
            synchronize(runtime.device)
        for job in jobs:
            self._sequences.commit(job.update)
        return trees

    def release(self, key: SequenceKey) -> None:
        self._sequences.release(key)

    def load(self) -> common_pb2.WorkerLoad:
        return self._runtime.pool.load()

    def _shape(self, job: DraftJob) -> Growth | Spine:
        if job.draw_from:
            return Spine.of(job.node_budget, job.draw_from, self._depth)
        if job.chain:
            return Growth.chain(min(job.node_budget, self._depth))
        return self._growth(job.node_budget)

    def _growth(self, nodes: int) -> Growth:
        return (
            Growth.of_block(nodes, self._depth) if self._kind.block_depth else Growth.fixed(nodes)
        )

    def _grow(self, shape: Growth | Spine, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        segments, features = [self._segment(job) for job in jobs], self._features(jobs)
        if isinstance(shape, Growth) and (bucket := self._graphs.fitting(shape, segments)):
            self._graph_features[: len(features)] = features
            return read_trees(self._graphs.replay(bucket, segments)[: len(jobs)])
        roots = build_batch(segments, self._runtime.device)
        passes = HeadPasses(self._runtime, roots, features, self._adjuster(jobs))
        return (
            draw_trees(passes, shape)
            if isinstance(shape, Spine)
            else read_trees(grow_trees(passes, shape))
        )

    def _graph_step(self, growth: Growth, roots: Batch) -> Tensor:
        features = self._graph_features[: len(roots.token_ids)]
        return grow_trees(HeadPasses(self._runtime, roots, features), growth)

    def _step_on_zeros(self, roots: Batch) -> Tensor:
        return grow_trees(
            HeadPasses(self._runtime, roots, self._zeros(len(roots.token_ids))), Growth.chain(1)
        )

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
        return rows.view(-1, self._row_bytes // VALUE_BYTES).to(self._runtime.device)

    def _zeros(self, rows: int) -> Tensor:
        shape = (rows, self._row_bytes // VALUE_BYTES)
        return torch.zeros(shape, dtype=torch.bfloat16, device=self._runtime.device)

    def _adjuster(self, jobs: Sequence[DraftJob]) -> Adjuster | None:
        if not any(adjustments := [job.update.sampling.adjustment for job in jobs]):
            return None
        histories = [self._sequences.tokens_of(job.update.key)[:] for job in jobs]
        return Adjuster(
            adjustments, histories, self._info.target_shape.vocab_size, self._runtime.device
        )
