"""The inputs of one forward pass, as flat tensors. Trees of any shape use the same tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree

NO_SLOT = -1
NOT_FORCED = -1


@dataclass(frozen=True)
class Segment:
    """One sequence's rows: committed tokens from position `start`, then a tree's draft nodes.

    The last committed token is the tree's root. Without a tree it yields no logits.
    """

    pages: Sequence[int]  # It is a PageTable if the cache has a window group.
    start: int
    token_ids: Sequence[int]
    tree: TokenTree | None
    sampling: SamplingOptions
    # Simulated acceptance accepts a path this deep, whatever the target picks.
    forced_depth: int = NOT_FORCED
    # This many leading rows, all before the root, also yield logits, for prompt logprobs.
    scored_rows: int = 0
    # This many leading rows ran in an earlier pass and are left out. Only a drafter skips any.
    skipped_rows: int = 0
    # Rows that are recomputed only for their hidden states write no KV, as pages may be shared.
    writes_kv: bool = True
    # A token's position is its row's plus this, which is 1 for a draft head.
    shift: int = 0
    rank: int = 0  # Under data-parallel attention, this rank holds its pages.
    returns_logits: bool = True  # If false, that rank need not send its logits to rank 0.
    lora_slot: int = NO_SLOT  # The slot of the sequence's adapter. The base has none.

    @property
    def rows(self) -> int:
        return len(self.token_ids) + len(self.tree or ()) - self.skipped_rows

    @property
    def tree_outputs(self) -> int:
        return 0 if self.tree is None else min(1 + len(self.tree), self.rows)

    @property
    def outputs(self) -> int:
        return self.scored_rows + self.tree_outputs


@dataclass(frozen=True, eq=False)
class Sampling:
    """The sampling options, as tensors with a value for each row of logits."""

    temperatures: torch.Tensor  # f64
    top_ks: torch.Tensor
    top_ps: torch.Tensor  # f64
    gaps: torch.Tensor  # f64. Min-p keeps the logits that are at most this far below the highest.
    seeds: torch.Tensor
    positions: torch.Tensor  # The sampled token's position and the seed key the noise.

    @staticmethod
    def greedy(rows: int, device: torch.device) -> "Sampling":
        zeros = torch.zeros(rows, dtype=torch.int64, device=device)
        return Sampling(*[zeros] * len(fields(Sampling))).untruncated(temperature=0)

    @property
    def columns(self) -> tuple[torch.Tensor, ...]:
        return tuple(getattr(self, each.name) for each in fields(self))

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Sampling":
        return Sampling(*map(change, self.columns))

    def untruncated(self, temperature: float) -> "Sampling":
        """Turns top-k, top-p and min-p off, and keeps the same noise."""
        ones = torch.ones_like(self.seeds, dtype=torch.float64)
        return replace(
            self,
            temperatures=ones * temperature,
            top_ks=torch.zeros_like(self.seeds),
            top_ps=ones,
            gaps=ones * math.inf,
        )


@dataclass(frozen=True, eq=False)
class Draws:
    """The distributions that each row's children were drawn from, for rejection sampling."""

    token_ids: torch.Tensor  # [rows, MAX_DRAW_TOKENS]
    logits: torch.Tensor  # It has the same shape, in f32, and is padded with -inf.
    children: torch.Tensor  # [rows]: how many of the tokens, from the first, are in the tree.
    thresholds: torch.Tensor  # Each child has a uniform number in [0, 1).


@dataclass(frozen=True, eq=False)
class Batch:
    """Its tensors are int64. Node i of a tree keeps its KV in the entry `tree_start + i`.

    A row sees entries below its `tree_start`, and `tree_start + i` for each bit i of its
    `ancestors`. A committed token is the root of a tree of its own, so one rule covers all rows.
    """

    # [rows]
    token_ids: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # The row's KV goes to page * PAGE_TOKENS + offset.
    tree_starts: torch.Tensor
    ancestors: torch.Tensor
    page_starts: torch.Tensor  # The row's page table starts here in `pages`.
    # [segments]
    row_starts: torch.Tensor
    row_counts: torch.Tensor
    output_starts: torch.Tensor  # This is the root's index among the outputs. Its nodes follow it.
    output_counts: torch.Tensor
    forced_depths: torch.Tensor
    # It holds the segments' page tables, perhaps with unused entries between them.
    pages: torch.Tensor
    # [outputs]
    output_rows: torch.Tensor
    sampling: Sampling
    longest_table: int  # No row sees past this many of its sequence's pages.
    # It counts the longest segment's rows if the batch has no draft nodes, and is otherwise zero.
    longest_chunk: int = 0
    # These take the place of `slots` and `pages` in the window group, if the cache has one.
    window_slots: torch.Tensor | None = None
    window_pages: torch.Tensor | None = None
    lora_slots: torch.Tensor | None = None  # [rows]. A drafter's own batches have none.

    @property
    def windowed(self) -> "Batch":
        """Returns the same rows, for layers whose page layout has a window."""
        return self._in_window_group or self

    @cached_property
    def _in_window_group(self) -> "Batch | None":
        slots, pages = self.window_slots, self.window_pages
        if slots is None or pages is None:
            return None
        return replace(self, slots=slots, pages=pages, window_slots=None, window_pages=None)

    @cached_property
    def without_slots(self) -> "Batch":
        """Returns the same rows, for layers that write no KV."""
        return replace(self, slots=torch.full_like(self.slots, NO_SLOT))
