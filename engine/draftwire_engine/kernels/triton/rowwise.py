"""The small ops. A program sees one row, and is the same program in any batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.config import Activation
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, LayerCache

_BLOCK = 1024


@triton.jit
def fits(value, pointer):
    """Tells whether the value is finite, and within the range of the pointer's type."""
    if pointer.dtype.element_ty == tl.float16:
        is_within = tl.abs(value) <= 65504.0
    else:
        is_within = tl.abs(value) <= 3.3895313892515355e38  # This is the largest bf16.
    return is_within


@triton.jit
def narrow(value, pointer):
    """An overflow of f16 gives NaN, since a sigmoid or a clamp would hide an infinity."""
    if pointer.dtype.element_ty == tl.float16:
        value = tl.where(fits(value, pointer), value, float("nan"))
    return value.to(pointer.dtype.element_ty)


@triton.jit
def nan_unless_finite(result, source):
    return tl.where(tl.abs(source) < float("inf"), result, float("nan"))


@triton.jit
def inverse_root(squares):
    return nan_unless_finite(tl.rsqrt(squares), squares)


@triton.jit
def sigmoid(x):
    return nan_unless_finite(tl.sigmoid(x), x)


@triton.jit
def _add_norm(
    out_ptr,
    residual_ptr,
    delta_ptr,
    weight_ptr,
    epsilon,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(residual_ptr + at, inside, other=0.0)
    if delta_ptr is not None:
        x += tl.load(delta_ptr + at, inside, other=0.0).to(tl.float32)
        tl.store(residual_ptr + at, x, inside)
    scale = inverse_root(tl.sum(x * x) / WIDTH + epsilon)
    weight = tl.load(weight_ptr + column, inside, other=0.0)
    tl.store(out_ptr + at, narrow(x * scale * weight, out_ptr), inside)


def add_norm(
    residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float, dtype: torch.dtype
) -> Tensor:
    rows, width = residual.shape
    out = torch.empty_like(residual, dtype=dtype)
    arguments = out, residual, delta, weight, epsilon
    block = triton.next_power_of_2(width)
    launch.launch(_add_norm, (rows,), *arguments, WIDTH=width, BLOCK=block, num_warps=8)
    return out


@triton.jit
def _norm_heads(
    x_ptr, weights_ptr, epsilon, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr
):
    inside = tl.arange(0, BLOCK) < HEAD_DIM
    column = tl.program_id(1) * HEAD_DIM + tl.arange(0, BLOCK)
    at = x_ptr + tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(at, inside, other=0.0).to(tl.float32)
    scale = inverse_root(tl.sum(x * x) / HEAD_DIM + epsilon)
    tl.store(at, narrow(x * scale * tl.load(weights_ptr + column, inside, other=0.0), at), inside)


def norm_heads(x: Tensor, weights: Tensor, epsilon: float, start: int = 0) -> None:
    (rows, width), (heads, head_dim) = x.shape, weights.shape
    shape = {"WIDTH": width, "HEAD_DIM": head_dim, "BLOCK": triton.next_power_of_2(head_dim)}
    warps = min(triton.cdiv(shape["BLOCK"], 512), 8)  # A "head" may be a whole row of queries.
    launch.launch(
        _norm_heads, (rows, heads), x[:, start:], weights, epsilon, **shape, num_warps=warps
    )


@triton.jit
def activate(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION == "GELU":  # This is GELU's tanh form, since (1 + tanh(z)) / 2 is sigmoid(2z).
        share = tl.sigmoid((1.59576912 + 0.0713548163 * gate * gate) * gate)
    elif ACTIVATION == "SWIGLU_OAI":
        gate = nan_unless_finite(tl.minimum(gate, 7.0), gate + up)
        up = tl.minimum(tl.maximum(up, -7.0), 7.0) + 1
        share = tl.sigmoid(1.702 * gate)
    elif ACTIVATION == "RELU2":  # It has no gates, so `gate` is `up`. Zero times -inf is NaN.
        share = tl.where(up > 0, 1.0, 0.0)
    else:
        share = tl.sigmoid(gate)
    return gate * share * up


@triton.jit
def _gated(
    out_ptr,
    gate_up_ptr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate_at = gate_up_ptr + row * INPUTS + column
    gate = tl.load(gate_at, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_at + INPUTS - WIDTH, inside, other=0.0).to(tl.float32)
    result = narrow(activate(gate, up, ACTIVATION), out_ptr)
    tl.store(out_ptr + row * WIDTH + column, result, inside)


def gated(gate_up: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    rows, inputs = gate_up.shape
    width = activation.outputs(inputs)
    out = gate_up.new_empty((rows, width), dtype=dtype)
    grid = (rows, triton.cdiv(width, _BLOCK))
    sizes = {"INPUTS": inputs, "WIDTH": width, "BLOCK": _BLOCK}
    launch.launch(_gated, grid, out, gate_up, **sizes, ACTIVATION=activation.name)
    return out


@triton.jit
def _multiply_by_sigmoid(x_ptr, gates_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    share = sigmoid(tl.load(gates_ptr + at, inside, other=0.0).to(tl.float32))
    x = tl.load(x_ptr + at, inside, other=0.0).to(tl.float32)
    tl.store(x_ptr + at, narrow(x * share, x_ptr), inside)


def multiply_by_sigmoid(x: Tensor, gates: Tensor) -> None:
    rows, width = x.shape
    grid = (rows, triton.cdiv(width, _BLOCK))
    launch.launch(_multiply_by_sigmoid, grid, x, gates, WIDTH=width, BLOCK=_BLOCK)


@triton.jit
def _soft_cap(x_ptr, cap, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = x_ptr + tl.program_id(0).to(tl.int64) * WIDTH + column
    share = sigmoid(tl.load(at, column < WIDTH, other=0.0).to(tl.float32) * (2 / cap))
    tl.store(at, narrow((2 * share - 1) * cap, at), column < WIDTH)


def soft_cap(logits: Tensor, cap: float) -> None:
    rows, width = logits.shape
    grid = (rows, triton.cdiv(width, _BLOCK))
    launch.launch(_soft_cap, grid, logits, cap, WIDTH=width, BLOCK=_BLOCK)


@triton.jit
def _rotate_and_store(
    queries_ptr,
    keys_ptr,
    values_ptr,
    qkv_ptr,
    rotary_ptr,
    positions_ptr,
    slots_ptr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """A program takes one row's KV head: its group of queries, then its key, then its value."""
    GROUP: tl.constexpr = QUERY_HEADS // KV_HEADS
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    member, dim = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    heads, is_query, is_value = QUERY_HEADS + 2 * KV_HEADS, member < GROUP, member > GROUP
    cached_head = QUERY_HEADS + (member - GROUP) * KV_HEADS + kv_head
    head = tl.where(is_query, kv_head * GROUP + member, cached_head)
    inside, is_rotary = (member < GROUP + 2) & (dim < HEAD_DIM), dim < 2 * HALF
    source = qkv_ptr + (row * heads + head) * HEAD_DIM
    x = tl.load(source + dim, inside, other=0.0).to(tl.float32)
    paired = tl.load(source + (dim + HALF) % (2 * HALF), inside & is_rotary, other=0.0)
    angles = rotary_ptr + tl.load(positions_ptr + row) * 2 * HALF + dim % HALF
    cos, sin = tl.load(angles), tl.load(angles + HALF)
    turned = x * cos + paired.to(tl.float32) * tl.where(dim < HALF, -sin, sin)
    result = tl.where(is_rotary & ~is_value, turned, x)
    is_sound = fits(result, keys_ptr)
    queries = tl.where(tl.min(is_sound.to(tl.int32)) == 1, result, float("nan"))
    query_at = queries_ptr + (row * QUERY_HEADS + head) * HEAD_DIM + dim
    tl.store(query_at, queries.to(keys_ptr.dtype.element_ty), inside & is_query)

    slot = tl.load(slots_ptr + row)
    stored = tl.where(slot >= 0, inside & ~is_query, False)  # Padding has no slot.
    result = tl.where(is_sound, result, 0.0).to(keys_ptr.dtype.element_ty)
    at = ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * HEAD_DIM + dim
    at = tl.broadcast_to(at, result.shape)
    tl.store(keys_ptr + at, result, stored & ~is_value)
    tl.store(values_ptr + at, result, stored & is_value)


def rotate_and_store(qkv: Tensor, rotary: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
    _, kv_heads, _, head_dim = cache.keys.shape
    rows, heads = qkv.shape[0], qkv.shape[1] // head_dim
    queries = qkv.new_empty((rows, heads - 2 * kv_heads, head_dim), dtype=cache.keys.dtype)
    launch.launch(
        _rotate_and_store,
        (rows, kv_heads),
        queries,
        cache.keys,
        cache.values,
        qkv,
        rotary,
        batch.positions,
        batch.slots,
        QUERY_HEADS=heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        HALF=rotary.shape[1] // 2,
        PAGE=PAGE_TOKENS,
        HEAD_BLOCK=triton.next_power_of_2(heads // kv_heads),
        DIM_BLOCK=triton.next_power_of_2(head_dim),
    )
    return queries
