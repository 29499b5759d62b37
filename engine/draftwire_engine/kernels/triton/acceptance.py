"""Finds each tree's accepted path, and moves that path's KV into place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, KvStack

NODES = tl.constexpr(64)
PAGE = tl.constexpr(PAGE_TOKENS)


@triton.jit
def _accept(
    paths_ptr,
    picks_ptr,
    token_ids_ptr,
    ancestors_ptr,
    output_rows_ptr,
    output_starts_ptr,
    output_counts_ptr,
    forced_depths_ptr,
):
    """Checks all nodes at once. A node is reached if it and all its ancestors were sampled."""
    segment, node = tl.program_id(0), tl.arange(0, NODES)
    first = tl.load(output_starts_ptr + segment)
    exists = node < tl.load(output_counts_ptr + segment)
    row = tl.load(output_rows_ptr + first + node, exists, other=0)
    masks = tl.load(ancestors_ptr + row, exists, other=0)
    on_path = ((masks[:, None] >> node[None, :]) & 1) != 0  # [node, ancestor or itself]
    parent = tl.max(tl.where(on_path & (node[None, :] < node[:, None]), node[None, :], 0), 1)
    picked = tl.load(picks_ptr + first + parent, exists, other=0)
    missed = (node > 0) & (tl.load(token_ids_ptr + row, exists, other=0) != picked)
    reached = tl.sum((on_path & missed[None, :]).to(tl.int32), 1) == 0

    depth = tl.sum(on_path.to(tl.int32), 1) - 1
    forced_depth = tl.load(forced_depths_ptr + segment)
    reached = tl.where(forced_depth < 0, reached, depth <= forced_depth)
    # The deepest reached node wins, and a tie goes to the first.
    rank = tl.where(exists & reached, (depth + 1) * NODES - node, -1)
    tl.store(paths_ptr + segment, tl.max(tl.where(rank == tl.max(rank), masks, 0)))


def accept(batch: Batch, picks: Tensor) -> Tensor:
    paths = torch.empty_like(batch.output_starts)
    launch.launch(
        _accept,
        (paths.shape[0],),
        paths,
        picks,
        batch.token_ids,
        batch.ancestors,
        batch.output_rows,
        batch.output_starts,
        batch.output_counts,
        batch.forced_depths,
    )
    return paths


@triton.jit
def _keep_paths(
    keys_ptr,
    values_ptr,
    paths_ptr,
    slots_ptr,
    output_rows_ptr,
    output_starts_ptr,
    layer_stride,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    segment, layer = tl.program_id(0), tl.program_id(1).to(tl.int64)
    index = tl.arange(0, BLOCK)
    inside = index < KV_HEADS * HEAD_DIM
    offsets = layer * layer_stride + index // HEAD_DIM * PAGE * HEAD_DIM + index % HEAD_DIM
    node_rows_ptr = output_rows_ptr + tl.load(output_starts_ptr + segment)
    rest = tl.load(paths_ptr + segment)
    node = tl.zeros((), tl.int32)
    depth = tl.zeros((), tl.int32)
    # Downwards from the root, a node's destination is never the source of a later move.
    while rest != 0:
        if (rest & 1) != 0:
            if node != depth:
                source = tl.load(slots_ptr + tl.load(node_rows_ptr + node))
                goal = tl.load(slots_ptr + tl.load(node_rows_ptr + depth))
                source_at = (source // PAGE * KV_HEADS * PAGE + source % PAGE) * HEAD_DIM + offsets
                goal_at = (goal // PAGE * KV_HEADS * PAGE + goal % PAGE) * HEAD_DIM + offsets
                tl.store(keys_ptr + goal_at, tl.load(keys_ptr + source_at, inside), inside)
                tl.store(values_ptr + goal_at, tl.load(values_ptr + source_at, inside), inside)
                tl.debug_barrier()
            depth += 1
        rest = rest >> 1
        node += 1


def keep_paths(batch: Batch, paths: Tensor, cache: KvStack) -> None:
    layers, _, kv_heads, _, head_dim = cache.keys.shape
    launch.launch(
        _keep_paths,
        (paths.shape[0], layers),
        cache.keys,
        cache.values,
        paths,
        batch.slots,
        batch.output_rows,
        batch.output_starts,
        cache.keys.stride(0),
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        BLOCK=triton.next_power_of_2(kv_heads * head_dim),
    )
