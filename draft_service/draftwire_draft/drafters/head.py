"""Drafts with a head, from the target's auxiliary hidden states. `heads/` has the kinds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from draftwire.hidden_states import VALUE_BYTES, row_bytes
from draftwire.v1 import draft_pb2
from draftwire_draft.drafters.paged import PagedDrafter
from draftwire_draft.heads.interface import Head, HeadKind
from draftwire_draft.heads.loading import describe_head, load_head
from draftwire_draft.heads.mtp import require_mtp
from draftwire_draft.heads.passes import HeadPasses
from draftwire_draft.interface import DraftJob
from draftwire_draft.passes import Passes
from draftwire_draft.trees.best_first import BestFirst
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.checkpoint.interface import Checkpoint
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.checkpoint.text_config import fingerprint, load_tokenizer
from draftwire_engine.engine import Runtime
from draftwire_engine.graphs import Bucket
from draftwire_engine.logits_processor import LogitsProcessor
from draftwire_engine.options import EngineOptions


class HeadDrafter(PagedDrafter):
    _runtime: Runtime[Head]

    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        kind: type[HeadKind],
        target: Checkpoint,
        options: EngineOptions,
    ) -> None:
        head, runtime = load_head(checkpoint, kind, target, options)
        self._kind, self._options = kind, options
        # An MTP layer has no files of its own.
        self._source = None if checkpoint is target else (checkpoint.name, checkpoint.folder)
        info = draft_pb2.DraftServiceInfoResponse(
            drafter=name,
            tokenizer_fingerprint=fingerprint(load_tokenizer(target)),
            aux_spec={"state_layers": head.state_layers, "kv_layers": head.kv_layers},
            target_shape=head.target.config.shape(),
            max_depth=head.block_depth,
        )
        super().__init__(runtime, info, head.target.config.vocab_size, 1, head.block_rows)
        self._row_values = row_bytes(info.aux_spec, info.target_shape) // VALUE_BYTES
        rows = max((each.rows for each in self._buckets), default=0) if runtime.capture else 0
        self._graph_states = self._zeros(rows)  # Every graph reads its hidden states from here.
        self._warm_up()

    def follow_target(self, folder: Path) -> None:
        """Reads the head again, with the tensors that it borrows from the target in `folder`."""
        options = self._options
        own = target = open_checkpoint(str(folder), replace(options.of_target, revision=None))
        if self._source:
            name, own_folder = self._source
            own = open_checkpoint(name, options, own_folder)
        else:
            require_mtp(target, options)
        self._runtime.replace_weights(describe_head(own, self._kind, target, options)[1])

    def _prefill(self, batch: Batch, jobs: Sequence[DraftJob]) -> None:
        states = self._states(jobs) if jobs else self._zeros(len(batch.token_ids))
        self._runtime.model.read(batch, states.float(), self._runtime.cache)

    def _passes(self, roots: Batch, jobs: Sequence[DraftJob], processor: LogitsProcessor) -> Passes:
        if jobs:
            states = self._states(jobs)
        elif (rows := len(roots.token_ids)) <= len(self._graph_states):
            states = self._graph_states[:rows]
        else:
            states = self._zeros(rows)
        return HeadPasses(self._runtime, roots, states, processor)

    def _replay(
        self, bucket: Bucket[BestFirst], segments: Sequence[Segment], jobs: Sequence[DraftJob]
    ) -> Tensor:
        if jobs:
            states = self._states(jobs)
            self._graph_states[: len(states)] = states
        return super()._replay(bucket, segments, jobs)

    def _states(self, jobs: Sequence[DraftJob]) -> Tensor:
        """Uploads through pinned memory on a GPU, so that it does not wait."""
        device, size = self._runtime.device, sum(len(job.aux_hidden_states) for job in jobs)
        host = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        np.concatenate(
            [np.frombuffer(job.aux_hidden_states, np.uint8) for job in jobs], out=host.numpy()
        )
        return host.to(device, non_blocking=True).view(torch.bfloat16).view(-1, self._row_values)

    def _zeros(self, rows: int) -> Tensor:
        shape = (rows, self._row_values)
        return torch.zeros(shape, dtype=torch.bfloat16, device=self._runtime.device)
