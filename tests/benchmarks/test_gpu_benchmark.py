import json
from functools import partial
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from benchmarks.gpu import baselines, services
from benchmarks.gpu import report as gpu
from benchmarks.support import shapes
from benchmarks.support.forked import Forked, set_environment
from benchmarks.support.shapes import LLAMA_3_1_8B, LLAMA_3_2_1B, write_config
from draftwire_cli.launch.child import Child, _words
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.kernels.reference.ops import ReferenceOps
from draftwire_engine.layers.loader import WeightCounter
from draftwire_engine.models import read_family


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        (LLAMA_3_1_8B, 8_030_261_248),
        (LLAMA_3_2_1B, 1_235_814_400),
        (shapes.QWEN3_30B_A3B, 30_532_122_624),
        (shapes.QWEN3_5_27B, 26_895_998_464),
    ],
)
def test_the_shapes_have_the_published_parameter_counts(tmp_path, shape, parameters):
    checkpoint = open_checkpoint(write_config(shape, tmp_path))
    read_family(checkpoint).build(counter := WeightCounter(checkpoint, ReferenceOps()))
    assert counter.sizes.parameters == parameters


def test_a_token_reads_its_own_experts_and_packed_weights(tmp_path):
    # Of Qwen's 3.3B active parameters, 0.3B are the embedding, of which a token reads one row.
    moe = baselines.pass_bytes(write_config(shapes.QWEN3_30B_A3B, tmp_path / "moe"))
    assert moe == pytest.approx(2 * 3.04e9, rel=0.01)
    # The layers have a byte a weight and an f32 for each 128. The output layer stays in bf16.
    fp8 = baselines.pass_bytes(write_config(shapes.LLAMA_3_1_8B_FP8, tmp_path / "fp8"))
    assert fp8 == pytest.approx(6.98e9 * (1 + 4 / 128) + 2 * 0.525e9, rel=0.01)


class ForkedChild(Forked):
    """Most of a tiny service's time would go to its imports."""

    def __init__(self, logs, command, argument, values, environment):
        flags = [
            word
            for each in command.params
            if each.opts[0].startswith("-")
            for word in _words(each, values.get(each.name))
        ]
        arguments = [command.name, *flags, *filter(None, [argument])]
        log = logs / f"{len(list(logs.iterdir()))}.log"
        super().__init__(arguments, log, partial(set_environment, environment or {}))

    stop = Forked.kill


def test_the_whole_benchmark_runs_on_a_cpu_at_a_tiny_shape(tmp_path, monkeypatch):
    def start(command, argument, *rest):
        is_forked = argument != str(tmp_path / "moe")  # One worker starts as they really do.
        return (partial(ForkedChild, tmp_path) if is_forked else Child)(command, argument, *rest)

    monkeypatch.setattr(services, "Child", start)
    small = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
    folder = write_config(LLAMA_3_1_8B | small, tmp_path)
    flags = ["--device=cpu", "--prompt-tokens=4", "--answer-tokens=60", "--turns=1", "--json"]
    eagle = {"draft_vocab_size": 32, "eagle_aux_hidden_state_layer_ids": [0]}
    head = write_config(gpu.SHAPES["eagle"] | small | eagle, tmp_path / "head")
    flags += [f"--target={folder}", f"--draft={folder}", f"--eagle={head}"]
    flags += ["--context=16", "--context=600", "--prefill-tokens=70"]
    # The FP8 part runs the code of the experts' part, so one model stands for both.
    experts = {"num_experts": 9, "moe_intermediate_size": 128, "num_attention_heads": 4}
    experts["quantization_config"] = shapes.LLAMA_3_1_8B_FP8["quantization_config"]
    hybrid = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_attention_heads": 4}
    hybrid |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    for part, sizes in (("moe", experts), ("hybrid", hybrid)):
        flags += [f"--{part}={write_config(gpu.SHAPES[part] | small | sizes, tmp_path / part)}"]
    flags += [f"--only={part}" for part in gpu.PARTS if part != "fp8"]
    result = CliRunner().invoke(gpu.main, flags, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    report = json.loads(result.stdout)
    rounds = report["rounds"]
    sizes = {each["matrix"]: (each["outputs"], each["inputs"]) for each in report["matmuls"]}
    assert (sizes["qkv"], sizes["down"]) == ((192, 128), (128, 64))
    assert min(each[x] for each in report["matmuls"] for x in ("cublas_us", "int4_us")) > 0
    assert set(rounds["default policy"]) == set(rounds["tree, no-exact"]) == {"1", "8", "32"}
    assert rounds["plain"]["32"]["tokens_per_round"] == 1
    assert rounds["tree"]["1"]["nodes_per_round"] > 8
    simulated = rounds["simulated"]["1"]
    assert simulated["tokens_per_round"] == pytest.approx(3.51, abs=0.4)
    assert min(simulated[part] for part in ("draft_ms", "verify_ms", "gateway_and_wire_ms")) > 0
    assert rounds["moe, plain"]["1"]["tokens_per_round"] == 1
    assert rounds["hybrid, head"]["1"]["tokens_per_round"] == pytest.approx(3, abs=0.2)
    assert rounds["eagle, head"]["1"]["tokens_per_round"] == pytest.approx(3.5, abs=0.4)
    assert [(each["kind"], each["tokens"]) for each in report["steps"]] == [
        ("prefill", 70),
        *((kind, tokens) for tokens in (16, 600) for kind in ("plain", "tree of 32")),
    ]
    for each in report["steps"]:
        assert each["over_baseline"] == pytest.approx(each["ours_ms"] / each["baseline_ms"])
        assert min(each["torch_ms"], each["no_exact_ms"]) > 0
    assert result.stderr.index("(goal: 400)") < result.stderr.index("measuring matmuls")
    goals = [value for label, value in report["figures"].items() if "goal" in label]
    assert min(goals[-2:]) > 0


def test_contenders_alternate_and_keep_their_median_turn(monkeypatch):
    order, times = [], iter([9, 1, 2, 7, 5, 3])

    async def measure(address, _workload, _requests):
        order.append(address)
        return SimpleNamespace(median_round_ms=next(times))

    monkeypatch.setattr(services.load, "measure", measure)
    contenders = {
        name: services.Contender(SimpleNamespace(address=name), None, (1,)) for name in "ab"
    }
    results = services.take_turns(contenders, turns=3)
    assert order == list("ababab")
    assert [results[name][1].median_round_ms for name in "ab"] == [5, 3]
