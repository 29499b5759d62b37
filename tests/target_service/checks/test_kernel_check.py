"""The start-up comparison with torch, on the C kernels. tests/gpu runs it on Triton's."""

import inspect
import threading
from dataclasses import replace

import pytest
import torch

from draftwire.errors import StartupError
from draftwire_engine.kernels.interface import Ops
from draftwire_engine.options import EngineOptions
from draftwire_target.checks.kernels import CHECKS, check_kernels
from draftwire_target.checks.kernels.comparison import Comparison
from draftwire_target.startup.loading import TargetOptions, load_target
from draftwire_target.verify.step import Verifier
from tests.gpu.weights import FORMATS, random_weight
from tests.support.checkpoints import FAMILIES, MOE_FAMILIES, random_family, random_llama, save
from tests.support.engines import RUNNABLE, load
from tests.support.kernel_check import check_format, record_every_backend
from tests.target_service.test_tensor_parallel import spread  # noqa: F401

WINDOW = 2048


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    folders = {}

    def folder_of(family):
        if family not in folders:
            long = {"sliding_window": WINDOW, "max_position_embeddings": 9000}
            model = random_family("mistral-mixed", **long) if family == "long" else None
            folder = tmp_path_factory.mktemp("checked")
            folders[family] = save(model or random_family(family), folder, corpus=None)
        return folders[family]

    return folder_of


@pytest.mark.parametrize("family", [*FAMILIES, *MOE_FAMILIES, "glm-5"])
def test_sound_kernels_pass_and_no_op_of_a_step_goes_unchecked(monkeypatch, folder_of, family):
    record_every_backend(monkeypatch)
    for quantization in (None, "int4"):
        engine = load(folder_of(family), kernels=RUNNABLE[0], quantization=quantization)
        assert check_kernels(engine) > 10
    with engine.ops.recording({name for name, _ in inspect.getmembers(Ops, callable)}) as calls:
        Verifier(engine)
    # `run_delta_net`'s check covers `keep_delta_paths`. `copy` computes nothing.
    assert {each.op for each in calls} <= {*CHECKS, "keep_delta_paths", "copy"}


@pytest.mark.parametrize("name", FORMATS)
def test_every_quantized_format_passes(monkeypatch, folder_of, name):
    record_every_backend(monkeypatch)
    engine = load(folder_of("qwen3"))
    rows_like = Comparison.rows_like

    def held_by_int8(check, x):
        """Unlike Triton's, the C kernels round activations, and a gate magnifies that error."""
        runs = rows_like(check, x).unflatten(1, (-1, 32))
        steps = runs.abs().amax(2, keepdim=True) / 127
        return ((runs / steps).round() * steps).flatten(1)

    monkeypatch.setattr(Comparison, "rows_like", held_by_int8)
    torch.manual_seed(0)
    check_format(engine, lambda *shape: random_weight(name, *shape), 600, 768)


def one_value_off(run, *arguments, **keywords):
    result = run(*arguments, **keywords)
    values = arguments[0] if result is None else result[1] if type(result) is tuple else result
    values[(-1,) * values.ndim] += 1 + values.abs().max()
    return result


def skipped(*_, **__):
    pass


def with_window(change):
    def attend(run, queries, batch, cache, window=0, **keywords):
        return run(queries, batch, cache, window and window + change, **keywords)

    return attend


def without_a_late_page(run, queries, batch, *arguments, **keywords):
    pages = batch.pages.clone()
    pages[200:202] = pages[0]
    return run(queries, replace(batch, pages=pages), *arguments, **keywords)


def seeing_siblings(run, queries, batch, *arguments, **keywords):
    everything_before = (2 << batch.ancestors.double().log2().long()) - 1
    return run(queries, replace(batch, ancestors=everything_before), *arguments, **keywords)


def without_centring(_run, x, weight, bias, epsilon):
    x.copy_(torch.rms_norm(x, weight.shape, weight, epsilon) + bias)


def in_slot_order(run, *arguments):
    slots = run(*arguments)
    return torch.stack([each if each[-1] < 0 else each.sort().values for each in slots])


def choosing_siblings(run, queries, weights, *arguments):
    return seeing_siblings(lambda _, *rest: run(queries, weights, *rest), queries, *arguments)


def without_the_last_slot(run, queries, slots, *arguments):
    return run(queries, slots[:, :-1].contiguous(), *arguments)


def without_sinks(run, *arguments, sinks, scale):
    return run(*arguments, scale=scale)


def with_other_last_bits_in_a_prefill(run, queries, *arguments, **keywords):
    return run(queries, *arguments, **keywords) * (1 + 2**-20 * (len(queries) > 64))


def forgetting_saved_states(run, projected, net, batch, cache):
    cache.states.zero_()
    return run(projected, net, batch, cache)


def storing_nothing(run, *arguments):
    *inputs, batch, cache = arguments
    return run(*inputs, batch.without_slots, cache)


def without_a_routing_bias(run, logits, routing):
    return run(logits, replace(routing, bias=None))


def with_the_next_experts_weights(run, x, expert_ids, weights, experts):
    return run(x, expert_ids, weights, replace(experts, first=experts.first - 1))


def with_sampling(**changes):
    def sample(run, logits, sampling, *arguments):
        columns = {name: getattr(sampling, name) * 0 + value for name, value in changes.items()}
        return run(logits, replace(sampling, **columns), *arguments)

    return sample


FAULTS = [
    *(
        ("qwen3.5-moe", op, one_value_off)
        for op in ("embed", "linear", "narrow_linear", "gated_linear", "add_norm", "route")
    ),
    ("qwen3.5-moe", "multiply_by_sigmoid", skipped),
    ("qwen3.5-moe", "multiply", skipped),
    ("qwen3.5-moe", "add", skipped),
    ("qwen3.5-moe", "norm_heads", skipped),
    ("qwen3.5-moe", "run_delta_net", forgetting_saved_states),
    ("qwen3.5-moe", "keep_delta_paths", skipped),
    ("gemma4-small", "soft_cap", skipped),
    ("gemma4-small", "gated", one_value_off),
    ("deepseek", "head_linear", one_value_off),
    ("deepseek", "rotate_and_store_latent", storing_nothing),
    ("deepseek", "route", without_a_routing_bias),
    ("deepseek", "keep_paths", skipped),
    ("glm-5", "layer_norm", without_centring),
    ("glm-5", "select_tokens", in_slot_order),
    ("glm-5", "select_tokens", choosing_siblings),
    ("glm-5", "attend_selected", without_the_last_slot),
    ("gpt-oss", "run_experts", with_the_next_experts_weights),
    ("gpt-oss", "attend", without_sinks),
    ("gpt-oss", "attend", with_other_last_bits_in_a_prefill),
    ("long", "attend", with_window(1)),
    ("long", "attend", with_window(-1)),
    ("long", "attend", without_a_late_page),
    ("long", "attend", seeing_siblings),
    ("qwen3", "rotate_and_store", storing_nothing),
    ("qwen3", "keep_paths", skipped),
    ("qwen3", "top_tokens", with_sampling(top_ks=0)),
    ("qwen3", "top_tokens", with_sampling(top_ps=1)),
    ("qwen3", "top_tokens", with_sampling(gaps=torch.inf)),
    ("qwen3", "top_tokens", with_sampling(seeds=0)),
    ("qwen3", "residual_logits", with_sampling(temperatures=1)),
    ("qwen3", "log_normalizers", one_value_off),
    ("qwen3", "accept", lambda run, batch, picks: run(batch, picks * 0)),
]


def break_op(monkeypatch, op, fault):
    def sabotage(backend):
        run = getattr(backend, op)
        setattr(backend, op, lambda *arguments, **keywords: fault(run, *arguments, **keywords))

    record_every_backend(monkeypatch, sabotage)


@pytest.mark.parametrize(("family", "op", "fault"), FAULTS)
def test_a_fault_is_caught_and_its_op_named(monkeypatch, folder_of, family, op, fault):
    break_op(monkeypatch, op, fault)
    # The C kernels make `narrow_linear` and `gated_linear` of `linear` and `gated`.
    named = rf"served: (narrow_)?{op}(_linear)?\(|rows after {op}"
    with pytest.raises(StartupError, match=named):
        check_kernels(load(folder_of(family), kernels="portable"))


def test_a_long_context_alone_raises_no_alarm(monkeypatch, folder_of):
    record_every_backend(monkeypatch)
    assert check_kernels(load(folder_of("long")))


def test_a_fault_that_every_tile_shares_stops_the_start(monkeypatch, tmp_path):
    options = TargetOptions(model=save(random_llama(), tmp_path), engine=EngineOptions())
    break_op(monkeypatch, "attend", lambda run, *given, **named: run(*given, **named) * 0.5)
    with pytest.raises(StartupError) as refusal:
        load_target(options)
    assert "attend(float32[1, 6, 24], LayerCache(" in str(refusal.value)
    assert f"torch {torch.__version__}" in str(refusal.value)

    monkeypatch.setattr("draftwire_target.startup.loading.check_kernels", lambda _: 0)
    assert load_target(options).info.exact  # The invariance proof alone passes it.


def test_every_rank_checks_its_own_device(monkeypatch, folder_of, spread):  # noqa: F811
    def on_rank_1(run, *arguments):
        is_faulty = threading.current_thread().name == "rank 1"
        return one_value_off(run, *arguments) if is_faulty else run(*arguments)

    record_every_backend(monkeypatch)
    assert check_kernels(spread(folder_of("gpt-oss"), 2)[0])
    break_op(monkeypatch, "log_normalizers", on_rank_1)
    with pytest.raises(StartupError, match=r"log_normalizers\(float32\[1, 330\]\) on rank 1"):
        check_kernels(spread(folder_of("gpt-oss"), 2)[0])
