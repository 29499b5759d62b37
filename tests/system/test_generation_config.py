"""A checkpoint's generation config gives the tokens that it gives in transformers."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from draftwire.errors import DraftwireError, StartupError
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.checkpoint.text_config import read_text_config
from draftwire_target.startup import generation_rules
from draftwire_target.startup.text_overrides import override_generation
from tests.support.checkpoints import EOS
from tests.support.engines import F32_KERNELS
from tests.support.workloads import assert_same_as_plain

PROMPT, LENGTH = [9, 8, 7, 9], 30
# They bound how much is generated, go with a setting that is refused, or change no token.
OTHER_SETTINGS = """
    max_length max_new_tokens max_time num_return_sequences
    do_sample temperature top_k top_p min_p repetition_penalty eos_token_id
    early_stopping length_penalty diversity_penalty num_beam_groups low_memory
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
    assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size
    assistant_early_exit assistant_lookbehind target_lookbehind assistant_ensemble_weight
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile
    continuous_batching_config prefill_chunk_size renormalize_logits remove_invalid_values
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    pad_token_id bos_token_id decoder_start_token_id transformers_version
"""


@pytest.fixture(scope="module")
def reference(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tiny)

    def generate(**settings):
        options = {"max_new_tokens": LENGTH, "tokenizer": tokenizer, **settings}
        return model.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()

    return generate


@pytest.fixture
def checkpoint(tiny, tmp_path):
    def with_settings(settings, name="generation_config.json"):
        shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
        fields = json.loads((tmp_path / name).read_text())
        (tmp_path / "generation_config.json").unlink()
        (tmp_path / name).write_text(json.dumps(fields | settings))
        return str(tmp_path)

    return with_settings


def test_bans_biases_and_ends_are_those_of_transformers(
    services, self_draft, checkpoint, reference
):
    # Each setting is aimed at the answer that the ones before it give, so each changes it.
    settings = {}
    for name, aim in {
        "begin_suppress_tokens": lambda ids: ids[:1],
        "suppress_tokens": lambda ids: [ids[1], 9999],
        "bad_words_ids": lambda ids: [ids[2:3], [PROMPT[-1], *ids[:2]], [EOS]],
        "sequence_bias": lambda ids: [[[*ids[1:3], 9], 50.0], [[ids[2], 9, 8], 50.0]],
        "no_repeat_ngram_size": lambda ids: 2,
    }.items():
        before = reference(**settings)
        settings[name] = aim(before)
        assert reference(**settings) != before, name
    settings["sequence_bias"].append([[EOS], 90.0])
    settings["min_new_tokens"] = 10
    expected = reference(**settings)
    assert expected.index(EOS) == 10

    target = services.target(checkpoint(settings), kernels=F32_KERNELS)
    plain = services.gateway(target)
    drafted = services.gateway(target, self_draft, num_speculative_tokens=6)
    batch = [(PROMPT, {"max_tokens": LENGTH}), (PROMPT, {"min_tokens": 2})]
    answer, short = assert_same_as_plain(drafted, plain, batch)
    assert answer.token_ids == expected
    assert answer.finish.speculation.rounds < 7  # The drafter applies them too.
    assert short.token_ids == [*expected[:2], EOS]

    # The draft sees the dead end within a tree, and plain decoding at a root.
    for client in (plain, drafted):
        assert client.generate(PROMPT, regex="a{9}", max_tokens=2).wait().text == "aa"
        neighbour = client.generate(PROMPT, max_tokens=LENGTH)
        with pytest.raises(
            DraftwireError, match=r"cannot go on: at position 6.*every token.*grammar.*no_repeat"
        ):
            client.generate(PROMPT, regex="a{9}").wait()
        assert neighbour.wait().token_ids == expected


def test_stop_strings_end_an_answer_where_transformers_does(services, checkpoint, reference, tiny):
    tokenizer, free = AutoTokenizer.from_pretrained(tiny), reference()
    stop = next(text for token in free[5:] if (text := tokenizer.decode(token)).isalpha())
    client = services.gateway(
        services.target(checkpoint({"stop_strings": stop}), kernels=F32_KERNELS)
    )
    answer = client.generate(PROMPT, max_tokens=LENGTH, stop="never").wait()
    assert answer.token_ids == reference(stop_strings=stop) != free
    assert (answer.text, answer.finish.stop_string) == (tokenizer.decode(free).split(stop)[0], "")
    assert client.generate(PROMPT, max_tokens=LENGTH, ignore_eos=True).wait().token_ids == free
    assert client.generate(PROMPT, regex=f"{stop}!").wait().text == f"{stop}!"


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize(
    "settings", [{"num_beams": 2}, {"do_sample": True, "typical_p": 0.5}, {"penalty_alpha": 0.6}]
)
def test_a_setting_that_cannot_be_applied_is_refused_until_it_is_overridden(
    checkpoint, settings, file
):
    name = list(settings)[-1]
    text = read_text_config(open_checkpoint(checkpoint(settings | {"min_length": 7}, file)), None)
    with pytest.raises(StartupError, match=f"""cannot apply {name}.*'{{"{name}": null}}'"""):
        override_generation(text, "auto", {})
    override_generation(text, "auto", {name: None})
    assert text.min_length == 7
    override_generation(text, "vllm", {})
    assert text.min_length == 0


def test_every_setting_of_transformers_is_accounted_for():
    known = {*generation_rules.APPLIED, *generation_rules.UNSUPPORTED, *OTHER_SETTINGS.split()}
    assert {name for name in GenerationConfig().to_dict() if name[0] != "_"} <= known
