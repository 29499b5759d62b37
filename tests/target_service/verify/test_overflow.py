"""NaN and overflow fail their own request, at the same token under any drafter."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from draftwire import DraftwireError
from draftwire.errors import StartupError
from draftwire.v1 import common_pb2, target_pb2
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.options import EngineOptions
from draftwire_engine.platform import device
from draftwire_target.parallel import leading_engine
from draftwire_target.startup.loading import TargetOptions, load_target
from draftwire_target.worker import TargetWorker
from tests.support.checkpoints import edit_tensors, random_family, random_llama, save
from tests.support.engines import F32_KERNELS, load
from tests.support.graphs import Capture
from tests.target_service import test_tensor_parallel
from tests.target_service.verify.test_verify_stream import adjusted, item

BAD, PROMPT = 329, list(range(5, 35))  # A tree after it crosses into the next page.
EMBEDDING = "model.embed_tokens.weight"

spread = test_tensor_parallel.spread


def damage(folder, name, index, value=torch.nan):
    tensor = load_file(Path(folder, "model.safetensors"))[name]
    tensor[index] = value
    edit_tensors(folder, {name: tensor})
    return folder


def with_a_bad_token(folder, family=None, value=torch.nan, token=BAD, **saving):
    untied = {"tie_word_embeddings": False}
    model = random_family(family, **untied) if family else random_llama(**untied)
    return damage(save(model, folder, **saving), EMBEDDING, (token, 3), value)


def run(worker, *items):
    return worker.run([(0, target_pb2.VerifyRequest(items=items))])[0].results


def assert_failed(result, position):
    assert (result.outcome.status, result.token_ids) == (common_pb2.ITEM_STATUS_FAILED, [])
    assert f"NaN or overflowed at position {position}:" in result.outcome.detail


def assert_only_its_request_fails(engine):
    worker = TargetWorker(engine, 256, None)
    [expected] = run(worker, item(PROMPT, logprobs=0))

    def assert_unharmed(result, expected=expected):
        assert result.token_ids == expected.token_ids
        tolerance = 0 if engine.ops.exact else 1e-4
        assert abs(result.logprobs[0].logprob - expected.logprobs[0].logprob) <= tolerance

    broken = [40, 41, BAD, *PROMPT]
    chunk, sound, whole = run(
        worker,
        item([*PROMPT, BAD], sequence=2, nodes=None),
        item(PROMPT, sequence=3, logprobs=0, nodes=[(BAD, 0), (7, 1)]),
        item(broken, sequence=4),
    )
    assert_failed(chunk, len(PROMPT))
    assert_failed(whole, 2)
    assert_unharmed(sound)
    assert engine.pool.cached_length(broken) == engine.pool.cached_length([*PROMPT, BAD]) == 0
    assert_unharmed(run(worker, item(PROMPT, sequence=5, logprobs=0))[0])  # On the freed pages.

    # An accepted node whose slot lies after a broken sibling's, and then the step after it.
    steps = []
    for sequence, other in ((6, BAD), (7, 8)):
        nodes = [(other, 0), (9, 1), (expected.token_ids[0], 0)]
        [first] = run(worker, item(PROMPT, sequence=sequence, nodes=nodes))
        held = first.outcome.num_computed_tokens
        [second] = run(worker, item(first.token_ids[-1:], sequence=sequence, held=held, logprobs=0))
        assert first.path == [3]
        steps.append(second)
    assert_unharmed(*steps)


@pytest.mark.parametrize("family", [None, "gemma4-small", "gpt-oss", "deepseek", "qwen3.5-moe"])
def test_only_its_own_request_fails(tmp_path, family):
    folder = with_a_bad_token(tmp_path, family, corpus=None)
    for kernels in ("auto", "reference"):
        assert_only_its_request_fails(load(folder, kernels=kernels))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_with_any_weights_and_any_kind_of_overflow(tmp_path, quantization, value):
    folder = with_a_bad_token(tmp_path, value=value, corpus=None)
    assert_only_its_request_fails(load(folder, quantization=quantization))


@pytest.mark.usefixtures("spread")
@pytest.mark.parametrize("dp_attention", [False, True])
def test_on_two_ranks_and_in_graphs(tmp_path, monkeypatch, dp_attention):
    monkeypatch.setattr(device, "graph_capture", lambda _: Capture())
    checkpoint = open_checkpoint(with_a_bad_token(tmp_path, "deepseek", corpus=None))
    options = EngineOptions(kernels=F32_KERNELS, max_model_len=128, max_cudagraph_capture_size=48)
    with leading_engine(checkpoint, options, 2, dp_attention) as engine:
        assert_only_its_request_fails(engine)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("draws", [False, True], ids=["shared noise", "rejection"])
def test_an_accepted_broken_node_is_emitted_and_fails_only_when_it_runs(tmp_path, kernels, draws):
    engine = load(with_a_bad_token(tmp_path, corpus=None), kernels=kernels)
    worker = TargetWorker(engine, 256, None)
    sampling = adjusted(logit_bias={BAD: 100}) | {"temperature": 1, "top_p": 0.9}
    tree = {"token_ids": [BAD, BAD], "parents": [0, 1], "probs": [1, 1]}
    if draws:
        tree["draws"] = [{"node": node, "token_ids": [BAD], "logits": [0]} for node in (0, 1)]
    [result] = run(worker, item(PROMPT, tree=tree, sampling=sampling, logprobs=2))
    assert (result.token_ids, result.path, result.outcome.num_computed_tokens) == (
        [BAD],
        [],
        len(PROMPT),
    )
    assert len(result.logprobs) == 1
    assert_failed(run(worker, item([BAD], held=len(PROMPT), sampling=sampling))[0], len(PROMPT))
    assert engine.pool.cached_length([*PROMPT, BAD]) == len(PROMPT)


@pytest.mark.parametrize(
    ("family", "name", "index", "value", "options"),
    [
        ("qwen2", "lm_head.weight", (7, 0), torch.nan, {}),
        ("qwen2", "lm_head.weight", (7, 0), torch.nan, {"kernels": "reference"}),
        ("qwen2", "layers.1.mlp.up_proj.weight", (7, 0), torch.nan, {"quantization": "int8"}),
        ("qwen2", "layers.1.mlp.up_proj.weight", (7, 0), torch.nan, {"quantization": "int4"}),
        ("qwen2", "layers.0.self_attn.v_proj.bias", 0, 1e5, {}),
        ("qwen2", "layers.0.self_attn.k_proj.weight", (0, 0), torch.nan, {}),
        ("qwen2", "norm.weight", 9, torch.inf, {}),
        (
            "qwen2",
            "layers.0.mlp.up_proj.weight",
            (0, 0),
            1e5,
            {"dtype": "float16", "kernels": "portable"},
        ),
        ("gpt-oss", "layers.0.self_attn.sinks", 1, torch.nan, {}),
        ("gpt-oss", "layers.0.mlp.router.bias", 5, torch.nan, {}),
        ("qwen3.5", "layers.0.linear_attn.in_proj_qkv.weight", (0, 0), 1e9, {}),
        ("qwen3.5", "layers.0.linear_attn.A_log", 0, torch.nan, {}),
        ("qwen3.5", "layers.0.linear_attn.dt_bias", 0, torch.nan, {}),
    ],
)
def test_a_model_that_is_broken_at_start_is_refused(tmp_path, family, name, index, value, options):
    folder = save(random_family(family, tie_word_embeddings=False), tmp_path, corpus=None)
    damage(folder, name if "lm_head" in name else f"model.{name}", index, value)
    with pytest.raises(StartupError, match="NaN or overflowed"):
        load_target(TargetOptions(model=folder, engine=EngineOptions(**options)))


def test_a_client_gets_the_same_text_and_error_under_any_drafter(services, plain, tiny, tmp_path):
    options = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
    tokens = list(plain.generate(PROMPT, **options).wait().token_ids)
    count = 1 + next(i for i in range(3, 12) if tokens[i] not in PROMPT + tokens[:i])
    folder = damage(save(random_llama(), tmp_path / "target"), EMBEDDING, tokens[count - 1])
    broken_draft = damage(save(random_llama(), tmp_path / "draft"), "model.norm.weight", 0)
    target = services.target(folder)
    for draft in (None, services.draft(tiny, dtype="bfloat16"), services.draft(broken_draft)):
        client = services.gateway(target, draft, num_speculative_tokens=8 if draft else None)
        answer = client.generate(PROMPT, **options | {"max_tokens": count}).wait()
        assert list(answer.token_ids) == tokens[:count]
        with pytest.raises(DraftwireError, match=f"NaN .* position {len(PROMPT) + count - 1}:"):
            client.generate(PROMPT, **options).wait()
