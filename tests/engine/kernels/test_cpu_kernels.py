"""Each C kernel against its torch reference."""

import random

import pytest
import torch
from torch.testing import assert_close

from draftwire.sampling import SamplingOptions
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.config import Activation
from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.kernels.reference.ops import ReferenceOps
from draftwire_engine.kv_layouts.pages import KvShape, LayerCache
from draftwire_engine.layers.rotary import rotary_table
from draftwire_engine.quantization.online import quantize_to_int8
from tests.support.engines import CPU, GREEDY
from tests.support.kernel_cases import ragged_segments, rejection_cases, sampling_cases, sampling_of

reference = ReferenceOps()


@pytest.fixture
def ops(kernels):
    torch.manual_seed(0)
    return CpuOps(kernels)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [((1,), 1), ((37, 5), 50), ((64, 1500), 576)])
def test_linear_and_embed(ops, dtype, outputs, inputs):
    weights = [torch.randn(count, inputs).to(dtype) for count in outputs]
    packed, whole = ops.pack(weights), reference.pack(weights)
    x = torch.randn(71, inputs)
    together = ops.linear(x, packed)
    step = {"cpu-avx512-bf16": 2, "cpu-amx": 32}.get(ops.name)
    takes_pairs = step and dtype is torch.bfloat16 and inputs % step == 0
    seen = x.bfloat16().float() if takes_pairs else x
    assert_close(together, reference.linear(seen, whole), atol=2e-4, rtol=1e-5)
    for rows in range(35):
        assert torch.equal(ops.linear(x[3 : 3 + rows], packed), together[3 : 3 + rows])
    token_ids = torch.arange(outputs[-1])
    assert torch.equal(ops.embed(ops.pack(weights[-1:]), token_ids), weights[-1].float())


def test_int8_weights_are_within_half_a_step(ops):
    weight = torch.randn(75, 300).bfloat16()
    weight[3] = 0
    packed = ops.pack([quantize_to_int8(weight)])
    held = ops.embed(packed, torch.arange(75))
    assert ((held - weight).abs() <= weight.float().abs().amax(1, keepdim=True) / 253).all()
    x = torch.randn(29, 300)
    x[0, :64], x[1, 7] = 0, 30
    sizes = x.abs()
    if ops.name in ("cpu-avx2", "cpu-avx512"):  # Two neighbours' sum must fit in int8 too.
        sizes = sizes.maximum((x[:, ::2] + x[:, 1::2]).abs().repeat_interleave(2, dim=1))
    steps = [run.amax(1, keepdim=True) / 127 + 1e-30 for run in sizes.split(32, dim=1)]
    rounded = [(run / s).round() * s for run, s in zip(x.split(32, dim=1), steps, strict=True)]
    expected = torch.cat(rounded, dim=1)
    x = expected.lerp(x, 0.9)  # Near a tie, the last bit of a step would decide the code.
    assert_close(ops.linear(x, packed), expected @ held.T, atol=3e-3, rtol=1e-4)


@pytest.mark.parametrize("width", [3, 72, 4099])
@pytest.mark.parametrize("with_delta", [False, True])
def test_add_norm(ops, width, with_delta):
    ours, weight = torch.randn(7, width), torch.randn(width)
    theirs, delta = ours.clone(), torch.randn(7, width) if with_delta else None
    expected = reference.add_norm(theirs, delta, weight, 1e-2)
    assert_close(ops.add_norm(ours, delta, weight, 1e-2), expected)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("scale", [1, 30, 1e4])
@pytest.mark.parametrize("activation", Activation)
def test_gated(ops, scale, activation):
    x = torch.randn(9, 2 * 2051) * scale
    expected = reference.gated(x.double(), activation).float()
    assert_close(ops.gated(x, activation), expected, atol=1e-10, rtol=2e-5)


def test_norm_heads_leaves_the_other_heads(ops):
    ours, weights = torch.randn(5, 7 * 10), torch.randn(4, 10)
    theirs = ours.clone()
    ops.norm_heads(ours, weights, 1e-2)
    reference.norm_heads(theirs, weights, 1e-2)
    assert_close(ours, theirs)


def test_soft_cap(ops):
    logits = torch.randn(3, 1003) * torch.logspace(-3, 4, 1003)
    expected = (logits / 30).tanh() * 30
    ops.soft_cap(logits, 30)
    assert_close(logits, expected)


def layer_cache(ops, pages, kv_heads, head_dim):
    stack = ops.new_kv(pages, 1, KvShape(kv_heads, head_dim))
    return LayerCache(stack.keys[0], stack.values[0])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(2, 2, 64), (9, 3, 64), (8, 1, 128), (2, 1, 10), (4, 2, 80)]
)
def test_rotary_store_and_tree_attention(ops, heads, kv_heads, head_dim):
    batch = build_batch(ragged_segments(random.Random(head_dim)), CPU)
    ours = layer_cache(ops, 40, kv_heads, head_dim)
    ours.keys.copy_(torch.randn(ours.keys.shape))
    ours.values.copy_(torch.randn(ours.keys.shape))
    theirs = LayerCache(ours.keys.clone(), ours.values.clone())
    rope = {"rope_type": "default", "rope_theta": 100}
    rotary = rotary_table(rope, head_dim if kv_heads == 1 else head_dim // 4, 200)
    qkv = torch.randn(len(batch.positions), (heads + 2 * kv_heads) * head_dim) * 2
    qkv[::5] *= 1e-6  # Subnormal in f16.

    queries = ops.rotate_and_store(qkv, rotary, batch, ours)
    assert torch.equal(queries, reference.rotate_and_store(qkv, rotary, batch, theirs))
    assert torch.equal(ours.keys, theirs.keys)
    assert torch.equal(ours.values, theirs.values)
    for window in (0, 1, 3, 33):
        options = {"sinks": torch.randn(heads) * 4, "scale": 0.07} if window % 3 == 0 else {}
        expected = reference.attend(queries, batch, theirs, window, **options)
        attended = ops.attend(queries, batch, ours, window, **options)
        assert_close(attended, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("rounded", [False, True], ids=["distinct", "ties"])
def test_top_tokens(rounded):
    logits, options = sampling_cases(250, 1003, rounded=rounded)
    token_ids, scores = CpuOps().top_tokens(logits, sampling_of(options), 4)
    expected_ids, expected_scores = reference.top_tokens(logits, sampling_of(options), 4)
    assert_close(scores, expected_scores)
    assert torch.equal(token_ids[scores.isfinite()], expected_ids[scores.isfinite()])


def test_log_normalizers():
    logits, _ = sampling_cases(9, 1003, rounded=False)
    assert_close(CpuOps().log_normalizers(logits), reference.log_normalizers(logits))


def test_residual_logits():
    case = rejection_cases(250, 1003)
    ours, expected = (ops.residual_logits(*case).softmax(1) for ops in (CpuOps(), reference))
    assert_close(ours, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_tokens_in_the_vocabulary(poison):
    options = [GREEDY, SamplingOptions(1, 5, 0.5), SamplingOptions(1e-44, 0, 0.5)]
    token_ids, _ = CpuOps().top_tokens(torch.full((3, 9), poison), sampling_of(options), 2)
    assert ((token_ids >= 0) & (token_ids < 9)).all()
