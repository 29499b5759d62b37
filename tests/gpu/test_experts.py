"""Routing, and the grouped matmul."""

from dataclasses import replace
from itertools import chain
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

from draftwire.errors import StartupError
from draftwire_engine.config import Activation
from draftwire_engine.kernels.interface import Experts, Routing
from draftwire_engine.kernels.reference.ops import ReferenceOps
from draftwire_engine.kernels.triton import grouping, launch, matmul, tiles
from draftwire_engine.kernels.triton.matmul import Epilogue
from draftwire_engine.kernels.triton.ops import TritonOps
from tests.gpu.weights import random_weight
from tests.support.gpu import DEVICE, ON_GPU

reference = ReferenceOps()
RULES = {
    "softmax": {},
    "unnormalized": {"renormalizes": False},
    "softmax with a bias": {"bias": True},
    "sigmoid": {"is_sigmoid": True},
    "groups": {"is_sigmoid": True, "bias": True, "groups": 6, "top_groups": 2},
    "tied groups": {"groups": 6, "top_groups": 2},
}


def on_device(value):
    tensors = {name: each for name, each in vars(value).items() if isinstance(each, torch.Tensor)}
    return replace(value, **{name: each.to(DEVICE) for name, each in tensors.items()})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_routing_has_the_references_ties_and_survives_broken_rows(ops, rule):
    routing = Routing(
        4, torch.rand(18), **rule | {"bias": torch.rand(18) if "bias" in rule else None}
    )
    logits = torch.randn(200 if ON_GPU else 7, 18)
    logits[:3] = logits[:3].round()
    logits[3], logits[-2, ::2], logits[-1] = 0, torch.inf, torch.nan
    expert_ids, weights = (each.cpu() for each in ops.route(logits.to(DEVICE), on_device(routing)))
    expected_ids, expected_weights = reference.route(logits[:-2], routing)
    assert torch.equal(expert_ids[:-2], expected_ids)
    assert_close(weights[:-2], expected_weights)
    assert all(len({*row} & {*range(18)}) == 4 for row in expert_ids[-2:].tolist())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.usefixtures("short_splits")
@pytest.mark.parametrize(("name", "launches"), [("dense", 1), ("f32", 1), ("q4_0", 2)])
def test_a_router_chooses_in_one_launch_unless_quantized(ops, dtype, monkeypatch, name, launches):
    monkeypatch.setattr("draftwire_engine.kernels.triton.routing._MOST_SINGLE_ROWS", 2)
    rows, inputs = (300, 2100) if ON_GPU else (5, 200)
    weight = (
        torch.randn(18, inputs) / 8 if name == "f32" else random_weight(name, 18, inputs, dtype)
    )
    routing = Routing(4, torch.rand(18), is_sigmoid=True, bias=torch.rand(18))
    x, bias = (torch.randn(rows, inputs) / 4).to(dtype), torch.randn(18)
    x[1, -1] = torch.nan
    given = ops.pack([weight]), bias.to(DEVICE), on_device(routing)
    expert_ids, weights = (each.cpu() for each in ops.route_linear(x.to(DEVICE), *given))
    expected = reference.route(reference.linear(x.float(), [weight.float()]) + bias, routing)
    sound = torch.arange(rows) != 1
    assert torch.equal(expert_ids[sound], expected[0][sound])
    assert_close(weights[sound], expected[1][sound], atol=1e-5, rtol=0)
    assert weights[1].isnan().all()

    monkeypatch.setattr(launch, "launch", spy := Mock(wraps=launch.launch))
    alone = ops.route_linear(x[4:5].to(DEVICE), *given)
    assert spy.call_count == launches
    assert torch.equal(alone[1].cpu(), weights[4:5])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("gate", "up", "down", "has_bias", "exact"),
    [
        ("dense", "dense", "dense", True, False),
        ("fp8 by block", "fp8 by block", "mxfp4", False, True),
        ("act-order", "dense", "act-order", True, True),
    ],
)
def test_experts_match_the_reference_whatever_else_is_in_the_batch(
    dtype, gate, up, down, has_bias, exact
):
    ops, (hidden, inner) = (
        TritonOps(DEVICE, dtype, exact=exact),
        (2048, 768) if ON_GPU else (48, 24),
    )
    gate_ups = [[random_weight(each, inner, hidden, dtype) for each in (gate, up)] for _ in "ab"]
    downs = [[random_weight(down, hidden, inner, dtype)] for _ in "ab"]
    biases = (torch.randn(2, 2 * inner), torch.randn(2, hidden)) if has_bias else ()

    def experts(backend):
        packed = (backend.pack_experts(2, each.__getitem__) for each in (gate_ups, downs))
        return Experts(*packed, Activation.SWIGLU_OAI, 1, *biases)

    # This rank has experts 1 and 2. The last row is padding.
    expert_ids = torch.tensor([[2, 1], [0, 3], [3, 2], [1, 1]])
    x, weights = torch.randn(4, hidden).to(dtype), torch.rand(4, 2)
    x[-1] = weights[-1] = torch.nan
    ours, given = on_device(experts(ops)), [each.to(DEVICE) for each in (x, expert_ids, weights)]
    together = ops.run_experts(*given, ours)
    expected = reference.run_experts(x.float(), expert_ids, weights, experts(reference))[:-1]
    step = torch.finfo(dtype).eps * expected.abs().max()
    assert_close(together[:-1].cpu(), expected, atol=step, rtol=0)
    assert torch.equal(ops.run_experts(*(each[2:3] for each in given), ours), together[2:3])


@pytest.mark.usefixtures("short_splits")
@pytest.mark.parametrize("name", ["dense", "fp8 by block"])
def test_a_pair_has_the_bits_of_the_dense_matmul_in_any_group(ops, dtype, monkeypatch, name):
    monkeypatch.setattr(grouping, "_SORT_BLOCK", 32)
    inputs = 2048 if ON_GPU else 256
    weights = [[random_weight(name, 8, inputs, dtype)] for _ in range(3)]
    x, stacked = torch.randn(18, inputs).to(DEVICE, dtype), ops.pack_experts(3, weights.__getitem__)
    # Expert 0 spills into a second tile, and expert 1 has no rows.
    expert_ids = torch.tensor([[0, 2], [3, 0]] * 9, device=DEVICE)
    groups, arrivals = grouping.group(expert_ids, 0, 3), matmul.new_arrivals(DEVICE)
    dense = {expert: ops.linear(x, ops.pack(weights[expert])) for expert in (0, 2)}
    for tile in (tiles.FIRST, tiles.FIRST._replace(rows=32, parallel=False)):
        ours = matmul.matmul(x, stacked, tile, Epilogue(), arrivals, groups).view(18, 2, 8)
        for expert, expected in dense.items():
            rows, places = (expert_ids == expert).nonzero(as_tuple=True)
            assert torch.equal(ours[rows, places], expected[rows])
    assert not arrivals.any()


def test_a_grid_has_tiles_enough_for_any_routing():
    for rows, tile_rows in zip(range(2, 200, 7), chain(*[(16, 32, 64)] * 10), strict=False):
        groups = grouping.Groups(rows, 2, 0, 6, (torch.empty(0),) * 3)
        sizes = [1] * 5 + [2 * rows - 5] if rows > 2 else [1] * 4
        assert groups.most_tiles(tile_rows) == sum(-(-size // tile_rows) for size in sizes)


@pytest.mark.parametrize("name", ["dense", "act-order"])
def test_each_head_meets_its_own_matrix(ops, dtype, name):
    weights, rows = [[random_weight(name, 8, 32, dtype)] for _ in range(2)], 17
    x, packed = torch.randn(rows, 2, 32).to(DEVICE, dtype), ops.pack_experts(2, weights.__getitem__)
    heads = [ops.narrow_linear(x[:, head], ops.pack(weights[head])) for head in range(2)]
    assert torch.equal(ops.head_linear(x.flatten(1), packed), torch.cat(heads, dim=1))


def test_experts_of_different_formats_are_refused(ops):
    with pytest.raises(StartupError, match="expert 1 is not stored"):
        ops.pack_experts(2, lambda expert: [random_weight(["q4_0", "mxfp4"][expert], 4, 32)])
