"""The matmul and the embedding lookup on packed weights."""

from dataclasses import replace
from itertools import chain

import pytest
import torch
from torch.testing import assert_close

from draftwire_engine.config import Activation
from draftwire_engine.kernels.reference.ops import ReferenceOps
from draftwire_engine.kernels.triton import matmul, packing, tiles
from draftwire_engine.kernels.triton.matmul import Epilogue
from draftwire_engine.kernels.triton.ops import TritonOps
from draftwire_engine.quantization.weight import Code, Factor, QuantizedWeight
from tests.gpu.weights import FORMATS, random_weight
from tests.support.gpu import DEVICE, ON_GPU

reference = ReferenceOps()
EVERY_TILE = sorted(set(chain.from_iterable(tiles.QUANTIZED_CANDIDATES.values())))
pytestmark = pytest.mark.usefixtures("short_splits")


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_matches_the_reference_within_f32_rounding(ops, dtype, name):
    inputs = 2100 if ON_GPU else 300
    x, weight = torch.randn(3, inputs).to(dtype), random_weight(name, 37, inputs)
    assert matmul.split_count(37, inputs) > 1
    packed = ops.pack([weight[:30], weight[30:]])
    # Weights rounded to 16 bits would be off by ten times this, or more.
    expected = reference.linear(x.float(), [weight])
    error = ops.linear(x.to(DEVICE), packed).cpu() - expected
    assert error.abs().max() < 1e-5 * expected.abs().max()
    token_ids = torch.tensor([36])
    assert torch.equal(ops.embed(packed, token_ids.to(DEVICE)).cpu(), weight[token_ids].float())


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "act-order"])
def test_packing_keeps_the_bits_a_weight(ops, monkeypatch, name):
    weight = random_weight(name, 5, 1536)
    packed = ops.pack([weight])
    # A zero point takes 4 bytes, in place of an int8 and a second f16 scale.
    expected = weight.nbytes + weight.has_zero_points * weight.scales[0].values.numel()
    # An output's factors fill whole words.
    assert 0 <= sum(each.nbytes for each in packing.tensors_of(packed)) - expected <= 5 * 2
    monkeypatch.setattr(packing, "_CHUNK", 2 * 1536)
    assert torch.equal(ops.pack([weight]).codes.view(torch.uint8), packed.codes.view(torch.uint8))


@pytest.mark.parametrize("converts", [False, True], ids=["by its bits", "by the device"])
def test_every_fp8_number_is_read_exactly(ops, monkeypatch, converts):
    if converts and ON_GPU and not packing.converts_fp8(DEVICE):
        pytest.skip("needs sm_89")
    monkeypatch.setattr(packing, "converts_fp8", lambda _: converts)
    codes = torch.tensor([[code for code in range(256) if code & 0x7F != 0x7F]], dtype=torch.uint8)
    weight = QuantizedWeight(Code.E4M3, codes, (Factor(torch.ones(1, 1), 256),))
    row = ops.embed(ops.pack([weight]), torch.tensor([0], device=DEVICE))
    assert torch.equal(row.cpu(), weight.float())


@pytest.mark.parametrize("code", [code for code in Code if code is not Code.E4M3], ids=repr)
def test_every_code_is_read_exactly_at_every_place_in_a_block(ops, dtype, code):
    count = 1 << code.bits
    codes = (torch.arange(count)[:, None] + torch.randperm(128)) % count
    scales, zero = (Factor(torch.ones(count, 4), 32),), 0 if code.table else count // 2
    weight = QuantizedWeight(code, codes.to(torch.uint8), scales, zero=zero)
    tile, x = tiles.QUANTIZED_CANDIDATES[64][0], torch.eye(128).to(DEVICE, dtype)
    read = matmul.matmul(x, ops.pack([weight]), tile, Epilogue(), matmul.new_arrivals(DEVICE))
    assert torch.equal(read.cpu(), weight.float().T)


def test_every_fp4_times_every_fp8_scale_is_exact(ops, dtype):
    every = torch.tensor([[code] for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    scales = Factor(every.view(torch.float8_e4m3fn).repeat(1, 8), 16)
    codes = torch.arange(16, dtype=torch.uint8).repeat(len(every), 8)
    weight = QuantizedWeight(Code.E2M1, codes, (scales, Factor(torch.ones(len(every), 1), 128)))
    x = torch.eye(16, 128).to(DEVICE, dtype)
    assert torch.equal(ops.linear(x, ops.pack([weight])).cpu(), weight.float()[:, :16].T)


def test_the_extremes_of_an_e8m0_scale_are_read_exactly(ops):
    scales = torch.tensor([[0, 1, 127, 251]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    weight = replace(random_weight("mxfp4", 1, 128), scales=(Factor(scales, 32),))
    row = ops.embed(ops.pack([weight]), torch.tensor([0], device=DEVICE))
    assert torch.equal(row.cpu(), weight.float())


@pytest.mark.parametrize("name", FORMATS if ON_GPU else ["awq"])
def test_a_row_is_the_same_in_any_tile_and_place(ops, dtype, name):
    rows, outputs, inputs = (600, 1024, 4096) if ON_GPU else (21, 20, 400)
    x = torch.randn(rows, inputs).to(DEVICE, dtype)
    packed = ops.pack([random_weight(name, outputs, inputs)])
    together = ops.linear(x, packed)
    if ON_GPU:  # A GPU may round its tiles differently, and then does not use them.
        for count in ops.tile_rows:
            assert torch.equal(ops.linear(x[7 : 7 + count], packed), together[7 : 7 + count])
        return
    arrivals = matmul.new_arrivals(DEVICE)
    for tile in {tile._replace(warps=4, stages=1) for tile in EVERY_TILE}:
        assert torch.equal(matmul.matmul(x[7:], packed, tile, Epilogue(), arrivals), together[7:])


@pytest.mark.parametrize("exact", [True, False])
def test_fused_parts_may_differ_in_format_and_order(dtype, exact):
    ops, x = TritonOps(DEVICE, dtype, exact=exact), torch.randn(2, 64).to(dtype)
    names = ["act-order", "act-order", "dense", "int8", "int8"]
    weights = [random_weight(name, 6, 64, dtype) for name in names]
    packed = ops.pack(weights)
    assert len(packed) == 4
    sums = ops.linear(x.to(DEVICE), packed)
    assert_close(sums.cpu(), reference.linear(x.float(), weights), atol=1e-4, rtol=1e-5)
    gated = ops.gated_linear(x.to(DEVICE), packed, Activation.SILU)
    assert torch.equal(gated, ops.gated(sums, Activation.SILU))
    alone = ops.pack(weights[3:])
    gated = ops.gated_linear(x.to(DEVICE), alone, Activation.SILU)
    assert torch.equal(gated, ops.gated(sums[:, 18:].contiguous(), Activation.SILU))
