"""A tiny model on the Triton kernels, through the three services. On a GPU, with real graphs."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftwire.errors import StartupError
from draftwire_engine.kernels.triton import attention
from tests.support.checkpoints import blurred, random_family, random_llama, save
from tests.support.engines import load, run, segment, step_by_step
from tests.support.gpu import ON_GPU, TRITON
from tests.support.workloads import assert_same_as_plain, mixed_requests

pytestmark = pytest.mark.usefixtures("two_splits")

SMALL_GRAPHS = TRITON | {"max_cudagraph_capture_size": 64}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A target and its draft. They are narrow for the interpreter, which pays for each tile."""
    narrow = {"hidden_size": 32, "intermediate_size": 16, "head_dim": 16, "num_hidden_layers": 1}
    sizes = {} if ON_GPU else narrow | {"num_attention_heads": 2, "num_key_value_heads": 1}
    models = random_llama(**sizes), blurred(random_llama(**sizes))
    return [save(model, tmp_path_factory.mktemp("pair")) for model in models]


@pytest.mark.parametrize("exact", [True, False])
def test_logits_agree_with_transformers(tiny, exact):
    prompt, engine = list(range(1, 9)), load(tiny, **TRITON | {"dtype": "float16"}, exact=exact)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
        expected = model(torch.tensor([prompt])).logits[0, -1]
    assert (run(engine, segment(engine, 0, 0, prompt))[0].cpu() - expected).abs().max() < 0.1
    assert engine.ops.exact == exact


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma4-small"])
def test_so_do_those_of_the_other_families(tmp_path, family):
    narrow = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 2}
    folder, prompt = save(random_family(family, **narrow), tmp_path, corpus=None), [5, 6, 7]
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = model(torch.tensor([prompt])).logits[0, -1]
    engine = load(folder, **TRITON | {"dtype": "float16"})
    assert (run(engine, segment(engine, 0, 0, prompt))[0].cpu() - expected).abs().max() < 0.1


def test_prefill_has_the_bits_of_plain_steps(tiny, monkeypatch):
    monkeypatch.setattr(attention, "_MIN_CHUNK_ROWS", 4)
    prompt, engine = list(range(200 if ON_GPU else 6)), load(tiny, **TRITON)
    [logits] = run(engine, segment(engine, 0, 0, prompt))
    assert torch.equal(logits, step_by_step(engine, prompt)[-1])


def test_speculation_gives_the_tokens_of_plain_eager_decoding(services, pair):
    plain = services.gateway(services.target(pair[0], **TRITON, enforce_eager=True))
    target = services.target(pair[0], **SMALL_GRAPHS)
    draft = services.draft(pair[1], **SMALL_GRAPHS)
    client = services.gateway(target, draft, num_speculative_tokens=7 if ON_GPU else 3)
    assert client.info().kernels.startswith("triton-")
    sizes = (
        {"longest_prompt": 200, "most_tokens": 100}
        if ON_GPU
        else {"longest_prompt": 5, "most_tokens": 9}
    )
    requests = mixed_requests(random.Random(5), 40 if ON_GPU else 2, **sizes)

    answers = assert_same_as_plain(client, plain, requests[:2])
    counts = [answer.finish.speculation for answer in answers]
    assert sum(each.accepted_draft_tokens for each in counts) > 0
    assert all(
        each.graph_rounds >= each.rounds - 1 if ON_GPU else not each.graph_rounds for each in counts
    )
    assert_same_as_plain(client, plain, requests[2:])


def test_options_and_rejection_sampling(services, pair):
    target = services.target(pair[0], **SMALL_GRAPHS)
    draft = services.draft(pair[0], dtype="bfloat16")
    options = {"max_tokens": 50 if ON_GPU else 5, "temperature": 1, "seed": 1, "logprobs": 2}
    options |= {"echo": True, "min_p": 0.05, "presence_penalty": 1, "regex": "(?s).*"}
    client = services.gateway(target, draft, num_speculative_tokens=3)
    assert_same_as_plain(client, services.gateway(target), [([3, 4], options)])

    client = services.gateway(target, draft, num_speculative_tokens=3, accept="rejection")
    answer = client.generate([3, 4], max_tokens=5, temperature=1, seed=1).wait()
    assert answer.finish.speculation.accepted_draft_tokens > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "cuda:99"}, "there is no cuda:99"),
        ({"dtype": "float32"}, "--dtype"),
    ],
)
def test_what_cannot_run_is_refused(tiny, options, cause):
    with pytest.raises(StartupError, match=cause):
        load(tiny, **TRITON | options)
