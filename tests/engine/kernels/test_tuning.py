"""Choosing among kernels by timing, and the cache of those choices."""

import ctypes
import itertools

import pytest
import torch

from draftwire_engine.kernels import tuning
from draftwire_engine.kernels.cpu import tuner
from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.quantization.online import quantize_to_int8
from tests.support.engines import RUNNABLE, load

TIMES = {"default": 1.0, "slow": 2.0, "fast": 0.5}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "draftwire" / "tuning"


def never(candidate):
    raise AssertionError("timed again")


def test_the_fastest_is_timed_once_for_each_key(cache):
    assert tuning.fastest("job", list(TIMES), TIMES.get) == "fast"
    assert tuning.fastest("job", list(TIMES), never) == "fast"
    assert tuning.fastest("other job", list(TIMES), lambda name: 1 / TIMES[name]) == "slow"


@pytest.mark.parametrize("contents", [None, b"", b"'fa", b"\xff\xfe"])
def test_a_deleted_or_damaged_cache_is_made_again(cache, contents):
    tuning.fastest("job", list(TIMES), TIMES.get)
    [file] = cache.iterdir()
    file.unlink() if contents is None else file.write_bytes(contents)
    assert tuning.fastest("job", list(TIMES), TIMES.get) == "fast"
    assert tuning.fastest("job", list(TIMES), never) == "fast"


def test_it_does_without_a_cache_that_cannot_be_written(cache):
    cache.parent.write_text("a file")
    assert tuning.fastest("job", list(TIMES), TIMES.get) == "fast"


def test_one_lucky_run_does_not_beat_the_default(cache):
    times = {"default": itertools.repeat(1), "lucky": itertools.chain([0.1], itertools.repeat(1))}
    assert tuning.fastest("job", list(times), lambda name: next(times[name])) == "default"


def test_a_candidate_that_has_lost_twice_is_not_timed_again(cache):
    timed = []
    tuning.fastest("job", ["default", "slow"], lambda name: timed.append(name) or TIMES[name])
    assert timed == ["default", "slow", "default", "slow", "default"]


def test_a_choice_made_under_other_load_is_not_kept(cache):
    load = itertools.chain([1] * len(TIMES), itertools.repeat(3))
    assert tuning.fastest("job", list(TIMES), lambda name: TIMES[name] * next(load)) == "fast"
    assert not cache.exists()


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("kernels", RUNNABLE)
def test_no_tiling_moves_a_bit_or_the_numerics(kernels, int8, monkeypatch):
    ops, results = CpuOps(kernels), []
    numerics, x = ops.numerics, torch.randn(70, 128)
    weight = torch.randn(96, 128).bfloat16()
    matrix = ops.pack([quantize_to_int8(weight) if int8 else weight])

    def try_all(key, candidates, seconds):
        for each in candidates:
            assert seconds(each) > 0
            ops._tiling = each
            results.append(ops.linear(x, matrix))
        return candidates[-1]

    monkeypatch.setattr(tuning, "fastest", try_all)
    monkeypatch.setattr(tuner, "_FEW_ROWS_BYTES", 1)
    monkeypatch.setattr(tuner, "_MANY_ROWS_BYTES", 1)
    ops.tune()
    assert len(results) == 7
    assert all(torch.equal(each, results[0]) for each in results)
    assert (ops.numerics, ops.exact) == (numerics, True)
    assert "8192 bytes" in ops.describe_tuning()


def test_every_tiling_is_timed_on_the_same_shapes(monkeypatch):
    ops, runs = CpuOps(RUNNABLE[0]), []
    for outputs in [96, 32, 256, 128] * 3:
        ops.pack([torch.randn(outputs, 128).bfloat16()])
    shapes = {each.struct: each.outputs for each in ops._untuned}

    def try_all(key, candidates, seconds):
        with monkeypatch.context() as patch:
            patch.setattr(tuner._native, "linear", lambda *args: runs[-1].append(shapes[args[-2]]))
            for each in candidates:
                runs.append([])
                seconds(each)
        return candidates[0]

    monkeypatch.setattr(tuning, "fastest", try_all)
    monkeypatch.setattr(tuner, "_FEW_ROWS_BYTES", 1)
    monkeypatch.setattr(tuner, "_MANY_ROWS_BYTES", 1)
    ops.tune()
    assert runs == [[96, 32, 256, 128]] * 7


def test_a_tile_that_is_not_batch_invariant_makes_the_engine_inexact(tiny, monkeypatch, caplog):
    exact, linear = load(tiny), tuner._native.linear

    def one_bit_off(isa, out, x, rows, *others):
        linear(isa, out, x, rows, *others)
        if rows == 3:
            ctypes.c_uint32.from_address(out).value ^= 1

    monkeypatch.setattr(tuner._native, "linear", one_bit_off)
    engine = load(tiny)
    assert exact.ops.exact
    assert not engine.ops.exact
    assert engine.numerics_id != exact.numerics_id
    assert "NOT EXACT" in caplog.text
