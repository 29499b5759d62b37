"""Drafts with a small language model, which need not share the target's tokenizer or context."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from draftwire.sampling import LogitsAdjustment, SamplingOptions
from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire.v1 import draft_pb2
from draftwire.worker.sequence_table import Refusal, SequenceKey, Update
from draftwire_draft.drafters.paged import PagedDrafter
from draftwire_draft.drafters.prompts import shorten
from draftwire_draft.interface import MAX_TOKENS, DraftJob
from draftwire_draft.passes import ModelPasses, Passes
from draftwire_draft.translation.translator import Translator
from draftwire_draft.translation.trees import TranslatingBestFirst
from draftwire_draft.trees.adaptive import AdaptiveBestFirst
from draftwire_draft.trees.interface import TreeBuilder
from draftwire_engine.batch import Batch
from draftwire_engine.checkpoint.interface import Checkpoint, reading
from draftwire_engine.checkpoint.text_config import fingerprint, load_tokenizer
from draftwire_engine.engine import Engine
from draftwire_engine.logits_processor import LogitsProcessor
from draftwire_engine.options import EngineOptions


@dataclass(slots=True)
class _Sequence:
    """A lookup brings a whole prompt. Updates within it only set the pace of its prefill."""

    prompt_tokens: int = sys.maxsize  # See ProposeRequest.prompt_tokens.
    target_ids: list[int] = field(default_factory=list)
    draft_ids: list[int] = field(default_factory=list)  # The model reads these in their place.
    computed: int = 0  # This many of `draft_ids` have KV.
    job: DraftJob | None = None  # It is the job that was last reserved, in the draft's tokens.

    @property
    def num_computed_tokens(self) -> int:
        """Counts in the target's tokens, so that the gateway sends as many as lack KV here."""
        return max(len(self.target_ids) - (len(self.draft_ids) - self.computed), 0)


class ModelDrafter(PagedDrafter):
    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, target: Checkpoint | None = None
    ) -> None:
        """Without a `target`, it drafts only for one that has its own tokenizer."""
        self._engine = engine = Engine(checkpoint, replace(options, is_draft=True))
        ours, theirs = load_tokenizer(checkpoint), target and load_tokenizer(target)
        info = draft_pb2.DraftServiceInfoResponse(
            drafter=checkpoint.name,
            tokenizer_fingerprint=fingerprint(ours),
            pass_bytes=int(engine.pass_bytes),
        )
        self._translator = None
        if ours and theirs and (wanted := fingerprint(theirs)) != info.tokenizer_fingerprint:
            with reading(f"the tokenizers of {checkpoint.name} and of its target"):
                self._translator = Translator(theirs, ours, engine.config.vocab_size)
            info.tokenizer_fingerprint = wanted
        super().__init__(engine, info, engine.config.vocab_size)
        self._warm_up()
        # An adaptive tree reads every pass's result on the host, which would stall a GPU.
        self._adapts = engine.device.type == "cpu" and not engine.capture
        self.max_model_len = MAX_TOKENS
        self._by_key: dict[SequenceKey, _Sequence] = {}

    def restore(
        self, key: SequenceKey, token_ids: list[int], cache_salt: int = 0, prompt_tokens: int = 0
    ) -> int:
        context, limit = self._engine.max_model_len, prompt_tokens or sys.maxsize
        translate = self._translator.prompt if self._translator else list
        cached_length = partial(self._engine.pool.cached_length, salt=cache_salt)
        draft_ids = shorten(token_ids, translate, cached_length, context, limit)
        computed = super().restore(key, draft_ids, cache_salt)
        self._by_key[key] = sequence = _Sequence(limit, token_ids, draft_ids, computed)
        return sequence.num_computed_tokens

    def reserve(self, job: DraftJob) -> bool:
        is_new, sequence = job.update.key not in self._by_key, self._follow(job)
        sequence.job = own = self._own_job(job, sequence)
        try:
            has_room = super().reserve(own)
        except Refusal as refusal:  # It rewound to where the cache no longer reaches.
            sequence.computed = refusal.num_computed_tokens or 0
            raise Refusal.resend(min(sequence.num_computed_tokens, job.update.start)) from None
        if is_new and not has_room:  # The worker has no record of it, and would never release it.
            self.release(job.update.key)
        return has_room

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        sequences = [self._by_key[job.update.key] for job in jobs]
        own = [each.job for each in sequences if each.job]
        trees = super().propose(own)
        for sequence, job in zip(sequences, own, strict=True):
            sequence.computed = job.update.end
        if translator := self._translator:
            trees = [
                translator.tree(tree, each.healed_token, each.target_root).prefix(job.node_budget)
                for tree, each, job in zip(trees, own, jobs, strict=True)
            ]
        return trees

    def release(self, key: SequenceKey) -> None:
        super().release(key)
        self._by_key.pop(key, None)

    def _follow(self, job: DraftJob) -> _Sequence:
        """Brings the sequence's tokens up to date."""
        update = job.update
        sequence = self._by_key.setdefault(update.key, _Sequence())
        if update.start > len(sequence.target_ids):  # It was rewound, and then found no room.
            raise Refusal.resend(sequence.num_computed_tokens)
        known = sequence.target_ids[update.start : update.end]
        # A tree from before the last known token means that the sequence was rewound.
        ends_early = job.node_budget and update.end < len(sequence.target_ids)
        if ends_early or known != update.token_ids[: len(known)]:
            return self._start_again(sequence, update)
        if new := update.token_ids[len(known) :]:
            sequence.target_ids += new
            if self._translator:
                unchanged = self._translator.append(sequence.draft_ids, new)
                sequence.computed = min(sequence.computed, unchanged)
            else:
                sequence.draft_ids += new
        if len(sequence.draft_ids) > self._engine.max_model_len:
            sequence = self._start_again(sequence, update)
            # The gateway then prefills it a chunk at a time.
            if sequence.num_computed_tokens < update.start:
                raise Refusal.resend(sequence.num_computed_tokens)
        return sequence

    def _start_again(self, old: _Sequence, update: Update) -> _Sequence:
        token_ids = old.target_ids[: update.start] + update.token_ids
        self.restore(update.key, token_ids, update.cache_salt, old.prompt_tokens)
        return self._by_key[update.key]

    def _own_job(self, job: DraftJob, sequence: _Sequence) -> DraftJob:
        """The job in the draft's own tokens and positions."""
        update, length = job.update, len(sequence.target_ids)
        draft_ids = sequence.draft_ids or [0]  # No token of the target's has had any text.
        # An update with a third of the unsent target tokens prefills a third of the draft's.
        lacking = len(draft_ids) - sequence.computed
        end = len(draft_ids) - lacking * (length - update.end) // (length - update.start)
        skipped = length - len(draft_ids)
        job = replace(job, skipped_tokens=skipped)
        sampling = _with_prompt_shorter_by(skipped, update.sampling)
        if self._translator:
            job = replace(job, draw_from=0, target_length=length, target_root=update.token_ids[-1])
            sampling = _without_token_ids(sampling)
            if not (job.node_budget and self._uses_adaptive_trees(job)):
                sampling = replace(sampling, temperature=0)  # Its noise would not be the target's.
            elif end > 1 and draft_ids[-1] < self._engine.config.vocab_size:
                end, nodes = end - 1, min(job.node_budget + 1, MAX_DRAFT_NODES)
                job = replace(job, healed_token=draft_ids[end], node_budget=nodes)
        start = min(sequence.computed, end - 1)
        own = replace(update, start=start, token_ids=draft_ids[start:end], sampling=sampling)
        return replace(job, update=own)

    def _prefill(self, batch: Batch, jobs: Sequence[DraftJob]) -> None:
        self._engine.logits(batch)

    def _passes(self, roots: Batch, jobs: Sequence[DraftJob], processor: LogitsProcessor) -> Passes:
        return ModelPasses(self._engine, roots, processor)

    def _uses_adaptive_trees(self, job: DraftJob) -> bool:
        return self._adapts and not (job.draw_from or job.chain)

    def _builder(self, job: DraftJob) -> TreeBuilder:
        if not self._uses_adaptive_trees(job):
            return super()._builder(job)
        if self._translator:
            return TranslatingBestFirst(
                self._engine, job.node_budget, job.thresholds, self._translator
            )
        return AdaptiveBestFirst(self._engine, job.node_budget, job.thresholds)


def _with_prompt_shorter_by(tokens: int, sampling: SamplingOptions) -> SamplingOptions:
    if not (tokens and (adjustment := sampling.adjustment)):
        return sampling
    length = max(adjustment.prompt_length - tokens, 0)
    return replace(sampling, adjustment=replace(adjustment, prompt_length=length))


def _without_token_ids(sampling: SamplingOptions) -> SamplingOptions:
    """Bans and biases name the target's tokens. Penalties mean the same in any vocabulary."""
    if not ((old := sampling.adjustment) and old.has_penalties):
        return replace(sampling, adjustment=None)
    penalties = LogitsAdjustment(
        old.prompt_length,
        repetition_penalty=old.repetition_penalty,
        frequency_penalty=old.frequency_penalty,
        presence_penalty=old.presence_penalty,
    )
    return replace(sampling, adjustment=penalties)
