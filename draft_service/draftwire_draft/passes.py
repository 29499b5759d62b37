"""A draft model's passes over one batch of sequences: first their roots, then nodes below."""

from dataclasses import replace

import torch
from torch import Tensor

from draftwire_engine.adjuster import Adjuster
from draftwire_engine.batch import NO_SLOT, Batch
from draftwire_engine.engine import Engine
from draftwire_engine.pages import PAGE_TOKENS


class Passes:
    """It reads no tensor on the host, so a graph can hold all of its passes."""

    def __init__(self, engine: Engine, roots: Batch, adjuster: Adjuster | None) -> None:
        self.ops = engine.ops
        self.batch = roots  # Of the next pass.
        self._engine = engine
        self._roots = roots
        self._adjuster = adjuster
        self._nodes = [roots.output_rows[:, None][:, :0]]  # Each pass's tokens: [sequences, width].

    def logits(self) -> Tensor:
        """Runs the pass. [sequences * width, vocab]."""
        batch, logits = self.batch, self._engine.logits(self.batch)
        if self._adjuster is None:
            return logits
        rows, sequences = len(logits), len(self._roots.output_rows)
        owners = torch.arange(rows, device=logits.device) // (rows // sequences)
        ancestors, node_tokens = batch.ancestors[batch.output_rows], torch.cat(self._nodes, dim=1)
        return self._adjuster.apply(
            logits, owners, batch.sampling.positions, ancestors, node_tokens
        )

    def advance(self, token_ids: Tensor, depths: Tensor, above: Tensor) -> None:
        """Sets up a pass over these nodes [sequences, width], in the next free cache entries.

        `above` has the ancestor masks of their parents.
        """
        roots, width = self._roots, token_ids.shape[1]
        rows = torch.arange(token_ids.numel(), device=token_ids.device)
        nodes = 1 + sum(each.shape[1] for each in self._nodes) + rows[:width]
        self._nodes.append(token_ids)
        live = roots.row_counts > 0  # A padded segment must stay padding.
        root_positions = (roots.positions[roots.output_rows] * live)[:, None]
        page_starts = roots.page_starts[roots.output_rows]
        entries = root_positions + nodes
        pages = roots.pages[page_starts[:, None] + entries // PAGE_TOKENS]
        slots = (pages * PAGE_TOKENS + entries % PAGE_TOKENS).masked_fill(~live[:, None], NO_SLOT)
        positions = (root_positions + depths).flatten()
        starts, counts = rows[::width].contiguous(), live * width
        sampling = roots.sampling.map(lambda column: column.repeat_interleave(width))
        self.batch = Batch(
            token_ids=token_ids.flatten().contiguous(),
            positions=positions,
            slots=slots.flatten(),
            tree_starts=root_positions.repeat_interleave(width),
            ancestors=(above | torch.ones_like(nodes) << nodes).flatten(),
            page_starts=page_starts.repeat_interleave(width),
            row_starts=starts,
            row_counts=counts,
            output_starts=starts,
            output_counts=counts,
            forced_depths=roots.forced_depths,
            pages=roots.pages,
            output_rows=rows,
            sampling=replace(sampling, positions=positions + 1),
        )
