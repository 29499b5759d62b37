"""The steps between a drafter's passes, in one launch each. reference/trees.py defines them.

No kernel is specialized on a tree's size, so one compilation serves every tree.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.batch import NO_SLOT, Batch
from draftwire_engine.kernels.interface import MAX_CANDIDATES, Candidates, Children
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kernels.triton.acceptance import NODES, PAGE

_CANDIDATES = tl.constexpr(MAX_CANDIDATES)
_RANKED_AT_ONCE = tl.constexpr(16)
_NO_SLOT = tl.constexpr(NO_SLOT)


@triton.jit
def _child_probs(scores_ptr, confidences_ptr, output, FIT: tl.constexpr, SCORES: tl.constexpr):
    rank = tl.arange(0, SCORES)
    scores = tl.load(scores_ptr + output * SCORES + rank) * FIT[0]
    others = (tl.load(scores_ptr + output * SCORES + SCORES - 1) + FIT[1]) * FIT[0]
    peak = tl.max(scores)
    weights, others = tl.exp(scores - peak), tl.exp(others - peak)
    if confidences_ptr is None:
        shares = weights / (tl.sum(weights) + others)
    else:
        best = tl.load(confidences_ptr + output)
        rest = tl.sum(tl.where(rank > 0, weights, 0.0)) + others
        shares = tl.where(rank > 0, weights * tl.minimum(best, (1 - best) / rest), best)
    return tl.where(shares >= 0, shares, 0.0) * FIT[2]  # NaN becomes zero.


@triton.jit(do_not_specialize=["capacity", "filled", "count", "first_output"])
def _add_children(
    token_ids_ptr,
    probs_ptr,
    unexplored_ptr,
    parents_ptr,
    depths_ptr,
    above_ptr,
    parent_outputs_ptr,
    ran_ptr,
    best_tokens_ptr,
    scores_ptr,
    confidences_ptr,
    ancestors_ptr,
    output_rows_ptr,
    capacity,
    filled,
    count,
    first_output,
    FIT: tl.constexpr,
    SCORES: tl.constexpr,
):
    sequence, place, rank = tl.program_id(0), tl.program_id(1), tl.arange(0, SCORES)
    output, start = sequence * tl.num_programs(1) + place, sequence * capacity
    has_parent = filled > 0
    parent = tl.load(ran_ptr + output, has_parent, other=-1)
    probs = _child_probs(scores_ptr, confidences_ptr, output, FIT, SCORES)
    probs *= tl.load(probs_ptr + start + parent, has_parent, other=1.0)
    depth = tl.load(depths_ptr + start + parent, has_parent, other=0) + 1
    tl.store(unexplored_ptr + start + parent, -1.0, has_parent)

    at, kept = start + filled + place * count + rank, rank < count
    tl.store(token_ids_ptr + at, tl.load(best_tokens_ptr + output * SCORES + rank), kept)
    tl.store(probs_ptr + at, probs, kept)
    tl.store(unexplored_ptr + at, probs, kept)
    tl.store(parents_ptr + at, parent, kept)
    tl.store(depths_ptr + at, depth, kept)
    tl.store(above_ptr + at, tl.load(ancestors_ptr + tl.load(output_rows_ptr + output)), kept)
    tl.store(parent_outputs_ptr + at, first_output + output, kept)


def add_children(
    found: Candidates, filled: int, parents: Tensor | None, children: Children, batch: Batch
) -> None:
    (sequences, capacity), (outputs, scores) = found.probs.shape, children.scores.shape
    launch.launch(
        _add_children,
        (sequences, outputs // sequences),
        *found,
        # The roots have no parents, so this stand-in is never read.
        found.parents if parents is None else parents,
        children.token_ids,
        children.scores,
        children.confidences,
        batch.ancestors,
        batch.output_rows,
        capacity,
        filled,
        children.kept,
        children.first_output,
        FIT=tuple(children.fit),
        SCORES=scores,
        num_warps=1,
    )


@triton.jit(do_not_specialize=["capacity", "filled", "count"])
def _best_candidates(indices_ptr, best_ptrs, found_ptrs, keys_ptr, capacity, filled, count):
    """A candidate's rank is the number of those ahead of it, so no program waits for another."""
    sequence, rivals = tl.program_id(0), tl.arange(0, _CANDIDATES)[None, :]
    index = tl.program_id(1) * _RANKED_AT_ONCE + tl.arange(0, _RANKED_AT_ONCE)
    start = sequence * capacity
    theirs = tl.load(keys_ptr + start + rivals, rivals < filled, other=float("-inf"))
    own = tl.load(keys_ptr + start + index, index < filled, other=0.0)[:, None]
    is_ahead = (theirs > own) | ((theirs == own) & (rivals < index[:, None]))
    rank = tl.sum(is_ahead.to(tl.int32), 1)
    at, kept = sequence * count + rank, (index < filled) & (rank < count)
    tl.store(indices_ptr + at, index, kept)
    for column in tl.static_range(len(found_ptrs)):
        tl.store(best_ptrs[column] + at, tl.load(found_ptrs[column] + start + index, kept), kept)


def best_candidates(
    found: Candidates, filled: int, keys: Tensor, count: int
) -> tuple[Tensor, Candidates]:
    (sequences, capacity), count = keys.shape, min(count, filled)
    best = Candidates.empty(sequences, count, keys.device)
    indices = torch.empty_like(best.parents)
    grid = sequences, triton.cdiv(filled, _RANKED_AT_ONCE.value)
    columns = tuple(best), tuple(found)
    launch.launch(_best_candidates, grid, indices, *columns, keys, capacity, filled, count)
    return indices, best


@triton.jit
def _store_slots(slots_ptrs, pages_ptr, page_start, entries, is_live, inside):
    pages = tl.load(pages_ptr + page_start + entries // PAGE, inside & is_live, other=0)
    tl.store(slots_ptrs, tl.where(is_live, pages * PAGE + entries % PAGE, _NO_SLOT), inside)


@triton.jit(do_not_specialize=["first_node", "width"])
def _below_roots(
    positions_ptr,
    slots_ptr,
    window_slots_ptr,
    tree_starts_ptr,
    ancestors_ptr,
    page_starts_ptr,
    row_starts_ptr,
    row_counts_ptr,
    output_rows_ptr,
    sampling_ptrs,
    root_positions_ptr,
    root_page_starts_ptr,
    root_counts_ptr,
    root_rows_ptr,
    root_sampling_ptrs,
    pages_ptr,
    window_pages_ptr,
    depths_ptr,
    above_ptr,
    first_node,
    width,
):
    sequence, place = tl.program_id(0), tl.arange(0, NODES)
    rows, inside = sequence * width + place, place < width
    nodes = (first_node + place).to(tl.int64)
    is_live, root = tl.load(root_counts_ptr + sequence) > 0, tl.load(root_rows_ptr + sequence)
    position = tl.load(root_positions_ptr + root, is_live, other=0)
    page_start = tl.load(root_page_starts_ptr + root)
    depths = tl.load(depths_ptr + rows, inside)

    tl.store(positions_ptr + rows, position + depths, inside)
    tl.store(tree_starts_ptr + rows, position, inside)
    tl.store(ancestors_ptr + rows, tl.load(above_ptr + rows, inside) | (1 << nodes), inside)
    tl.store(page_starts_ptr + rows, page_start, inside)
    tl.store(output_rows_ptr + rows, rows, inside)
    tl.store(row_starts_ptr + sequence, sequence * width)
    tl.store(row_counts_ptr + sequence, tl.where(is_live, width, 0))
    entries = position + nodes
    _store_slots(slots_ptr + rows, pages_ptr, page_start, entries, is_live, inside)
    if window_pages_ptr is not None:
        window_slots = window_slots_ptr + rows
        _store_slots(window_slots, window_pages_ptr, page_start, entries, is_live, inside)
    for column in tl.static_range(len(sampling_ptrs)):
        option = tl.load(root_sampling_ptrs[column] + sequence)
        if column == len(sampling_ptrs) - 1:  # The last column is the position that keys the noise.
            tl.store(sampling_ptrs[column] + rows, option + depths, inside)
        else:
            tl.store(sampling_ptrs[column] + rows, option, inside)


def below_roots(
    roots: Batch, token_ids: Tensor, first_node: int, depths: Tensor, above: Tensor
) -> Batch:
    (sequences, width), rows = token_ids.shape, token_ids.numel()
    new = token_ids.new_empty
    starts, counts = new(sequences), new(sequences)
    batch = Batch(
        token_ids=token_ids.flatten().contiguous(),
        positions=new(rows),
        slots=new(rows),
        tree_starts=new(rows),
        ancestors=new(rows),
        page_starts=new(rows),
        row_starts=starts,
        row_counts=counts,
        output_starts=starts,
        output_counts=counts,
        forced_depths=roots.forced_depths,
        pages=roots.pages,
        longest_table=roots.longest_table,
        output_rows=new(rows),
        sampling=roots.sampling.map(lambda column: column.new_empty(rows)),
        window_slots=None if roots.window_pages is None else new(rows),
        window_pages=roots.window_pages,
    )
    launch.launch(
        _below_roots,
        (sequences,),
        batch.positions,
        batch.slots,
        batch.window_slots,
        batch.tree_starts,
        batch.ancestors,
        batch.page_starts,
        starts,
        counts,
        batch.output_rows,
        batch.sampling.columns,
        roots.positions,
        roots.page_starts,
        roots.row_counts,
        roots.output_rows,
        roots.sampling.columns,
        roots.pages,
        roots.window_pages,
        depths.contiguous(),
        above.contiguous(),
        first_node,
        width,
        num_warps=2,
    )
    return batch
