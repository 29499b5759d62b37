"""A drafter's passes over one batch of sequences: first their roots, then nodes below."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from draftwire_engine.batch import NO_SLOT, Batch
from draftwire_engine.engine import Engine
from draftwire_engine.kernels.interface import Ops
from draftwire_engine.logits_processor import LogitsProcessor
from draftwire_engine.pages import PAGE_TOKENS


class Passes(ABC):
    """It reads no tensor on the host, so a graph can hold all of its passes."""

    def __init__(self, ops: Ops, roots: Batch, processor: LogitsProcessor | None) -> None:
        self.ops = ops
        self.roots = roots
        self.batch = roots  # Of the next pass.
        # If the model predicts it: the probability that each output's best token is accepted.
        self.confidences: Tensor | None = None
        self._processor = processor
        self._nodes = [roots.output_rows[:, None][:, :0]]  # Each pass's tokens: [sequences, width].

    @abstractmethod
    def _run(self) -> Tensor: ...

    def logits(self) -> Tensor:
        """Runs the pass. [sequences * width, vocab]."""
        batch, logits = self.batch, self._run()
        if self._processor is None:
            return logits
        rows, sequences = len(logits), len(self.roots.output_rows)
        owners = torch.arange(rows, device=logits.device) // (rows // sequences)
        ancestors, node_tokens = batch.ancestors[batch.output_rows], torch.cat(self._nodes, dim=1)
        return self._processor.apply(
            logits, owners, batch.sampling.positions, ancestors, node_tokens
        )

    def advance(self, token_ids: Tensor, depths: Tensor, above: Tensor) -> None:
        """Sets up a pass over these nodes [sequences, width], in the next free cache entries.

        `above` has the ancestor masks of their parents.
        """
        first = 1 + sum(each.shape[1] for each in self._nodes)
        nodes = torch.arange(first, first + token_ids.shape[1], device=token_ids.device)
        self._nodes.append(token_ids)
        ancestors = above | torch.ones_like(nodes) << nodes
        self.batch = below_roots(self.roots, token_ids, nodes, depths, ancestors)


class ModelPasses(Passes):
    def __init__(
        self, engine: Engine, roots: Batch, processor: LogitsProcessor | None = None
    ) -> None:
        super().__init__(engine.ops, roots, processor)
        self._engine = engine

    def _run(self) -> Tensor:
        return self._engine.logits(self.batch)


def below_roots(
    roots: Batch, token_ids: Tensor, nodes: Tensor, depths: Tensor, ancestors: Tensor
) -> Batch:
    """A few rows for each root. `nodes` is [width], and the rest [sequences, width]."""
    width = token_ids.shape[1]
    rows = torch.arange(token_ids.numel(), device=token_ids.device)
    live = roots.row_counts > 0  # A padded segment must stay padding.
    root_positions = (roots.positions[roots.output_rows] * live)[:, None]
    page_starts = roots.page_starts[roots.output_rows]
    entries = root_positions + nodes
    pages = roots.pages[page_starts[:, None] + entries // PAGE_TOKENS]
    slots = (pages * PAGE_TOKENS + entries % PAGE_TOKENS).masked_fill(~live[:, None], NO_SLOT)
    starts, counts = rows[::width].contiguous(), live * width
    sampling = roots.sampling.map(lambda column: column.repeat_interleave(width))
    return Batch(
        token_ids=token_ids.flatten().contiguous(),
        positions=(root_positions + depths).flatten(),
        slots=slots.flatten(),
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
    )
