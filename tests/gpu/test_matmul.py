"""The split-K matmul, and the choice of its tiles."""

from itertools import chain

import pytest
import torch
from torch.testing import assert_close

from draftwire_engine.config import Activation
from draftwire_engine.kernels import tuning
from draftwire_engine.kernels.reference.ops import ReferenceOps
from draftwire_engine.kernels.triton import launch, matmul, tiles
from draftwire_engine.kernels.triton.matmul import Epilogue
from draftwire_engine.kernels.triton.ops import TritonOps
from tests.gpu.weights import random_weight
from tests.support.gpu import DEVICE, ON_GPU

reference = ReferenceOps()
EVERY_TILE = sorted(set(chain.from_iterable(tiles.CANDIDATES.values())))
pytestmark = pytest.mark.usefixtures("short_splits")


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The tiles that get timed. The narrowest is the fastest."""
    launched, timed, real_launch = [], [], launch.launch

    def record(*arguments, **settings):
        launched.append((settings.get("ROWS"), settings.get("COLUMNS")))
        real_launch(*arguments, **settings)

    def seconds(work, _device):
        work()
        timed.append(launched[-1])
        return launched[-1][1]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(launch, "launch", record)
    monkeypatch.setattr(tuning, "_TURNS", 1)
    monkeypatch.setattr(tuning, "_WINS", 1)
    monkeypatch.setattr(tiles, "cold_seconds", seconds)
    monkeypatch.setattr(tiles, "_can_time", lambda _: True)
    return timed


def operands(dtype, rows, outputs, inputs):
    return (torch.randn(count, inputs).to(DEVICE, dtype) for count in (rows, outputs))


@pytest.mark.parametrize("tile", EVERY_TILE, ids=lambda tile: "-".join(map(str, tile)))
def test_a_tile_matches_the_reference_and_leaves_its_counters_at_zero(dtype, tile):
    x, weight = operands(dtype, tile.rows + 5, tile.columns + 6, 2100 if ON_GPU else 420)
    assert matmul.split_count(*weight.shape) == 4
    arrivals = matmul.new_arrivals(DEVICE)
    ours = matmul.matmul(x, weight, tile, Epilogue(), arrivals)
    assert_close(
        ours.cpu(), reference.linear(x.cpu().float(), [weight.cpu()]), atol=2e-3, rtol=1e-4
    )
    assert not arrivals.any()
    if not ON_GPU:  # A GPU may round its tiles differently, and then does not use them.
        first = matmul.matmul(x[-9:], weight, tiles.FIRST, Epilogue(), arrivals[:1])
        assert torch.equal(ours[-9:], first)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("inputs", [128, 1024], ids=["whole", "split"])
def test_the_epilogues_have_the_bits_of_separate_kernels(dtype, inputs):
    ops, (x, weight) = TritonOps(DEVICE, dtype, exact=True), operands(dtype, 3, 2 * 35, inputs)
    sums = ops.linear(x, weight)
    assert torch.equal(ops.narrow_linear(x, weight), sums.to(dtype))
    for activation in Activation:
        assert torch.equal(ops.gated_linear(x, weight, activation), ops.gated(sums, activation))


def test_a_row_is_the_same_among_any_rows(dtype):
    shape = (600, 4096, 4096) if ON_GPU else (300, 40, 200)
    ops, (x, weight) = TritonOps(DEVICE, dtype, exact=True), operands(dtype, *shape)
    together = ops.linear(x, weight)
    for rows in ops.tile_rows:
        assert torch.equal(ops.linear(x[7 : 7 + rows], weight), together[7 : 7 + rows])
    assert len(ops._matmul._chosen) == len(tiles.CANDIDATES)


def test_the_fastest_tile_is_timed_once_and_changes_neither_bits_nor_numerics(dtype, timed):
    ops, (x, weight) = TritonOps(DEVICE, dtype, exact=True), operands(dtype, 2, 32, 64)
    numerics = ops.numerics
    expected = matmul.matmul(x, weight, tiles.FIRST, Epilogue(), matmul.new_arrivals(DEVICE))
    assert torch.equal(ops.linear(x, weight), expected)
    assert set(timed) == {(16, 64), (16, 32)}
    assert ops.describe_tuning().endswith("16x32 for 1")

    timed.clear()
    again = TritonOps(DEVICE, dtype, exact=True)
    again.linear(x, weight)
    assert (timed, again.describe_tuning(), again.numerics) == ([], ops.describe_tuning(), numerics)


@pytest.mark.parametrize(
    ("is_off", "chosen"),
    [(lambda tile: tile.columns == 32, (32, 64)), (lambda tile: tile.rows == 32, (16, 32))],
    ids=["the fastest", "a whole range"],
)
def test_a_tile_that_rounds_differently_is_not_used(dtype, timed, monkeypatch, is_off, chosen):
    exact = matmul.matmul

    def slightly_off(x, weight, tile, epilogue, *rest):
        sums = exact(x, weight, tile, Epilogue(), *rest)
        return (sums.nextafter(sums * 2) if is_off(tile) else sums).to(epilogue.dtype)

    monkeypatch.setattr(matmul, "matmul", slightly_off)
    _, weight = operands(dtype, 1, 2, 64)
    assert tiles.TunedMatmul(DEVICE, dtype, "").tile(weight, Epilogue(dtype), 20)[:2] == chosen


def test_each_format_is_tuned_and_experts_for_their_share_of_the_rows(ops, dtype, timed):
    weights = [random_weight("fp8 by block", 2, 32)]
    tuner = tiles.TunedMatmul(DEVICE, dtype, "")
    tuner.tile(ops.pack([random_weight("dense", 2, 32, dtype)]), Epilogue(), 17)
    timed.clear()
    tuner.tile(ops.pack(weights), Epilogue(), 17)
    assert set(timed) == {(32, 64), (32, 128)}
    timed.clear()
    assert not tuner.tile(ops.pack_experts(2, lambda _: weights), Epilogue(), 64, top_k=1).parallel
    assert set(timed) == {(32, 64), (32, 128)}


def test_nothing_is_timed_during_a_capture(dtype, timed, monkeypatch):
    ops, (x, weight) = TritonOps(DEVICE, dtype, exact=True), operands(dtype, 17, 8, 64)
    expected = ops.linear(x[:1], weight)
    timed.clear()
    monkeypatch.setattr(tiles, "_is_capturing", lambda _: True)
    assert torch.equal(ops.linear(x[:1], weight), expected)
    with pytest.raises(RuntimeError, match="eagerly"):
        ops.linear(x, weight)
    assert not timed


def test_a_device_whose_matmul_depends_on_the_row_is_not_called_exact(dtype, monkeypatch):
    monkeypatch.setattr(matmul, "matmul", lambda x, *_: torch.arange(len(x)))
    assert not TritonOps(DEVICE, dtype, exact=True).exact
