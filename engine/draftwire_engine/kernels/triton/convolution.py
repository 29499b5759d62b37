"""What a gated delta net does to each row by itself, before and after its recurrence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.kernels.interface import DeltaNet
from draftwire_engine.kernels.reference.delta import L2_EPSILON
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kernels.triton.acceptance import NODES, PAGE
from draftwire_engine.kernels.triton.rowwise import inverse_root, narrow, sigmoid
from draftwire_engine.kv_layouts.delta_net import DeltaPages, DeltaShape

EPSILON = tl.constexpr(L2_EPSILON)


def head_sizes(shape: DeltaShape) -> dict[str, int]:
    return {
        "KEY_HEADS": shape.key_heads,
        "VALUE_HEADS": shape.value_heads,
        "KEY_DIM": shape.key_dim,
        "VALUE_DIM": shape.value_dim,
    }


@triton.jit
def _mix(column, own_ptr, kept_ptr, is_kept, rows_at, is_here, cached_at, is_cached, weights_at):
    """Keeps the row's inputs of these channels, and convolves them. The last five are [taps, 1]."""
    tl.store(kept_ptr + column, narrow(tl.load(own_ptr + column).to(tl.float32), kept_ptr), is_kept)
    here = narrow(tl.load(rows_at + column[None, :], is_here, other=0.0).to(tl.float32), kept_ptr)
    taps = tl.where(is_here, here, tl.load(cached_at + column[None, :], is_cached, other=0.0))
    weights = tl.load(weights_at + column[None, :], is_here | is_cached, other=0.0)
    total = tl.sum(taps.to(tl.float32) * weights, 0)
    return total * tl.sigmoid(total)


@triton.jit
def _softplus(x):
    """ln(1 + e) loses e's low bits when e is small, and then its series is quick."""
    e = tl.exp(-tl.abs(x))
    small = e * (1 - e * (0.5 - e * (1 / 3 - e * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(e < 0.03, small, tl.log(1 + e))


@triton.jit
def _convolve(
    mixed_ptr,
    projected_ptr,
    convolution_ptr,
    decay_rates_ptr,
    step_biases_ptr,
    entries_ptr,
    decays_ptr,
    slots_ptr,
    tree_starts_ptr,
    ancestors_ptr,
    page_starts_ptr,
    pages_ptr,
    TAPS: tl.constexpr,
    TAP_BLOCK: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
):
    """A program takes one row's key head, and the value heads that share it."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    PROJECTED: tl.constexpr = CHANNELS + VALUES + 2 * VALUE_HEADS
    ENTRY: tl.constexpr = CHANNELS + KEYS + VALUES
    row, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, mask = tl.load(slots_ptr + row), tl.load(ancestors_ptr + row)
    page_start = tl.load(page_starts_ptr + row)

    # Tap t reads the row's t-th ancestor: a node of its path, or else a token before the root.
    tap, node = tl.arange(0, TAP_BLOCK)[:, None], tl.arange(0, NODES)[None, :]
    on_path = ((mask >> node) & 1).to(tl.int32)
    path_length = tl.sum(on_path)
    is_tapped = (on_path != 0) & (tl.cumsum(on_path, 1) == path_length - tap)
    tapped = tl.sum(tl.where(is_tapped, node, 0), 1)[:, None]
    from_root = tl.where(tap < path_length, tapped, path_length - 1 - tap)
    entry = tl.load(tree_starts_ptr + row) + from_root
    exists = (tap < TAPS) & (entry >= 0) & ((slot >= 0) | (mask == 1))  # Not a drafter's padding.
    # Tokens of this pass come from its rows, since a prompt's pages need not all exist.
    source = row - (tl.max(on_path * node) - from_root)
    is_here = tl.load(page_starts_ptr + source, exists & (source >= 0), other=-1) == page_start
    is_cached = exists & ~is_here
    page = tl.load(pages_ptr + page_start + entry // PAGE, is_cached, other=0)
    cached_at = entries_ptr + (page * PAGE + entry % PAGE) * ENTRY
    rows_at = projected_ptr + source * PROJECTED
    weights_at = convolution_ptr + (TAPS - 1 - tap) * CHANNELS

    own, kept, is_kept = projected_ptr + row * PROJECTED, entries_ptr + slot * ENTRY, slot >= 0
    mixed = mixed_ptr + row * (CHANNELS + 2 * VALUE_HEADS)
    for part in tl.static_range(2):  # The query, then the key.
        column = part * KEYS + key_head * KEY_DIM + tl.arange(0, KEY_DIM)
        x = _mix(column, own, kept, is_kept, rows_at, is_here, cached_at, is_cached, weights_at)
        x *= inverse_root(tl.sum(x * x) + EPSILON)
        if part == 0:
            tl.store(mixed + column, x * KEY_DIM**-0.5)
        else:
            tl.store(mixed + column, narrow(x, kept).to(tl.float32))
            tl.store(kept + CHANNELS - KEYS + column, narrow(x, kept), is_kept)
    for member in tl.static_range(VALUE_HEADS // KEY_HEADS):
        head = key_head * (VALUE_HEADS // KEY_HEADS) + member
        at = 2 * KEYS + head * VALUE_DIM + tl.arange(0, VALUE_DIM)
        value = _mix(at, own, kept, is_kept, rows_at, is_here, cached_at, is_cached, weights_at)
        tl.store(mixed + at, value)
        b = tl.load(own + CHANNELS + VALUES + head).to(tl.float32)
        a = tl.load(own + CHANNELS + VALUES + VALUE_HEADS + head).to(tl.float32)
        step = _softplus(a + tl.load(step_biases_ptr + head))
        decay = tl.exp(-tl.load(decay_rates_ptr + head) * step)
        tl.store(mixed + CHANNELS + head, sigmoid(b))
        tl.store(mixed + CHANNELS + VALUE_HEADS + head, decay)
        tl.store(decays_ptr + slot * VALUE_HEADS + head, decay, is_kept)


def convolve(projected: Tensor, net: DeltaNet, batch: Batch, cache: DeltaPages) -> Tensor:
    """Returns each row's queries, keys, values, betas and decays in f32, and caches all but u."""
    shape, rows = cache.shape, projected.shape[0]
    width = shape.channels + 2 * shape.value_heads
    mixed = projected.new_empty((rows, width), dtype=torch.float32)
    launch.launch(
        _convolve,
        (rows, shape.key_heads),
        mixed,
        projected,
        net.convolution,
        net.decay_rates,
        net.step_biases,
        cache.entries,
        cache.decays,
        batch.slots,
        batch.tree_starts,
        batch.ancestors,
        batch.page_starts,
        batch.pages,
        TAPS=shape.taps,
        TAP_BLOCK=triton.next_power_of_2(shape.taps),
        **head_sizes(shape),
        num_warps=1,
    )
    return mixed


@triton.jit
def _gated_norm(
    out_ptr,
    x_ptr,
    gates_ptr,
    weight_ptr,
    epsilon,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * DIM + tl.arange(0, DIM)
    x = tl.load(x_ptr + row * X_STRIDE + column)
    gate = tl.load(gates_ptr + row * GATE_STRIDE + column).to(tl.float32)
    x *= inverse_root(tl.sum(x * x) / DIM + epsilon) * tl.load(weight_ptr + tl.arange(0, DIM))
    tl.store(out_ptr + row * WIDTH + column, narrow(x * gate * tl.sigmoid(gate), out_ptr))


def gated_norm(x: Tensor, gates: Tensor, net: DeltaNet, dtype: torch.dtype) -> Tensor:
    """Norms each head, and multiplies it by its gates' SiLU. The inputs may be some columns."""
    (rows, width), dim = x.shape, net.norm.shape[0]
    out = x.new_empty((rows, width), dtype=dtype)
    sizes = {"X_STRIDE": x.stride(0), "GATE_STRIDE": gates.stride(0), "WIDTH": width, "DIM": dim}
    arguments = out, x, gates, net.norm, net.epsilon
    launch.launch(_gated_norm, (rows, width // dim), *arguments, **sizes, num_warps=1)
    return out
