"""A drafter's forward passes over a batch: first the roots, then nodes of their trees."""

from abc import ABC, abstractmethod

from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.engine import Engine
from draftwire_engine.kernels.interface import Ops
from draftwire_engine.logits_processor import NO_PROCESSING, LogitsProcessor


class Passes(ABC):
    """It never syncs with the host, so that one CUDA graph can hold all of the passes."""

    def __init__(self, ops: Ops, roots: Batch, processor: LogitsProcessor) -> None:
        self.ops = ops
        self.roots = roots
        self.batch = roots  # The next pass runs this.
        # Some models predict the probability that each output's best token is accepted.
        self.confidences: Tensor | None = None
        self._processor = processor
        self._next_node = 1

    @abstractmethod
    def _run(self) -> Tensor: ...

    def logits(self) -> Tensor:
        """Runs the pass, and returns [sequences * width, vocab]."""
        return self._processor.apply(self._run(), self.batch)

    def advance(
        self, token_ids: Tensor, depths: Tensor, above: Tensor, parent_outputs: Tensor
    ) -> None:
        """Sets up a pass over these nodes, in the next free cache entries.

        All are [sequences, width], and as in Candidates.
        """
        first, self._next_node = self._next_node, self._next_node + token_ids.shape[1]
        self.batch = self.ops.below_roots(self.roots, token_ids, first, depths, above)


class ModelPasses(Passes):
    def __init__(
        self, engine: Engine, roots: Batch, processor: LogitsProcessor = NO_PROCESSING
    ) -> None:
        super().__init__(engine.ops, roots, processor)
        self._engine = engine

    def _run(self) -> Tensor:
        return self._engine.logits(self.batch)
