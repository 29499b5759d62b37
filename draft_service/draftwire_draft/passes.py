"""A drafter's forward passes over a batch: first the roots, then nodes of their trees."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from draftwire_engine.batch import NO_SLOT, Batch
from draftwire_engine.engine import Engine
from draftwire_engine.kernels.interface import Ops
from draftwire_engine.logits_processor import NO_PROCESSING, LogitsProcessor
from draftwire_engine.pages import PAGE_TOKENS


class Passes(ABC):
    """Never syncs with the host, so that one CUDA graph can hold all of the passes."""

    def __init__(self, ops: Ops, roots: Batch, processor: LogitsProcessor) -> None:
        self.ops = ops
        self.roots = roots
        self.batch = roots  # The next pass's inputs.
        # If the model predicts it: the probability that each output's best token is accepted.
        self.confidences: Tensor | None = None
        self._processor = processor
        self._next_node = 1

    @abstractmethod
    def _run(self) -> Tensor: ...

    def logits(self) -> Tensor:
        """Runs the pass. [sequences * width, vocab]."""
        return self._processor.apply(self._run(), self.batch)

    def advance(self, token_ids: Tensor, depths: Tensor, above: Tensor) -> None:
        """Sets up a pass over these nodes [sequences, width], in the next free cache entries.

        `above` has the ancestor masks of their parents.
        """
        first, self._next_node = self._next_node, self._next_node + token_ids.shape[1]
        nodes = torch.arange(first, self._next_node, device=token_ids.device)
        ancestors = above | torch.ones_like(nodes) << nodes
        self.batch = below_roots(self.roots, token_ids, nodes, depths, ancestors)


class ModelPasses(Passes):
    def __init__(
        self, engine: Engine, roots: Batch, processor: LogitsProcessor = NO_PROCESSING
    ) -> None:
        super().__init__(engine.ops, roots, processor)
        self._engine = engine

    def _run(self) -> Tensor:
        return self._engine.logits(self.batch)


def below_roots(
    roots: Batch, token_ids: Tensor, nodes: Tensor, depths: Tensor, ancestors: Tensor
) -> Batch:
    """A batch of `width` nodes for each root. `nodes` is [width], the rest [sequences, width]."""
    width = token_ids.shape[1]
    rows = torch.arange(token_ids.numel(), device=token_ids.device)
    live = roots.row_counts > 0  # A padded segment must stay padding.
    root_positions = (roots.positions[roots.output_rows] * live)[:, None]
    page_starts = roots.page_starts[roots.output_rows]
    entries = root_positions + nodes
    places, offsets = page_starts[:, None] + entries // PAGE_TOKENS, entries % PAGE_TOKENS

    def slots_in(pages: Tensor) -> Tensor:
        slots = pages[places] * PAGE_TOKENS + offsets
        return slots.masked_fill(~live[:, None], NO_SLOT).flatten()

    starts, counts = rows[::width].contiguous(), live * width
    sampling = roots.sampling.map(lambda column: column.repeat_interleave(width))
    return Batch(
        token_ids=token_ids.flatten().contiguous(),
        positions=(root_positions + depths).flatten(),
        slots=slots_in(roots.pages),
        tree_starts=root_positions.repeat_interleave(width),
        ancestors=ancestors.flatten().contiguous(),
        page_starts=page_starts.repeat_interleave(width),
        row_starts=starts,
        row_counts=counts,
        output_starts=starts,
        output_counts=counts,
        forced_depths=roots.forced_depths,
        pages=roots.pages,
        output_rows=rows,
        sampling=replace(sampling, positions=sampling.positions + depths.flatten()),
        window_slots=None if roots.window_pages is None else slots_in(roots.window_pages),
        window_pages=roots.window_pages,
    )
