"""What a gated delta net or Mamba-2 does to each row before and after its recurrence."""

from math import gcd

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
_MAMBA_BLOCK = 256  # A program takes at most this many of Mamba-2's channels.


def head_sizes(shape: DeltaShape) -> dict[str, int]:
    return {
        "KEY_HEADS": shape.key_heads,
        "VALUE_HEADS": shape.value_heads,
        "KEY_DIM": shape.key_dim,
        "VALUE_DIM": shape.value_dim,
    }


@triton.jit
def _mix(column, own_ptr, kept_ptr, is_kept, sources, bias_ptr):
    """Keeps the row's inputs of these channels, and convolves them. Each source is [taps, 1]."""
    rows_at, is_here, cached_at, is_cached, weights_at = sources
    tl.store(kept_ptr + column, narrow(tl.load(own_ptr + column).to(tl.float32), kept_ptr), is_kept)
    here = narrow(tl.load(rows_at + column[None, :], is_here, other=0.0).to(tl.float32), kept_ptr)
    taps = tl.where(is_here, here, tl.load(cached_at + column[None, :], is_cached, other=0.0))
    weights = tl.load(weights_at + column[None, :], is_here | is_cached, other=0.0)
    total = tl.sum(taps.to(tl.float32) * weights, 0)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + column)
    return total * tl.sigmoid(total)


@triton.jit
def _softplus(x):
    """ln(1 + e) loses a small e's low bits, so that case uses the series, which converges
    quickly."""
    e = tl.exp(-tl.abs(x))
    small = e * (1 - e * (0.5 - e * (1 / 3 - e * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(e < 0.03, small, tl.log(1 + e))


@triton.jit
def _step(head, a_ptr, step_biases_ptr, decay_rates_ptr):
    """Returns the head's time step and its decay."""
    step = _softplus(tl.load(a_ptr + head).to(tl.float32) + tl.load(step_biases_ptr + head))
    return step, tl.exp(-tl.load(decay_rates_ptr + head) * step)


@triton.jit
def _convolve(
    mixed_ptr,
    projected_ptr,
    convolution_ptr,
    bias_ptr,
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
    PROJECTED: tl.constexpr,
    MAMBA_BLOCK: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
):
    """A program takes one row's key head, and the value heads that share it.

    Mamba-2 norms no head and may have only one group, so its program takes a block of channels.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    ENTRY: tl.constexpr = CHANNELS + KEYS + VALUES
    row = tl.program_id(0).to(tl.int64)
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
    # This skips a drafter's padding.
    exists = (tap < TAPS) & (entry >= 0) & ((slot >= 0) | (mask == 1))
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
    sources = rows_at, is_here, cached_at, is_cached, weights_at
    a_at, decays_at = own + PROJECTED - VALUE_HEADS, decays_ptr + slot * VALUE_HEADS
    if MAMBA_BLOCK:
        column = tl.program_id(1) * MAMBA_BLOCK + tl.arange(0, MAMBA_BLOCK)
        x = _mix(column, own, kept, is_kept, sources, bias_ptr)
        is_key = (column >= KEYS) & (column < 2 * KEYS)
        tl.store(mixed + column, tl.where(is_key, narrow(x, kept).to(tl.float32), x))
        tl.store(kept + CHANNELS - KEYS + column, narrow(x, kept), is_kept & is_key)
        is_head = column < VALUE_HEADS
        step, decay = _step(column % VALUE_HEADS, a_at, step_biases_ptr, decay_rates_ptr)
        tl.store(mixed + CHANNELS + column, step, is_head)
        tl.store(mixed + CHANNELS + VALUE_HEADS + column, decay, is_head)
        tl.store(decays_at + column, decay, is_kept & is_head)
    else:
        for part in tl.static_range(2):  # The query comes first, and then the key.
            column = part * KEYS + tl.program_id(1) * KEY_DIM + tl.arange(0, KEY_DIM)
            x = _mix(column, own, kept, is_kept, sources, bias_ptr)
            x *= inverse_root(tl.sum(x * x) + EPSILON)
            if part == 0:
                tl.store(mixed + column, x * KEY_DIM**-0.5)
            else:
                tl.store(mixed + column, narrow(x, kept).to(tl.float32))
                tl.store(kept + CHANNELS - KEYS + column, narrow(x, kept), is_kept)
        for member in tl.static_range(VALUE_HEADS // KEY_HEADS):
            head = tl.program_id(1) * (VALUE_HEADS // KEY_HEADS) + member
            at = 2 * KEYS + head * VALUE_DIM + tl.arange(0, VALUE_DIM)
            tl.store(mixed + at, _mix(at, own, kept, is_kept, sources, bias_ptr))
            b = tl.load(own + CHANNELS + VALUES + head).to(tl.float32)
            _, decay = _step(head, a_at, step_biases_ptr, decay_rates_ptr)
            tl.store(mixed + CHANNELS + head, sigmoid(b))
            tl.store(mixed + CHANNELS + VALUE_HEADS + head, decay)
            tl.store(decays_at + head, decay, is_kept)


def convolve(projected: Tensor, net: DeltaNet, batch: Batch, cache: DeltaPages) -> Tensor:
    """Returns each row's queries, keys, values, betas and decays in f32, and caches all but u."""
    shape, rows = cache.shape, projected.shape[0]
    width = shape.channels + 2 * shape.value_heads
    mixed = projected.new_empty((rows, width), dtype=torch.float32)
    block = 0 if net.skips is None else gcd(shape.channels, _MAMBA_BLOCK)
    launch.launch(
        _convolve,
        (rows, shape.channels // block if block else shape.key_heads),
        mixed,
        projected,
        net.convolution,
        net.convolution_bias,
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
        PROJECTED=projected.shape[1],
        MAMBA_BLOCK=block,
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
    if weight_ptr is not None:
        x *= inverse_root(tl.sum(x * x) / DIM + epsilon) * tl.load(weight_ptr + tl.arange(0, DIM))
    tl.store(out_ptr + row * WIDTH + column, narrow(x * gate * tl.sigmoid(gate), out_ptr))


def gated_norm(x: Tensor, gates: Tensor, net: DeltaNet, dtype: torch.dtype) -> Tensor:
    """Norms each head, and multiplies it by its gates' SiLU. The inputs may be some columns.

    Mamba-2 is normed later, so its result stays in f32.
    """
    rows, width = x.shape
    dim = gcd(width, _MAMBA_BLOCK) if net.norm is None else net.norm.shape[0]
    out = x.new_empty((rows, width), dtype=x.dtype if net.norm is None else dtype)
    sizes = {"X_STRIDE": x.stride(0), "GATE_STRIDE": gates.stride(0), "WIDTH": width, "DIM": dim}
    arguments = out, x, gates, net.norm, net.epsilon
    launch.launch(_gated_norm, (rows, width // dim), *arguments, **sizes, num_warps=1)
    return out
