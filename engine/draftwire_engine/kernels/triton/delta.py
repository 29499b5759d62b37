"""The gated delta rule and Mamba-2's, which kv_layouts/delta_net.py describes.

One loop runs prompts, plain steps and tree nodes, so they share their reductions. A state changes
only in `_advance`, which has none, and which takes k and u as the cache rounds them. A state's
columns are independent, and are stored in strips of [key_dim, STRIP].
"""

from math import gcd

import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.kernels.interface import DeltaNet
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kernels.triton.acceptance import NODES, PAGE
from draftwire_engine.kernels.triton.convolution import convolve, gated_norm, head_sizes
from draftwire_engine.kernels.triton.rowwise import narrow
from draftwire_engine.kv_layouts.delta_net import DeltaPages

# One warp holds two strips in its registers: the root's and a branch's.
STRIP = tl.constexpr(16)
_MOVED_VALUES, _FOLDED_COLUMNS = 4096, 256


@triton.jit
def _advance(state, decay, key, value):
    update = key[:, None] * value[None, :]
    return tl.fma(state, tl.full(state.shape, decay, tl.float32), update)


@triton.jit
def _replay(state, slot, keys_at, values_at, decay_at, ENTRY: tl.constexpr, HEADS: tl.constexpr):
    """Applies one cached token to the state. The pointers are those of slot 0."""
    key, value = tl.load(keys_at + slot * ENTRY), tl.load(values_at + slot * ENTRY)
    decay = tl.load(decay_at + slot * HEADS)
    return _advance(state, decay, key.to(tl.float32), value.to(tl.float32))


@triton.jit
def _state_offsets(column, KEY_DIM: tl.constexpr):
    within = tl.arange(0, KEY_DIM)[:, None] * STRIP + column[None, :] % STRIP
    return column[None, :] // STRIP * STRIP * KEY_DIM + within


@triton.jit
def _recur(
    mixed_ptr,
    skips_ptr,
    entries_ptr,
    decays_ptr,
    states_ptr,
    slots_ptr,
    tree_starts_ptr,
    ancestors_ptr,
    page_starts_ptr,
    pages_ptr,
    row_starts_ptr,
    row_counts_ptr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
):
    """A program takes one strip through a segment's rows. Their outputs replace their values."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    ENTRY: tl.constexpr = CHANNELS + KEYS + VALUES
    segment, strip = tl.program_id(1), tl.program_id(0)
    first, count = tl.load(row_starts_ptr + segment), tl.load(row_counts_ptr + segment)
    if count == 0:
        return
    head, column = strip // (VALUE_DIM // STRIP), strip * STRIP + tl.arange(0, STRIP)
    key_column = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + tl.arange(0, KEY_DIM)
    keys_at, values_at = entries_ptr + CHANNELS + key_column, entries_ptr + ENTRY - VALUES + column
    decay_at = decays_ptr + head
    states_at = states_ptr + strip * STRIP * KEY_DIM + _state_offsets(tl.arange(0, STRIP), KEY_DIM)
    table, start = pages_ptr + tl.load(page_starts_ptr + first), tl.load(tree_starts_ptr + first)

    # A drafter's later passes start at a node, and their root ran before.
    computed = start + (tl.load(ancestors_ptr + first) != 1)
    last = tl.maximum(computed - 1, 0)
    page = tl.load(table + last // PAGE, computed > 0, other=0)
    state = tl.load(states_at + page * VALUES * KEY_DIM, computed > 0, other=0.0)
    for slot in tl.range(page * PAGE, page * PAGE + computed - last // PAGE * PAGE, num_stages=4):
        state = _replay(state, slot, keys_at, values_at, decay_at, ENTRY, VALUE_HEADS)

    # `state` follows the committed tokens. `branch` is the state after the nodes of `walked`.
    branch, walked, node = state, tl.full((), 1, tl.int64), tl.arange(0, NODES)
    for row in range(first, first + count):
        mixed = mixed_ptr + row * (CHANNELS + 2 * VALUE_HEADS)
        mask, own_slot = tl.load(ancestors_ptr + row), tl.load(slots_ptr + row)
        query, key = tl.load(mixed + key_column), tl.load(mixed + KEYS + key_column)
        value, beta = tl.load(mixed + 2 * KEYS + column), tl.load(mixed + CHANNELS + head)
        decay = tl.load(mixed + CHANNELS + VALUE_HEADS + head)
        if mask != 1:
            tl.debug_barrier()  # Other threads stored the nodes' u.
            if walked & ~mask != 0:
                branch, walked = state, tl.full((), 1, tl.int64)
            root, rest = tl.load(tree_starts_ptr + row), mask ^ walked
            while rest & (rest - 1) != 0:  # The loop stops before the row's own node.
                entry = root + tl.min(tl.where((rest >> node) & 1 != 0, node, NODES))
                above = tl.load(table + entry // PAGE) * PAGE + entry % PAGE
                branch = _replay(branch, above, keys_at, values_at, decay_at, ENTRY, VALUE_HEADS)
                rest = rest & (rest - 1)
        elif own_slot >= 0 and own_slot % PAGE == 0:
            tl.store(states_at + own_slot // PAGE * VALUES * KEY_DIM, branch)

        if skips_ptr is None:
            value -= decay * tl.sum(branch * key[:, None], 0)
        corrected = narrow(beta * value, entries_ptr)
        tl.store(values_at + own_slot * ENTRY, corrected, own_slot >= 0)
        branch, walked = _advance(branch, decay, key, corrected.to(tl.float32)), mask
        out = tl.sum(branch * query[:, None], 0)
        if skips_ptr is not None:
            out += tl.load(skips_ptr + head) * value
        tl.store(mixed + 2 * KEYS + column, out)
        if mask == 1:
            state = branch


def run_delta_net(projected: Tensor, net: DeltaNet, batch: Batch, cache: DeltaPages) -> Tensor:
    shape, mixed = cache.shape, convolve(projected, net, batch, cache)
    launch.launch(
        _recur,
        (shape.value_width // STRIP.value, batch.row_starts.shape[0]),
        mixed,
        net.skips,
        *cache.tensors,
        batch.slots,
        batch.tree_starts,
        batch.ancestors,
        batch.page_starts,
        batch.pages,
        batch.row_starts,
        batch.row_counts,
        **head_sizes(shape),
        num_warps=1,
    )
    gates = projected[:, shape.channels : shape.channels + shape.value_width]
    outputs = mixed[:, 2 * shape.key_width : shape.channels]
    return gated_norm(outputs, gates, net, cache.entries.dtype)


@triton.jit
def _move(
    stored_ptr,
    paths_ptr,
    slots_ptr,
    output_rows_ptr,
    output_starts_ptr,
    layer_stride,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    segment, column = tl.program_id(2), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    stored_at = stored_ptr + tl.program_id(1).to(tl.int64) * layer_stride + column
    node_rows_ptr = output_rows_ptr + tl.load(output_starts_ptr + segment)
    path, node = tl.load(paths_ptr + segment), tl.arange(0, NODES)
    rest = path & (path + 1)  # These nodes come after the path's first gap, so they must move.
    depth = tl.sum(((path ^ rest) >> node) & 1)
    while rest != 0:
        moved = tl.min(tl.where((rest >> node) & 1 != 0, node, NODES))
        source = tl.load(slots_ptr + tl.load(node_rows_ptr + moved))
        goal = tl.load(slots_ptr + tl.load(node_rows_ptr + depth))
        values = tl.load(stored_at + source * WIDTH, column < WIDTH)
        tl.store(stored_at + goal * WIDTH, values, column < WIDTH)
        tl.debug_barrier()
        depth += 1
        rest = rest & (rest - 1)


@triton.jit
def _fold(
    entries_ptr,
    decays_ptr,
    states_ptr,
    paths_ptr,
    slots_ptr,
    output_rows_ptr,
    output_starts_ptr,
    layer_pages,
    BLOCK: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
):
    """Writes the starting state of each page that an accepted path has entered."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    ENTRY: tl.constexpr = 3 * KEYS + 2 * VALUES
    head, segment = tl.program_id(0) // (VALUE_DIM // BLOCK), tl.program_id(2)
    length = tl.sum((tl.load(paths_ptr + segment) >> tl.arange(0, NODES)) & 1)
    if length < 2:
        return
    node_rows_ptr = output_rows_ptr + tl.load(output_starts_ptr + segment)
    root = tl.load(slots_ptr + tl.load(node_rows_ptr))
    if root % PAGE + length <= PAGE:
        return
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key_column = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + tl.arange(0, KEY_DIM)
    keys_at = entries_ptr + 2 * KEYS + VALUES + key_column
    values_at = entries_ptr + ENTRY - VALUES + column
    states_at = states_ptr + _state_offsets(column, KEY_DIM)
    first_page = tl.program_id(1).to(tl.int64) * layer_pages
    page = first_page + root // PAGE
    state = tl.load(states_at + page * VALUES * KEY_DIM)
    for depth in range((root // PAGE + 1) * PAGE - root, length, PAGE):
        for slot in range(page * PAGE, (page + 1) * PAGE):
            state = _replay(state, slot, keys_at, values_at, decays_ptr + head, ENTRY, VALUE_HEADS)
        page = first_page + tl.load(slots_ptr + tl.load(node_rows_ptr + depth)) // PAGE
        tl.store(states_at + page * VALUES * KEY_DIM, state)


def keep_delta_paths(batch: Batch, paths: Tensor, stack: DeltaPages) -> None:
    (layers, pages), segments = stack.states.shape[:2], paths.shape[0]
    nodes = paths, batch.slots, batch.output_rows, batch.output_starts
    for stored in (stack.entries, stack.decays):
        width = stored.shape[3]
        block = min(triton.next_power_of_2(width), _MOVED_VALUES)
        grid = triton.cdiv(width, block), layers, segments
        launch.launch(_move, grid, stored, *nodes, stored.stride(0), WIDTH=width, BLOCK=block)
    block = gcd(stack.shape.value_dim, _FOLDED_COLUMNS)
    grid, sizes = (stack.shape.value_width // block, layers, segments), head_sizes(stack.shape)
    launch.launch(_fold, grid, *stack.tensors, *nodes, pages, BLOCK=block, **sizes, num_warps=8)
