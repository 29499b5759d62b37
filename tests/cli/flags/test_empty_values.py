"""A secret that failed to arrive never leaves a server open."""

import click
import pytest

from draftwire_cli.main import main

GUARDS = "api-key ssl-certfile ssl-keyfile mtls-certfile mtls-keyfile mtls-ca-certs"


def parse(*words):
    return main.commands["gateway"].make_context("gateway", ["--target-address=a:1", *words]).params


@pytest.fixture
def config(tmp_path):
    def config(text):
        (tmp_path / "config.yaml").write_text(text)
        return f"--config={tmp_path / 'config.yaml'}"

    return config


@pytest.mark.parametrize("name", [*GUARDS.split(), "config", "allowed-methods"])
def test_an_empty_flag_or_variable_is_refused(name, monkeypatch):
    for words in ([f"--{name}="], [f"--{name}", " "], [f"--{name}", "--no-overlap"]):
        with pytest.raises(click.UsageError, match=r"empty or missing|cannot read"):
            parse(*words)
    for blank in ("", " ", "\r\n"):
        monkeypatch.setenv(f"DRAFTWIRE_{name.upper().replace('-', '_')}", blank)
        with pytest.raises(click.UsageError, match=r"set but blank|cannot read"):
            parse()


@pytest.mark.parametrize("name", GUARDS.split())
def test_an_empty_value_in_a_config_is_refused(name, config):
    for value in ("", "#s3cret", "''", "~", "null", "[]", "{}", "\n  -", "' '", "&s3cret"):
        with pytest.raises(click.BadParameter) as error:
            parse(config(f"{name}: {value}\n"))
        assert f"--{name}" in error.value.format_message()


@pytest.mark.parametrize("keys", ["[null]", "[a, ~]", "\n  - a\n  - Null", "\n  - a\n  - #b"])
def test_a_null_among_keys_is_not_a_key(keys, config):
    with pytest.raises(click.BadParameter):
        parse(config(f"api-key: {keys}\n"))
    assert parse(config("api-key: ['null', 0123]"))["api_keys"] == ("null", "0123")


def test_a_key_from_elsewhere_overrides_an_empty_one(config, monkeypatch):
    assert parse(config("api-key:"), "--api-key=a")["api_keys"] == ("a",)
    monkeypatch.setenv("DRAFTWIRE_API_KEY", "")
    assert parse(config("api-key: '#b'"))["api_keys"] == ("#b",)


def test_a_second_config_cannot_drop_the_first_ones_key(config):
    with pytest.raises(click.UsageError, match="give --config only once"):
        parse(config("api-key: a"), "--config=other.yaml")


def test_an_empty_host_does_not_mean_every_interface():
    with pytest.raises(click.BadParameter, match="it is empty"):
        parse("--host=")


@pytest.mark.parametrize("key", ["@s3cret", "*s3cret", "!s3cret", "'s3cret", "s3cret: x"])
def test_a_key_that_is_not_yaml_stays_out_of_the_error(key, config):
    with pytest.raises(click.UsageError, match="not valid YAML at line 2") as error:
        parse(config(f"port: 1\napi-key: {key}"))
    assert "s3cret" not in error.value.format_message()


def test_vllms_variable_keeps_a_server_closed(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a")
    assert (parse()["api_keys"], parse("--api-key=b")["api_keys"]) == (("a",), ("b",))
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(click.UsageError, match="VLLM_API_KEY is set"):
        parse()
