"""Adapters on the command line, in `LLM` and in place of a model."""

import json

import click
import pytest

from draftwire import LLM
from draftwire.lora_modules import LoraModule
from draftwire_cli import llm
from draftwire_cli.launch.adapters import with_base
from draftwire_cli.main import main
from draftwire_engine.checkpoint import hub
from tests.support.adapters import PROMPT, save_adapter
from tests.support.checkpoints import edit_json, random_llama


def parse(*words):
    return main.commands["serve"].make_context("serve", list(words)).params


def test_lora_modules_take_both_of_vllms_forms(tmp_path):
    described = json.dumps({"name": "b", "path": "/b", "base_model_name": "model"})
    expected = (LoraModule("a", "/x=y"), LoraModule("b", "/b"))
    assert parse("model", "--lora-modules", "a=/x=y", described)["lora_modules"] == expected
    (config := tmp_path / "flags.yaml").write_text(f"lora-modules:\n- a=/x=y\n- {described}")
    assert parse("model", "--config", str(config))["lora_modules"] == expected
    assert llm._parse({"lora_modules": {"a": "/x=y", "b": "/b"}})["lora_modules"] == expected
    for bad in ("a", "=/a", '{"name": "a"}', '{"name": 1, "path": "/a"}', "{"):
        with pytest.raises(click.UsageError, match=r"NAME=PATH|printable"):
            parse("model", "--lora-modules", bad)


def test_an_adapter_on_the_hub_brings_its_chat_template(tmp_path, monkeypatch):
    snapshot = (repository := tmp_path / "models--org--adapter") / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with hub.offline():
        assert with_base(parse("org/adapter"))["chat_template"] is None
        (template := snapshot / "chat_template.jinja").write_text("{{ messages }}")
        assert with_base(parse("org/adapter"))["chat_template"] == str(template)


@pytest.mark.slow
def test_an_adapter_finds_its_base(tiny, tmp_path):
    model = random_llama().bfloat16()
    saved = [save_adapter(model, tmp_path / str(seed), seed=seed, r=20) for seed in (1, 2)]
    edit_json(tmp_path / "1/adapter_config.json", base_model_name_or_path=tiny)
    with LLM(saved[0][0], draft="none", allowed_weights_path=tmp_path) as served:
        served.load_lora_adapter("next", saved[1][0])
        for name, (_, logprobs) in zip((None, "next"), saved, strict=True):
            options = {"model": name, "max_tokens": 1, "temperature": 0, "logprobs": 0}
            [answer] = served.generate(PROMPT, progress=False, **options)
            token = answer.logprobs[0].token
            assert token.logprob == pytest.approx(float(logprobs[-1, token.token_id]), abs=0.2)
            assert answer.start.model == (name or saved[0][0])
