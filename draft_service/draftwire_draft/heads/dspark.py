"""DSpark: DFlash, plus a Markov head on the previous token and a head that predicts acceptance."""

import torch
from torch import Tensor

from draftwire_draft.heads.dflash import BlockHead, DFlash, Refine
from draftwire_draft.heads.interface import Fields, Head
from draftwire_draft.heads.layouts import is_speculators
from draftwire_engine.layers.linear import load_linear
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models.family import Family
from draftwire_engine.unsupported import refuse_if


class DSpark(DFlash):
    predicts_next = True

    def __init__(self, fields: Fields, target: Family) -> None:
        super().__init__(fields, target)
        # In speculators both extra heads are on by default, and elsewhere they are off.
        settings, on_by_default = self.settings, is_speculators(fields)
        self.rank = settings.get("markov_rank", 256 if on_by_default else 0)
        form = settings.get("markov_head_type", "vanilla")
        refuse_if(f"the Markov head {form}", self.rank and form not in ("vanilla", "gated"))
        self.is_gated = form == "gated"
        is_trained = on_by_default or settings.get("confidence_head_alpha", 0) > 0
        self.has_confidence = settings.get("enable_confidence_head", is_trained)
        self.confidence_rank = (
            self.rank if settings.get("confidence_head_with_markov", on_by_default) else 0
        )

    def build(self, own: Loader, targets: Loader) -> Head:
        return _DSpark(self, own, targets)


class _DSpark(BlockHead):
    def __init__(self, kind: DSpark, own: Loader, targets: Loader) -> None:
        super().__init__(kind, own, targets)
        hidden, rank, self._dspark = kind.config.hidden_size, kind.rank, kind
        if rank:
            self._previous = load_linear(own, "markov_head.markov_w1", rank, kind.config.vocab_size)
            self._bias = load_linear(own, "markov_head.markov_w2", rank, self._vocabulary.size)
        if rank and kind.is_gated:
            self._gate = load_linear(
                own, "markov_head.gate_proj", hidden + rank, rank, has_bias=True
            )
        if kind.has_confidence:
            inputs = hidden + kind.confidence_rank
            self._confidence = load_linear(own, "confidence_head.proj", inputs, 1, has_bias=True)

    def _refiner(self, scores: Tensor, states: Tensor) -> Refine:
        return lambda rows, previous: self._refine(scores[rows], states[rows], previous)

    def _refine(
        self, scores: Tensor, states: Tensor, previous: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        kind, both = self._dspark, states
        if kind.rank:
            embedded = self._previous.rows(previous)
            both = torch.cat([states, embedded], dim=1)
            scores = scores + self._bias(
                embedded * self._gate(both).sigmoid() if kind.is_gated else embedded
            )
        if not kind.has_confidence:
            return scores, None
        logits = self._confidence(both if kind.confidence_rank else states)
        return scores, logits[:, 0].float().sigmoid()
