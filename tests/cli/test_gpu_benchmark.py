import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from benchmarks import gpu
from benchmarks.shapes import LLAMA_3_1_8B, LLAMA_3_2_1B, write_config
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.kernels.reference import ReferenceOps
from draftwire_engine.loader import WeightCounter
from draftwire_engine.models import read_family


@pytest.mark.parametrize(
    ("shape", "parameters"), [(LLAMA_3_1_8B, 8_030_261_248), (LLAMA_3_2_1B, 1_235_814_400)]
)
def test_the_shapes_have_the_published_parameter_counts(tmp_path, shape, parameters):
    checkpoint = Checkpoint(write_config(shape, tmp_path))
    read_family(checkpoint).build(counter := WeightCounter(checkpoint, ReferenceOps()))
    assert counter.count == parameters


def test_the_whole_benchmark_runs_on_a_cpu_at_a_tiny_shape(tmp_path):
    small = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
    folder = write_config(LLAMA_3_1_8B | small, tmp_path)
    flags = ["--device=cpu", "--prompt-tokens=4", "--answer-tokens=60", "--turns=1", "--json"]
    flags += [f"--target={folder}", f"--draft={folder}"]
    result = CliRunner().invoke(gpu.main, flags, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    report = json.loads(result.stdout)
    rounds = report["rounds"]
    shapes = {each["matrix"]: (each["outputs"], each["inputs"]) for each in report["matmuls"]}
    assert (shapes["qkv"], shapes["down"]) == ((192, 128), (128, 64))
    assert min(each["cublas_us"] for each in report["matmuls"]) > 0
    assert set(rounds["default policy"]) == set(rounds["tree, no-exact"]) == {"1", "8", "32"}
    assert rounds["plain"]["32"]["tokens_per_round"] == 1
    assert rounds["tree"]["1"]["nodes_per_round"] > 8
    simulated = rounds["simulated"]["1"]
    assert simulated["tokens_per_round"] == pytest.approx(3.51, abs=0.4)
    assert min(simulated[part] for part in ("draft_ms", "verify_ms", "gateway_and_wire_ms")) > 0


def test_contenders_alternate_and_keep_their_median_turn(monkeypatch):
    order, times = [], iter([9, 1, 2, 7, 5, 3])

    async def measure(address, _workload, _requests):
        order.append(address)
        return SimpleNamespace(median_round_ms=next(times))

    monkeypatch.setattr(gpu.load, "measure", measure)
    contenders = {name: gpu.Contender(SimpleNamespace(address=name), None, (1,)) for name in "ab"}
    results = gpu.take_turns(contenders, turns=3)
    assert order == list("ababab")
    assert [results[name][1].median_round_ms for name in "ab"] == [5, 3]
