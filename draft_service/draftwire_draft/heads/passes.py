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
        aux_states: Tensor,
        processor: LogitsProcessor = NO_PROCESSING,
    ) -> None:
        super().__init__(runtime.ops, roots, processor)
        self._guess, self._extend = runtime.model.begin(roots, aux_states.float(), runtime.cache)
        self._states = self._guess.states[:, None]  # [sequences, nodes that have run, ...]

    def _run(self) -> Tensor:
        self.confidences = self._guess.confidences
        return self._guess.logits

    def advance(self, token_ids: Tensor, depths: Tensor, above: Tensor) -> None:
        super().advance(token_ids, depths, above)
        sequences, nodes = (
            torch.arange(size, device=above.device) for size in self._states.shape[:2]
        )
        parents = ((above[..., None] >> nodes & 1) * nodes).amax(2)  # Each mask's highest bit.
        self._guess = self._extend(
            self.batch, self._states[sequences[:, None], parents].flatten(0, 1)
        )
        self._states = torch.cat(
            [self._states, self._guess.states.unflatten(0, above.shape)], dim=1
        )
