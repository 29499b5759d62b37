"""The inputs of one forward pass, as flat tensors. The shape of a tree is data in them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.pages import PAGE_TOKENS

NO_SLOT = -1
NOT_FORCED = -1


@dataclass(frozen=True)
class Segment:
    """One sequence's rows: committed tokens from position `start`, then a tree's draft nodes.

    The last committed token is the tree's root. Without a tree it yields no logits.
    """

    pages: Sequence[int]
    start: int
    token_ids: Sequence[int]
    tree: TokenTree | None
    sampling: SamplingOptions
    # Simulated acceptance: accept a path this deep, whatever the target picks.
    forced_depth: int = NOT_FORCED
    # This many rows from the first, all before the root, yield logits too.
    scored_rows: int = 0
    # This many rows from the first have run before, and are left out. Only a drafter skips any.
    skipped_rows: int = 0
    # Rows that run again, for their states alone, must leave shared pages as they are.
    writes_kv: bool = True
    # How far the tokens lie ahead of their rows' positions. A head's lie one ahead.
    shift: int = 0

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
    """How to pick from each row of logits. All [outputs]."""

    temperatures: torch.Tensor  # f64
    top_ks: torch.Tensor
    top_ps: torch.Tensor  # f64
    gaps: torch.Tensor  # f64. Min-p keeps the logits that are at most this far below the highest.
    seeds: torch.Tensor
    positions: torch.Tensor  # Of the token to be picked.

    @staticmethod
    def greedy(rows: int, device: torch.device) -> "Sampling":
        zeros = torch.zeros(rows, dtype=torch.int64, device=device)
        return Sampling(*[zeros] * len(fields(Sampling))).untruncated(temperature=0)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Sampling":
        return Sampling(*(change(getattr(self, each.name)) for each in fields(self)))

    def untruncated(self, temperature: float) -> "Sampling":
        """With the same noise."""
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
    """For rejection sampling: what each row's children were drawn from, in the order drawn."""

    token_ids: torch.Tensor  # [rows, MAX_DRAW_TOKENS]
    logits: torch.Tensor  # The same, f32. Padding is -inf.
    children: torch.Tensor  # [rows]: how many of the tokens, from the first, are in the tree.
    thresholds: torch.Tensor  # Like `logits`: a uniform number in [0, 1) for each child.


@dataclass(frozen=True, eq=False)
class Batch:
    """All int64. Node i of a tree keeps its KV in its sequence's entry `tree_start + i`.

    A row sees entries below its `tree_start`, and `tree_start + i` for each bit i of its
    `ancestors`. A committed token is the root of a tree of its own, so one rule covers all rows.
    """

    # [rows]
    token_ids: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # page * PAGE_TOKENS + offset, where the row's KV goes.
    tree_starts: torch.Tensor
    ancestors: torch.Tensor
    page_starts: torch.Tensor  # Where in `pages` the row's sequence starts.
    # [segments]
    row_starts: torch.Tensor
    row_counts: torch.Tensor
    output_starts: torch.Tensor  # The root's place among the outputs. Its nodes follow it.
    output_counts: torch.Tensor
    forced_depths: torch.Tensor
    # The segments' page lists, end to end.
    pages: torch.Tensor
    # [outputs]
    output_rows: torch.Tensor
    sampling: Sampling
    # Rows of the longest segment if the batch is known to have no draft nodes, and otherwise zero.
    longest_chunk: int = 0

    @cached_property
    def without_slots(self) -> "Batch":
        """The same rows, for layers that write no KV."""
        return replace(self, slots=torch.full_like(self.slots, NO_SLOT))


class BatchShape(NamedTuple):
    rows: int
    segments: int
    outputs: int
    pages: int

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "BatchShape":
        return cls(
            sum(each.rows for each in segments),
            len(segments),
            sum(each.outputs for each in segments),
            sum(len(each.pages) for each in segments),
        )


# Each column's dimension, type and padding. A padded row has no slot, so it writes no KV, and a
# padded segment has no rows. The pages come last, as only their used part is copied.
_COLUMNS: dict[str, tuple[str, type[np.generic], int]] = {
    "token_ids": ("rows", np.int64, 0),
    "positions": ("rows", np.int64, 0),
    "slots": ("rows", np.int64, NO_SLOT),
    "tree_starts": ("rows", np.int64, 0),
    "ancestors": ("rows", np.int64, 1),
    "page_starts": ("rows", np.int64, 0),
    "row_starts": ("segments", np.int64, 0),
    "row_counts": ("segments", np.int64, 0),
    "output_starts": ("segments", np.int64, 0),
    "output_counts": ("segments", np.int64, 0),
    "forced_depths": ("segments", np.int64, NOT_FORCED),
    "output_rows": ("outputs", np.int64, 0),
    "temperatures": ("outputs", np.float64, 0),
    "top_ks": ("outputs", np.int64, 0),
    "top_ps": ("outputs", np.float64, 1),
    "gaps": ("outputs", np.float64, 0),
    "seeds": ("outputs", np.uint64, 0),
    "pick_positions": ("outputs", np.int64, 0),
    "pages": ("pages", np.int64, 0),
}


class BatchBuffer:
    """A batch whose tensors are views of one buffer, so that filling it is one copy."""

    def __init__(self, shape: BatchShape, device: torch.device, longest_chunk: int = 0) -> None:
        spans, size = {}, 0
        for name, (dimension, _, _) in _COLUMNS.items():
            length = getattr(shape, dimension)
            spans[name] = slice(size, size + length)
            size += length + length % 2  # Triton compiles anew for each alignment below 16 bytes.
        self._pages_start = spans["pages"].start
        self._host = torch.zeros(size, dtype=torch.int64)
        self._device = self._host.to(device)
        words = self._host.numpy()
        self._columns = {name: words[spans[name]].view(_COLUMNS[name][1]) for name in spans}

        views = {name: self._device[span] for name, span in spans.items()}
        sampling = Sampling(
            temperatures=views.pop("temperatures").view(torch.float64),
            top_ks=views.pop("top_ks"),
            top_ps=views.pop("top_ps").view(torch.float64),
            gaps=views.pop("gaps").view(torch.float64),
            seeds=views.pop("seeds"),
            positions=views.pop("pick_positions"),
        )
        self.batch = Batch(**views, sampling=sampling, longest_chunk=longest_chunk)

    def fill(self, segments: Sequence[Segment]) -> None:
        values: dict[str, list[float]] = {name: [] for name in _COLUMNS}
        for segment in segments:
            _append(values, segment)
        for name, (_, _, padding) in _COLUMNS.items():
            column, used = self._columns[name], len(values[name])
            column[:used] = values[name]
            if name != "pages" and used < len(column):
                column[used:] = padding
        if self._device is not self._host:
            end = self._pages_start + len(values["pages"])
            self._device[:end].copy_(self._host[:end])


def build_batch(segments: Sequence[Segment], device: torch.device) -> Batch:
    """A batch of just the size needed, for an eager pass."""
    has_nodes = any(each.tree for each in segments)
    longest_chunk = 0 if has_nodes else max(each.rows for each in segments)
    buffer = BatchBuffer(BatchShape.of(segments), device, longest_chunk)
    buffer.fill(segments)
    return buffer.batch


def _append(columns: dict[str, list[float]], segment: Segment) -> None:
    tree, options = segment.tree or TokenTree(), segment.sampling
    rows, scored, outputs = segment.rows, segment.scored_rows, segment.outputs
    tree_outputs = outputs - scored
    masks = tree.ancestor_masks()
    root = segment.start + len(segment.token_ids) - 1
    before_root = range(segment.start, root)
    node_positions = [root + mask.bit_count() - 1 for mask in masks]
    first_row = len(columns["token_ids"])

    kept, first_entry = slice(segment.skipped_rows, None), segment.start + segment.skipped_rows
    columns["token_ids"] += [*segment.token_ids, *tree.token_ids][kept]
    columns["positions"] += [*before_root, *node_positions][kept]
    columns["slots"] += (
        [
            segment.pages[entry // PAGE_TOKENS] * PAGE_TOKENS + entry % PAGE_TOKENS
            for entry in range(first_entry, first_entry + rows)
        ]
        if segment.writes_kv
        else [NO_SLOT] * rows
    )
    columns["tree_starts"] += [*before_root, *[root] * len(masks)][kept]
    columns["ancestors"] += ([1] * len(before_root) + masks)[kept]
    columns["page_starts"] += [len(columns["pages"])] * rows
    columns["pages"] += segment.pages

    columns["row_starts"].append(first_row)
    columns["row_counts"].append(rows)
    columns["output_starts"].append(len(columns["output_rows"]) + scored)
    columns["output_counts"].append(tree_outputs)
    columns["forced_depths"].append(segment.forced_depth)

    columns["output_rows"] += range(first_row, first_row + scored)
    columns["output_rows"] += range(first_row + rows - tree_outputs, first_row + rows)
    columns["temperatures"] += [0] * scored + [options.temperature] * tree_outputs
    columns["top_ks"] += [options.top_k] * outputs
    columns["top_ps"] += [options.top_p] * outputs
    gap = -options.temperature * math.log(options.min_p) if options.min_p else math.inf
    columns["gaps"] += [gap] * outputs
    columns["seeds"] += [options.seed] * outputs
    picking = node_positions[len(masks) - tree_outputs :]
    columns["pick_positions"] += [0] * scored + [each + 1 + segment.shift for each in picking]
