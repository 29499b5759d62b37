"""Command lines as vLLM's documentation writes them, parsed without starting anything."""

import shlex

import click
import pytest

from draftwire_cli.launch.child import _words
from draftwire_cli.launch.cluster import divide_flags
from draftwire_cli.main import main

CONFIG = """\
model: some/model
port: 6379
tensor_parallel_size: 2
max-model-len: 32k
enforce-eager: true
enable-prefix-caching: false
disable-log-requests: true
served-model-name: [1.10, b]
api-key: 0123
allowed-origins: ["http://a"]
revision:
speculative-config:
  method: eagle3
  model: some/head
"""


def parse(line, command="serve"):
    words = shlex.split(line) if isinstance(line, str) else line
    return main.commands[command].make_context(command, words, click.Context(main)).params


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m -tp 2 --dtype half", {"tensor_parallel_size": 2, "dtype": "float16"}),
        ("m -tp=2 --dtype=float", {"tensor_parallel_size": 2, "dtype": "float32"}),
        ("m --max-model-len 32k", {"max_model_len": 32_000}),
        ("m --max_model_len=32K", {"max_model_len": 32_768}),
        ("m --max-model-len 25.6k", {"max_model_len": 25_600}),
        ("m --max-model-len -1", {"max_model_len": None}),
        ("m --kv-cache-memory-bytes 2G", {"kv_cache_memory_bytes": 2**31}),
        ("--model a_b --log-level DEBUG", {"model": "a_b", "log_level": "debug"}),
        ("m --served-model-name a b --seed 0", {"served_model_names": ("a", "b"), "seed": 0}),
        ("--served-model-name a m", {"served_model_names": ("a",), "model": "m"}),
        ("--api-key a b --model m", {"api_keys": ("a", "b"), "model": "m"}),
        ("m --api-key --a_b", {"api_keys": ("--a_b",)}),
        ("m --enforce-eager --no-enforce-eager", {"enforce_eager": False}),
        ("m --reasoning-parser none", {"reasoning_parser": "none"}),
        (
            "m --default-chat-template-kwargs.enable_thinking false",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("m --disable-log-requests", {"enable_log_requests": False}),
        (
            "m --hf-overrides.a.b 1 --hf-overrides.c_d=x",
            {"hf_overrides": {"a": {"b": 1}, "c_d": "x"}},
        ),
        (
            """m --speculative-config '{"model": "d", "num_speculative_tokens": 5}'""",
            {"draft": "d", "num_speculative_tokens": 5},
        ),
        ("m -sc.model d -sc.revision v", {"draft_revision": "v"}),
        ("m -sc.method ngram -sc.prompt_lookup_max 4", {"draft": "ngram"}),
        ("m -sc.method mtp", {"draft": "mtp"}),
        ("m -sc.method qwen3_next_mtp -sc.model m", {"draft": "mtp"}),
        ("m -sc.method mtp -sc.model assistant", {"draft": "assistant"}),
    ],
)
def test_vllms_spellings(line, expected):
    values = parse(line)
    assert {name: values[name] for name in expected} == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-chunked-prefill --enable_prompt_tokens_details --no-enable-sleep-mode -ep",
        "--disable-custom-all-reduce",
        "-pp 1 --data-parallel-size=1 --swap-space 0.0 --kv-cache-dtype auto --tokenizer m",
        "--scheduling-policy priority --runner generate --max-log-len 100 --block-size 32",
        """--limit-mm-per-prompt '{"image": 0}' --structured-outputs-config.backend guidance""",
        "--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 0 --language-model-only",
    ],
)
def test_a_flag_that_asks_for_what_is_done_anyway_is_accepted(flags):
    assert parse(f"{flags} m") == parse("m")


def test_a_config_file_may_ask_for_what_is_done_anyway(tmp_path):
    text = "enable-chunked-prefill: true\nenable_sleep_mode: False\npipeline-parallel-size: 1"
    (path := tmp_path / "c.yaml").write_text(text)
    assert parse(f"m --config {path}") == parse("m")
    path.write_text("enable-chunked-prefill: false")
    with pytest.raises(click.UsageError, match="always chunked"):
        parse(f"m --config {path}")


def test_the_prompt_of_run_is_not_taken_for_a_name_or_a_flag():
    assert parse("m --served-model-name a hello", "run")["prompt"] == "hello"
    assert parse("m -- --a_b", "run")["prompt"] == "--a_b"


def test_a_name_in_the_environment_may_have_spaces(monkeypatch):
    monkeypatch.setenv("DRAFTWIRE_SERVED_MODEL_NAME", "my model")
    assert parse("m")["served_model_names"] == ("my model",)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --max-cpu-loras 4 --swap-space 4", "(?s)host memory.*Nothing is offloaded"),
        ("m --no-enable-chunked-prefill", "always chunked"),
        ("m --kv-cache-dtype fp8", "not quantized"),
        ("m --tokenizer other", "read from MODEL"),
        ("m --limit-mm-per-prompt.image 1", "Only text"),
        ("m -dp 2", "-dp: start a `draftwire target` for each replica"),
        ("m --max-model-lem 2", "did you mean --max-model-len"),
        ("m --enable-sleep-mode", "--enable-sleep-mode: if it is one of vLLM's, leave it out"),
        ("m --target-timeout 1", "a flag of `draftwire gateway`"),
        ("m --max-model-len 1.5K", "not a valid integer"),
        ("m --default-chat-template-kwargs.messages 1", "cannot be named messages"),
        ("m --hf-overrides [1]", "not a JSON object"),
        ("m --allowed-origins *", "not a JSON list"),
        ("m -sc.method medusa", "'medusa' is not built"),
        ("m -sc.method eagle3", "needs a model"),
        ("m -sc.method mimo_mtp", "'mimo_mtp' is not built"),
        ("m -sc.model d -sc.moe_backend x", "leave out moe_backend"),
        ("m -sc.model d -sc.num_speculative_tokens 99", "not in the range"),
        ("m -sc.model d --draft e", "disagrees with --draft"),
        ("m --config missing.yaml", "cannot read missing.yaml"),
        ("m --port", "requires an argument"),
    ],
)
def test_a_refusal_says_what_to_do(line, message):
    with pytest.raises(click.UsageError, match=message):
        parse(line)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_way_to_the_command_line(tmp_path, encoding):
    (path := tmp_path / "c.yaml").write_text(CONFIG, encoding, newline="\r\n")
    same = """some/model --port 6379 -tp 2 --max-model-len 32000 --enforce-eager --api-key 0123
        --no-enable-prefix-caching --no-enable-log-requests --served-model-name 1.10 b
        --allowed-origins '["http://a"]' -sc.method eagle3 -sc.model some/head"""
    assert parse(f"--config {path}") == parse(same)
    over = parse(f"other --config {path} --port 1 --served-model-name c --no-enforce-eager")
    assert (over["model"], over["port"], over["served_model_names"]) == ("other", 1, ("c",))
    assert not over["enforce_eager"]


def test_a_config_file_gets_the_same_advice(tmp_path):
    (path := tmp_path / "c.yaml").write_text("swap_space: 4")
    with pytest.raises(click.UsageError, match="--swap-space: leave it out"):
        parse(f"m --config {path}")


def test_each_service_of_serve_gets_its_flags_back():
    values, for_draft = divide_flags(
        parse(
            """m --served-model-name a b --hf-overrides.x 1 --chat-template '{{ a }}' --seed 0
            --allowed-origins '["http://a"]' --reasoning-parser auto --disable-log-requests
            --log-level error"""
        )
    )
    for name, given, argument in [
        ("target", values, "m"),
        ("draft", values | for_draft, "ngram"),
        ("gateway", values, "--target-address=a:1"),
    ]:
        options = [each for each in main.commands[name].params if isinstance(each, click.Option)]
        words = [word for each in options for word in _words(each, given.get(each.name))]
        received = parse([*words, argument], name)
        shared = received.keys() & given.keys() - {"port"}
        assert {key: received[key] for key in shared} == {key: given[key] for key in shared}
    assert (for_draft["hf_overrides"], for_draft["target_hf_overrides"]) == (None, {"x": 1})
