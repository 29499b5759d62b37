"""What vLLM's flags for the model change in a running server."""

import json
from dataclasses import replace

import httpx
import pytest
from transformers import AutoTokenizer

from draftwire.errors import StartupError
from draftwire.sampling import SamplingOptions
from draftwire.v1 import target_pb2
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from draftwire_target.startup.text_overrides import override_generation, read_chat_template
from tests.support.checkpoints import FAMILIES, random_llama, random_model, save

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def test_names_template_and_generation_config(services, tiny, plain, tmp_path):
    template = "{% for m in messages %}\r\n{{ m.content }} dog{% endfor %}"
    (tmp_path / "t.jinja").write_text(template, "utf-8-sig", newline="")
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 2}')
    flags = {
        "served_model_names": ["a", "b"],
        "chat_template": str(tmp_path / "t.jinja"),
        "generation_config": str(tmp_path),
        "override_generation_config": {"top_k": 9, "max_new_tokens": 12},
    }
    client = services.gateway(services.target(tiny, flags=flags))
    answer = client.generate([{"role": "user", "content": "fox"}], seed=1, max_tokens=50).wait()
    assert AutoTokenizer.from_pretrained(tiny).decode(answer.start.prompt_token_ids[:]) == "fox dog"
    expected = plain.generate("fox dog", seed=1, temperature=0.5, top_k=9, max_tokens=12).wait()
    assert answer.token_ids == expected.token_ids

    with httpx.Client(base_url=f"{client.url}/v1", trust_env=False) as http:
        assert [card["id"] for card in http.get("/models").json()["data"]] == ["a", "b"]
        assert http.post("/completions", json={"model": "b", "prompt": "x"}).json()["model"] == "a"
        assert http.post("/completions", json={"model": tiny, "prompt": "x"}).status_code == 404


def test_a_gateways_seed_repeats_the_seeds_that_it_draws(services, target):
    def seeds(seed):
        client = services.gateway(target, seed=seed)
        asked = None, None, 7
        return [client.generate("fox", max_tokens=1, seed=s).wait().start.seed for s in asked]

    first = seeds(0)
    assert first == seeds(0) != seeds(1)
    assert first[0] != first[1]
    assert first[2] == 7


@pytest.mark.parametrize(
    ("source", "overrides", "expected"),
    [
        ("auto", {}, (0.5, 20, 9)),
        ("auto", {"top_k": -1}, (0.5, 0, 9)),
        ("auto", {"max_new_tokens": None}, (0.5, 20, 0)),
        ("vllm", {}, (1.0, 0, 0)),
    ],
)
def test_generation_defaults(source, overrides, expected):
    sampling = SamplingOptions(0.5, top_k=20).to_proto()
    text = target_pb2.TextConfig(default_sampling=sampling, max_new_tokens=9)
    assert override_generation(text, source, overrides) == 0
    defaults = text.default_sampling
    assert (defaults.temperature, defaults.top_k, text.max_new_tokens) == expected


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("vllm", {"num_beams": 2}, "cannot apply num_beams"),
        ("auto", {"beams": 2}, "not beams"),
        ("vllm", {"top_p": 7}, "top_p"),
        ("nowhere", {}, "--generation-config nowhere"),
    ],
)
def test_bad_generation_settings_are_named(source, overrides, message):
    with pytest.raises(StartupError, match=message):
        override_generation(target_pb2.TextConfig(), source, overrides)


def test_a_mistyped_path_is_not_a_template():
    with pytest.raises(StartupError, match="No such file"):
        read_chat_template("tempalte.jinja")


@pytest.mark.parametrize("is_old_file", [False, True])
@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 5e5}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 5e5}),
        ({"rope_theta": 7e5}, {"rope_type": "linear", "factor": 2.0, "rope_theta": 7e5}),
    ],
)
def test_hf_overrides_of_rope_in_either_spelling(tmp_path, is_old_file, overrides, rope):
    def read(folder, **options):
        return read_family(open_checkpoint(str(folder), EngineOptions(**options))).config

    linear = {"rope_type": "linear", "factor": 2.0}
    random_llama(rope_parameters=linear | {"rope_theta": 5e5}).save_pretrained(tmp_path)
    if is_old_file:
        fields = json.loads((path := tmp_path / "config.json").read_text())
        del fields["rope_parameters"]
        path.write_text(json.dumps(fields | {"rope_scaling": linear, "rope_theta": 5e5}))
    random_llama(rope_parameters=dict(rope)).save_pretrained(tmp_path / "expected")
    assert read(tmp_path, hf_overrides=overrides) == read(tmp_path / "expected")


@pytest.mark.parametrize("name", FAMILIES)
def test_hf_overrides_change_only_what_they_name(tmp_path, name):
    random_model(**FAMILIES[name]).save_pretrained(tmp_path)
    before = read_family(open_checkpoint(str(tmp_path))).config
    key = "layer_norm_epsilon" if "nemotron" in name else "rms_norm_eps"
    options = EngineOptions(hf_overrides={key: 0.5})
    after = read_family(open_checkpoint(str(tmp_path), options)).config
    assert after == replace(before, norm_epsilon=0.5)


def test_hf_overrides_give_the_model_that_was_saved_with_them(services, tiny, plain, tmp_path):
    overridden = services.gateway(services.target(tiny, hf_overrides={"rms_norm_eps": 0.5}))
    saved = services.gateway(services.target(save(random_llama(rms_norm_eps=0.5), tmp_path)))
    ours, theirs, before = (
        each.generate("fox", max_tokens=20).wait().token_ids for each in (overridden, saved, plain)
    )
    assert ours == theirs != before
