import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
)

from draftwire.tree import TokenTree
from draftwire_engine.batch import build_batch
from tests.support.checkpoints import FAMILIES, SMOL, random_family, random_llama, save
from tests.support.engines import BF16_KERNELS, F32_KERNELS, RUNNABLE, load, run, segment

# The C kernels keep KV in f16; the reference ops keep everything in f32.
TOLERANCE = {F32_KERNELS: 0.05, "reference": 1e-3}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 2.0,
    "original_max_position_embeddings": 256,
}
VARIANTS = {
    "untied": ({}, {}),
    "tied": ({"tie_word_embeddings": True}, {}),
    "sharded": ({}, {"max_shard_size": "40KB"}),
    "ungrouped": ({"num_key_value_heads": 6}, {}),
    "f16": ({}, {"dtype": torch.float16}),
    "f32": ({}, {"dtype": torch.float32}),
    "llama3-rope": ({"rope_parameters": LLAMA3_ROPE}, {}),
    "yarn-rope": ({"rope_parameters": YARN_ROPE}, {}),
    "linear-rope": (
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 9, "factor": 4.0}},
        {},
    ),
}


def logits_at_every_position(engine, token_ids):
    rows = []
    for start in range(0, len(token_ids), 50):
        root, *rest = token_ids[start : start + 50]
        chain = TokenTree.chain(rest, [1] * len(rest))
        rows.append(run(engine, segment(engine, 0, start, [root], chain)))
    return torch.cat(rows)


def oracle_logits(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_small_checkpoints(tmp_path, variant):
    config, saving = VARIANTS[variant]
    assert_agrees(save(random_llama(**config), tmp_path, corpus=None, **saving))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_other_families(tmp_path, family):
    assert_agrees(save(random_family(family), tmp_path, corpus=None))


@pytest.mark.parametrize(
    ("family", "whole"), [("gemma4-small", "gemma4"), ("gemma4-unified", "gemma4_unified")]
)
def test_the_text_model_of_a_multimodal_gemma(tmp_path, family, whole):
    text = random_family(family)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(whole, text_config=text.config))
    model.model.language_model.load_state_dict(text.model.state_dict())
    assert type(model).__name__.endswith("ForConditionalGeneration")
    assert_agrees(save(model, tmp_path, corpus=None))


@pytest.mark.parametrize("family", ["qwen3", "gemma4-small"])
def test_the_taps_are_the_hidden_states_of_transformers(tmp_path, family):
    folder, token_ids = save(random_family(family), tmp_path, corpus=None), list(range(1, 20))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
    engine, aux_layers = load(folder, kernels=F32_KERNELS), (0, 1, len(expected) - 1)
    batch = build_batch([segment(engine, 0, 0, token_ids)], engine.device)
    for _ in range(2):  # The second pass replays the first one's calls.
        for layer, states in zip(aux_layers, engine.forward(batch, aux_layers)[1], strict=True):
            assert (states - expected[layer][0]).abs().max() < 0.01 * expected[layer].abs().max()


def assert_agrees(folder):
    token_ids = list(range(1, 150))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for kernels, tolerance in TOLERANCE.items():
        logits = logits_at_every_position(load(folder, kernels=kernels), token_ids)
        assert (logits - oracle_logits(model, token_ids)).abs().max() < tolerance


@pytest.fixture(scope="module")
def smol():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.mark.parametrize("kernels", TOLERANCE)
def test_real_logits(smol, kernels):
    text = "Tides rise and fall twice a day because the Moon pulls the near ocean hardest. " * 8
    token_ids = AutoTokenizer.from_pretrained(SMOL).encode(text)
    logits = logits_at_every_position(load(SMOL, kernels=kernels, max_model_len=256), token_ids)
    assert (logits - oracle_logits(smol, token_ids)).abs().max() < TOLERANCE[kernels]


@pytest.mark.parametrize("kernels", [name for name in BF16_KERNELS if name in RUNNABLE])
def test_bf16_activations_cost_less_than_they_do_in_transformers(kernels, smol):
    text = "Tides rise and fall twice a day because the Moon pulls the near ocean hardest. " * 4
    token_ids = AutoTokenizer.from_pretrained(SMOL).encode(text)
    ours = logits_at_every_position(load(SMOL, kernels=kernels, max_model_len=256), token_ids)
    theirs = oracle_logits(AutoModelForCausalLM.from_pretrained(SMOL, dtype="bfloat16"), token_ids)
    expected = oracle_logits(smol, token_ids)
    assert (ours - expected).abs().max() < (theirs - expected).abs().max() / 2


def test_int8_keeps_the_real_distribution(smol):
    text = "Tides rise and fall twice a day because the Moon pulls the near ocean hardest."
    token_ids = AutoTokenizer.from_pretrained(SMOL).encode(text)
    ours = logits_at_every_position(load(SMOL, quantization="int8", max_model_len=64), token_ids)
    expected = oracle_logits(smol, token_ids).log_softmax(1)
    divergence = (expected.exp() * (expected - ours.log_softmax(1))).sum(1).mean()
    assert 0 < divergence < 0.01


def test_real_greedy_text_through_the_services_differs_only_at_near_ties(smol, services):
    target = services.target(SMOL, kernels=F32_KERNELS, max_model_len=256)
    client = services.gateway(target, services.draft("ngram"))
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    for question in ("Explain how a hash table works.", "Écris un poème sur 🌊.", "What is 7 * 8?"):
        messages = [{"role": "user", "content": question}]
        answer = client.generate(messages, max_tokens=48).wait()
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert list(answer.start.prompt_token_ids) == prompt
        assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)

        logits = oracle_logits(smol, prompt + answer.token_ids)[len(prompt) - 1 : -1]
        ours = logits[range(len(logits)), answer.token_ids]
        assert (logits.amax(1) - ours).max() < 2 * TOLERANCE[F32_KERNELS]
