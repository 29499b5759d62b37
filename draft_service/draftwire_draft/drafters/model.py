"""Drafts with a small model that shares the target's tokenizer."""

from collections.abc import Sequence
from dataclasses import replace

from draftwire.v1 import draft_pb2
from draftwire_draft.drafters.interface import DraftJob
from draftwire_draft.drafters.paged import PagedDrafter
from draftwire_draft.passes import ModelPasses, Passes
from draftwire_draft.trees.interface import TreeBuilder
from draftwire_draft.trees.search import Search
from draftwire_engine.batch import Batch
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.logits_processor import LogitsProcessor
from draftwire_engine.options import EngineOptions
from draftwire_engine.text_config import fingerprint, load_tokenizer


class ModelDrafter(PagedDrafter):
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        self._engine = engine = Engine(checkpoint, replace(options, is_draft=True))
        info = draft_pb2.DraftServiceInfoResponse(
            drafter=checkpoint.name, tokenizer_fingerprint=fingerprint(load_tokenizer(checkpoint))
        )
        super().__init__(engine, info, engine.config.vocab_size)
        self._warm_up()
        # Search reads every pass's result on the host, which would stall a GPU.
        self._searches = engine.device.type == "cpu" and not engine.capture

    def _prefill(self, batch: Batch, jobs: Sequence[DraftJob]) -> None:
        self._engine.logits(batch)

    def _passes(self, roots: Batch, jobs: Sequence[DraftJob], processor: LogitsProcessor) -> Passes:
        return ModelPasses(self._engine, roots, processor)

    def _builder(self, job: DraftJob) -> TreeBuilder:
        if self._searches and not (job.draw_from or job.chain):
            return Search(self._engine, job.node_budget, job.price)
        return super()._builder(job)
