import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
)

from draftwire.tree import TokenTree
from draftwire_engine.batch_buffer import build_batch
from tests.support.checkpoints import (
    FAMILIES,
    SMOL,
    edit_json,
    edit_tensors,
    random_family,
    random_llama,
    save,
    to_pickle,
)
from tests.support.engines import BF16_KERNELS, F32_KERNELS, RUNNABLE, load, segment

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
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "gemma4": {
        "vision_config": TOWER | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8},
        "audio_config": TOWER,
    },
    "gemma4_unified": {
        "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4},
        "audio_config": {},
    },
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
    "yarn-mscale": ({"rope_parameters": YARN_ROPE | {"mscale": 2.0, "mscale_all_dim": 0.5}}, {}),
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
        batch = build_batch([segment(engine, 0, start, [root], chain)], engine.device)
        rows.append(engine.logits(batch))
        engine.keep_paths(batch, torch.tensor(chain.ancestor_masks()[-1:]))
    return torch.cat(rows)


def oracle_logits(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_small_checkpoints(tmp_path, variant):
    config, saving = VARIANTS[variant]
    assert_agrees(save(random_llama(**config), tmp_path, corpus=None, **saving))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"model_type": "mistral", "sliding_window": 20}),
        ("llama", {"hidden_activation": "gelu_pytorch_tanh", "final_logit_softcapping": 2.0}),
        ("llama", {"hidden_act": "gelu_new", "partial_rotary_factor": 1.0, "pretraining_tp": 2}),
        ("llama", {"sliding_window": 4096, "unsloth_fixed": True, "quantization_config": None}),
        ("llama", {"rope_scaling": YARN_ROPE, "original_max_position_embeddings": 32}),
        ("llama", {"max_position_embeddings": 64, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("qwen2", {"attention_bias": True}),
        ("gemma4-unified", {"final_logit_softcapping": 2.0, "partial_rotary_factor": 1.0}),
    ],
)
def test_a_config_means_what_it_does_to_transformers(tmp_path, family, changes):
    folder = save(
        random_llama() if family == "llama" else random_family(family), tmp_path, corpus=None
    )
    edit_json(tmp_path / "config.json", **changes)
    assert_agrees(folder)


@pytest.mark.parametrize("stored", ["a copy", "another matrix", "only lm_head"])
def test_a_tied_model_that_stores_its_lm_head(tmp_path, stored):
    folder = save(random_llama(tie_word_embeddings=True), tmp_path, corpus=None)
    embedding = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    tensors = {
        "lm_head.weight": embedding.flip(0) if stored == "another matrix" else embedding,
        "model.embed_tokens.weight": None if stored == "only lm_head" else embedding,
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(12),
    }
    edit_tensors(folder, tensors)
    assert_agrees(folder)


@pytest.mark.parametrize("newer", ["model.safetensors", "named.safetensors"])
def test_of_several_sets_of_weights_it_takes_the_one_that_transformers_does(tmp_path, newer):
    folder = to_pickle(save(random_llama(initializer_range=0.1), tmp_path, corpus=None))
    save(random_llama(initializer_range=0.15), tmp_path, corpus=None, max_shard_size="40KB")
    save(random_llama(), tmp_path / "new", corpus=None)
    (tmp_path / "new/model.safetensors").rename(tmp_path / newer)
    if newer != "model.safetensors":
        edit_json(tmp_path / "config.json", transformers_weights=newer)
    assert_agrees(folder)


@pytest.mark.parametrize(("shard_size", "is_zip"), [("40KB", True), ("1GB", False)])
def test_pickled_weights(tmp_path, shard_size, is_zip):
    save(random_llama(), tmp_path, corpus=None, max_shard_size=shard_size)
    assert_agrees(to_pickle(tmp_path, _use_new_zipfile_serialization=is_zip))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_other_families(tmp_path, family):
    assert_agrees(save(random_family(family), tmp_path, corpus=None))


@pytest.mark.parametrize(
    ("family", "whole"), [("gemma4-small", "gemma4"), ("gemma4-unified", "gemma4_unified")]
)
def test_the_text_model_of_a_multimodal_gemma(tmp_path, family, whole):
    text = random_family(family)
    config = AutoConfig.for_model(whole, text_config=text.config, **TOWERS[whole])
    model = AutoModelForCausalLM.from_config(config)
    assert any("vision" in name for name in model.state_dict())
    model.model.language_model.load_state_dict(text.model.state_dict())
    assert type(model).__name__.endswith("ForConditionalGeneration")
    assert_agrees(save(model, tmp_path, corpus=None))


@pytest.mark.parametrize("family", ["qwen3", "gemma4-small"])
def test_the_auxiliary_hidden_states_are_those_of_transformers(tmp_path, family):
    folder, token_ids = save(random_family(family), tmp_path, corpus=None), list(range(1, 20))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
    engine, aux_layers = load(folder, kernels=F32_KERNELS), (0, 1, len(expected) - 1)
    batch = build_batch([segment(engine, 0, 0, token_ids)], engine.device)
    for _ in range(2):  # The second pass replays the first one's calls.
        for layer, states in zip(aux_layers, engine.forward(batch, aux_layers)[1], strict=True):
            assert (states - expected[layer][0]).abs().max() < 0.01 * expected[layer].abs().max()


def assert_agrees(folder, oracle=AutoModelForCausalLM, near_ties=0):
    """In up to `near_ties` rows, the C kernels' f16 KV may turn the choice between two experts."""
    token_ids = list(range(1, 150))
    model = oracle.from_pretrained(folder, dtype=torch.float32)
    for kernels, tolerance in TOLERANCE.items():
        logits = logits_at_every_position(load(folder, kernels=kernels), token_ids)
        is_close = (logits - oracle_logits(model, token_ids)).abs().amax(1) < tolerance
        assert (~is_close).sum() <= (0 if kernels == "reference" else near_ties)


@pytest.fixture(scope="module")
def smol():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.mark.slow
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


@pytest.mark.slow
def test_int8_keeps_the_real_distribution(smol):
    text = "Tides rise and fall twice a day because the Moon pulls the near ocean hardest."
    token_ids = AutoTokenizer.from_pretrained(SMOL).encode(text)
    ours = logits_at_every_position(load(SMOL, quantization="int8", max_model_len=64), token_ids)
    expected = oracle_logits(smol, token_ids).log_softmax(1)
    divergence = (expected.exp() * (expected - ours.log_softmax(1))).sum(1).mean()
    assert 0 < divergence < 0.01


@pytest.mark.slow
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
