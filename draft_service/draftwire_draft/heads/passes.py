"""A head's passes, in which each node takes its parent's hidden state as input."""

import torch
from torch import Tensor

from draftwire_draft.heads.interface import Head
from draftwire_draft.passes import Passes
from draftwire_engine.batch import Batch
from draftwire_engine.engine import Runtime
from draftwire_engine.logits_processor import NO_PROCESSING, LogitsProcessor


class HeadPasses(Passes):
    def __init__(
        self,
        runtime: Runtime[Head],
        roots: Batch,
        aux_hidden_states: Tensor,
        processor: LogitsProcessor = NO_PROCESSING,
    ) -> None:
        super().__init__(runtime.ops, roots, processor)
        self._guess, self._extend = runtime.model.begin(
            roots, aux_hidden_states.float(), runtime.cache
        )
        self._states = self._guess.states  # It grows by each pass's output states.

    def _run(self) -> Tensor:
        self.confidences = self._guess.confidences
        return self._guess.logits

    def advance(
        self, token_ids: Tensor, depths: Tensor, above: Tensor, parent_outputs: Tensor
    ) -> None:
        super().advance(token_ids, depths, above, parent_outputs)
        self._guess = self._extend(self.batch, self._states[parent_outputs.flatten()])
        self._states = torch.cat([self._states, self._guess.states])
