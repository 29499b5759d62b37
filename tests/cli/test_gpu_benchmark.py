import json

import pytest
from click.testing import CliRunner

from benchmarks import gpu
from benchmarks.shapes import LLAMA_3_1_8B, LLAMA_3_2_1B, write_config
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.kernels.reference import ReferenceOps
from draftwire_engine.loader import Census
from draftwire_engine.models import read_family


@pytest.mark.parametrize(
    ("shape", "parameters"), [(LLAMA_3_1_8B, 8_030_261_248), (LLAMA_3_2_1B, 1_235_814_400)]
)
def test_the_shapes_have_the_published_parameter_counts(tmp_path, shape, parameters):
    checkpoint = Checkpoint(write_config(shape, tmp_path))
    read_family(checkpoint).build(census := Census(checkpoint, ReferenceOps()))
    assert census.count == parameters


def test_the_whole_benchmark_runs_on_a_cpu_at_a_tiny_shape(tmp_path):
    small = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
    folder = write_config(LLAMA_3_1_8B | small, tmp_path)
    flags = ["--device=cpu", "--prompt-tokens=4", "--answer-tokens=60", "--json"]
    flags += [f"--target={folder}", f"--draft={folder}"]
    result = CliRunner().invoke(gpu.main, flags, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    rounds = json.loads(result.stdout)["rounds"]
    assert rounds["plain"]["32"]["tokens_per_round"] == 1
    assert rounds["tree"]["1"]["nodes_per_round"] > 8
    simulated = rounds["simulated"]["1"]
    assert simulated["tokens_per_round"] == pytest.approx(3.51, abs=0.4)
    assert min(simulated[part] for part in ("draft_ms", "verify_ms", "gateway_and_wire_ms")) > 0
