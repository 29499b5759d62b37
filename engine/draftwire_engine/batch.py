"""The inputs of one forward pass, as flat tensors. The shape of a tree is data in them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.pages import PAGE_TOKENS


@dataclass(frozen=True)
class Segment:
    """One sequence's rows: committed tokens from position `start`, then a tree's draft nodes.

    The last committed token is the tree's root. Without a tree the segment yields no logits.
    """

    pages: Sequence[int]
    start: int
    token_ids: Sequence[int]
    tree: TokenTree | None
    sampling: SamplingOptions

    @property
    def rows(self) -> int:
        return len(self.token_ids) + len(self.tree or ())


@dataclass(frozen=True, eq=False)
class Sampling:
    """How to pick from each row of logits. All [outputs]."""

    temperatures: torch.Tensor  # f64
    top_ks: torch.Tensor
    top_ps: torch.Tensor  # f64
    seeds: torch.Tensor
    positions: torch.Tensor  # Of the token to be picked.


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
    # [segments]
    row_starts: torch.Tensor
    row_counts: torch.Tensor
    output_starts: torch.Tensor  # The root's place among the outputs. Its nodes follow it.
    output_counts: torch.Tensor
    page_starts: torch.Tensor  # The segment's place in `pages`.
    # The segments' page lists, end to end.
    pages: torch.Tensor
    # [outputs]
    output_rows: torch.Tensor
    sampling: Sampling


def build_batch(segments: Sequence[Segment]) -> Batch:
    columns: dict[str, list[int]] = {
        field.name: [] for field in fields(Batch) if field.name != "sampling"
    }
    options: list[SamplingOptions] = []
    for segment in segments:
        _append(columns, segment)
        options += [segment.sampling] * columns["output_counts"][-1]

    tensors = {name: _tensor(column, np.int64) for name, column in columns.items()}
    sampling = Sampling(
        temperatures=_tensor([each.temperature for each in options], np.float64),
        top_ks=_tensor([each.top_k for each in options], np.int64),
        top_ps=_tensor([each.top_p for each in options], np.float64),
        seeds=_tensor([each.seed for each in options], np.uint64).view(torch.int64),
        positions=tensors["positions"][tensors["output_rows"]] + 1,
    )
    return Batch(**tensors, sampling=sampling)


def _append(columns: dict[str, list[int]], segment: Segment) -> None:
    tree = segment.tree or TokenTree()
    masks = tree.ancestor_masks()
    root = segment.start + len(segment.token_ids) - 1
    before_root = range(segment.start, root)
    first_row = len(columns["token_ids"])
    outputs = 0 if segment.tree is None else len(masks)

    columns["row_starts"].append(first_row)
    columns["row_counts"].append(segment.rows)
    columns["output_starts"].append(len(columns["output_rows"]))
    columns["output_counts"].append(outputs)
    columns["page_starts"].append(len(columns["pages"]))
    columns["pages"] += segment.pages
    columns["output_rows"] += range(first_row + segment.rows - outputs, first_row + segment.rows)
    columns["token_ids"] += [*segment.token_ids, *tree.token_ids]
    columns["positions"] += [*before_root, *(root + mask.bit_count() - 1 for mask in masks)]
    columns["tree_starts"] += [*before_root, *[root] * len(masks)]
    columns["ancestors"] += [1] * len(before_root) + masks
    columns["slots"] += [
        segment.pages[entry // PAGE_TOKENS] * PAGE_TOKENS + entry % PAGE_TOKENS
        for entry in range(segment.start, segment.start + segment.rows)
    ]


def _tensor(values: Sequence[float], dtype: type[np.generic]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, dtype))
