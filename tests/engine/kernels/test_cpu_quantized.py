"""The C kernels for quantized weights and experts, against their torch references."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from draftwire_engine.config import Activation
from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.kernels.interface import Experts, Routing
from draftwire_engine.kernels.reference.ops import ReferenceOps
from draftwire_engine.quantization.weight import Code, Factor, QuantizedWeight

reference = ReferenceOps()
I8, F16, BF16, F32 = torch.int8, torch.float16, torch.bfloat16, torch.float32
# The code, its zero, and the type and group of each factor of the scale and of the offset.
FORMATS = {
    "Q4_0": (Code.UINT4, 8, [(F16, 32)], []),
    "Q4_K": (Code.UINT4, 0, [(I8, 32), (F16, 256)], [(I8, 32), (F16, 256)]),
    "Q5_K": (Code.UINT5, 0, [(I8, 32), (F16, 256)], [(I8, 32), (F16, 256)]),
    "Q6_K": (Code.UINT6, 32, [(I8, 16), (F16, 256)], []),
    "Q2_K": (Code.UINT2, 0, [(I8, 16), (F16, 256)], [(I8, 16), (F16, 256)]),
    "Q3_K": (Code.UINT3, 4, [(I8, 16), (F16, 256)], []),
    "Q5_0": (Code.UINT5, 16, [(F16, 32)], []),
    "Q1_0": (Code.SIGN, 0, [(F16, 128)], []),
    "IQ1_S": (Code.UINT2, 1, [(I8, 32), (F16, 256)], [(I8, 32), (F32, 256)]),
    "IQ1_M": (Code.IQ1, 0, [(I8, 16), (F16, 256)], []),
    "IQ2_S": (Code.IQ2, 0, [(I8, 16), (F16, 256)], []),
    "IQ3_XXS": (Code.IQ3_XXS, 0, [(I8, 32), (F16, 256)], []),
    "IQ3_S": (Code.IQ3_S, 0, [(I8, 32), (F16, 256)], []),
    "IQ4_XS": (Code.IQ4, 0, [(I8, 32), (F16, 256)], []),
    # Tensor parallelism can cut a block, which leaves smaller groups.
    "Q5_K cut at 32": (Code.UINT5, 0, [(I8, 32), (F16, 32)], [(I8, 32), (F16, 32)]),
    "Q6_K cut at 16": (Code.UINT6, 32, [(I8, 16), (F16, 16)], []),
    "int8": (Code.UINT8, 128, [(F32, 64)], []),
    "GPTQ 8": (Code.UINT8, 0, [(BF16, 48)], [(I8, 48), (BF16, 48)]),
    "MXFP4": (Code.E2M1, 0, [(torch.float8_e8m0fnu, 32)], []),
    "NVFP4": (Code.E2M1, 0, [(torch.float8_e4m3fn, 16), (F32, 9999)], []),
    "FP8 block": (Code.E4M3, 0, [(F32, 128)], []),
    "FP8 column": (Code.E4M3, 0, [(BF16, 9999)], []),
}
# On x86 without VNNI, the sum of two neighbouring activations must fit in int8 too.
WIDE_CODES = (Code.UINT8, Code.IQ4)


@pytest.fixture
def ops(kernels):
    torch.manual_seed(0)
    return CpuOps(kernels)


def random_weight(name, outputs, inputs):
    def factor(dtype, group):
        values = torch.randn(outputs, -(-inputs // group))
        return Factor((values * 20 if dtype is I8 else values.abs() / 50).to(dtype), group)

    code, zero, scales, offsets = FORMATS[name]
    codes = torch.randint(1 << code.bits, (outputs, inputs), dtype=torch.uint8)
    # With the first row of `activations`, these give the largest sums.
    codes[:4] = (torch.tensor([[0], [1], [2], [2]]) * (1 << code.bits - 1) - 1).clamp(min=0)
    if code is Code.E4M3:
        codes[codes & 127 == 127] -= 1  # NaN.
    factors = (tuple(factor(*each) for each in pair) for pair in (scales, offsets))
    return QuantizedWeight(code, codes, *factors, zero)


def activations(rows, inputs, name=None):
    """Rounding to int8 leaves these as they are, so results can be compared closely."""
    x = torch.randint(-127, 128, (rows, inputs)).float()
    x[0], x[:, ::32] = 127, 127
    if name and FORMATS[name][0] in WIDE_CODES:
        x[:, 1::2] = (x[:, ::2] + x[:, 1::2]).clamp(-127, 127) - x[:, ::2]
    return x * 2.0 ** torch.randint(-9, -4, (rows, inputs // 32 + 1))[:, torch.arange(inputs) // 32]


def assert_near(ours, expected):
    assert_close(ours, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


@pytest.mark.parametrize("name", FORMATS)
def test_no_weight_changes_and_a_row_ignores_its_batch(ops, name):
    for outputs, inputs in ((37, 50), (40, 1104)):
        weight, x = random_weight(name, outputs, inputs), activations(71, inputs, name)
        packed = ops.pack([weight])
        assert torch.equal(ops.embed(packed, torch.arange(outputs)), weight.float())
        together = ops.linear(x, packed)
        assert_near(together, x @ weight.float().T)
        for rows in (0, 1, 2, 3, 4, 13, 32, 33):
            assert torch.equal(ops.linear(x[3 : 3 + rows], packed), together[3 : 3 + rows])


def test_every_code_is_tested():
    assert {code for code, *_ in FORMATS.values()} == set(Code)


@pytest.mark.parametrize("code", WIDE_CODES)
def test_large_neighbours_do_not_saturate(ops, code):
    codes = torch.tensor([[0], [(1 << code.bits) - 1]], dtype=torch.uint8).repeat(1, 32)
    scales = (Factor(torch.ones(2, 1), 32),)
    weight = QuantizedWeight(code, codes, scales, zero=0 if code.table else 128)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 32)
    assert_close(ops.linear(x, ops.pack([weight])), x @ weight.float().T, rtol=0.01, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_weights_stay_packed(name):
    weight = random_weight(name, 64, 768)
    assert CpuOps().pack([weight]).nbytes <= 1.01 * weight.nbytes


def test_fused_parts_may_differ_in_format_and_order(ops):
    order = torch.cat([torch.randperm(32), torch.full((32,), -1), 32 + torch.randperm(32)])
    parts = [random_weight("Q4_K", 32, 64), random_weight("Q4_K", 5, 64), torch.randn(7, 64)]
    parts += [replace(random_weight("Q4_0", 40, 96), order=order), random_weight("Q6_K", 9, 64)]
    x = activations(5, 64)
    assert_near(ops.linear(x, ops.pack(parts)), reference.linear(x, reference.pack(parts)))


@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"renormalizes": False},
        {"is_sigmoid": True, "bias": torch.linspace(-1, 0, 36)},
        {"is_sigmoid": True, "bias": torch.linspace(0, -1, 36), "groups": 6, "top_groups": 2},
    ],
)
def test_route(ops, rule):
    logits, routing = torch.randn(50, 36) * 2, Routing(4, torch.rand(36), **rule)
    logits[:9].round_()  # Ties.
    assert_close(ops.route(logits, routing), reference.route(logits, routing))
    expert_ids, _ = ops.route(torch.full((1, 36), torch.nan), routing)
    assert len(set(expert_ids[0].tolist()) & set(range(36))) == 4


@pytest.mark.parametrize(("name", "activation"), [(None, 2), ("FP8 block", 0), ("Q4_K", 1)])
def test_experts_ignore_other_rows_and_other_ranks(ops, name, activation):
    def weight(*shape):
        return random_weight(name, *shape) if name else torch.randn(shape)

    gate_ups = [[weight(44, 72), weight(44, 72)] for _ in range(5)]
    downs, biases = [[weight(72, 44)] for _ in range(5)], (torch.randn(5, 88), torch.randn(5, 72))
    ours, theirs = (
        Experts(
            each.pack_experts(5, gate_ups.__getitem__),
            each.pack_experts(5, downs.__getitem__),
            Activation(activation),
            2,
            *biases,
        )
        for each in (ops, reference)
    )
    inputs = activations(90, 72), torch.rand(90, 8).argsort()[:, :3].contiguous(), torch.rand(90, 3)
    together, expected = ops.run_experts(*inputs, ours), reference.run_experts(*inputs, theirs)
    assert (together - expected).norm() < (0.02 if name == "Q4_K" else 1e-5) * expected.norm()
    for rows in (0, 1, 2, 20):
        some = ops.run_experts(*(each[7 : 7 + rows] for each in inputs), ours)
        assert torch.equal(some, together[7 : 7 + rows])
