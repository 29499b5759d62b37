import click
import pytest
from click.testing import CliRunner

from draftwire_cli.launch import cluster
from draftwire_cli.launch.cluster import choose_drafter, divide_flags
from draftwire_cli.main import main


def test_every_flag_has_its_twin_in_the_environment():
    for command in main.commands.values():
        for option in (each for each in command.params if isinstance(each, click.Option)):
            assert option.envvar == "DRAFTWIRE" + option.opts[0][1:].replace("-", "_").upper()


def test_serve_has_every_flag_of_the_services_that_it_starts():
    def names(*commands):
        options = (each for name in commands for each in main.commands[name].params)
        return {each.name for each in options if isinstance(each, click.Option)}

    chosen_by_serve = {"target_addresses", "draft_addresses", "target_timeout"}
    chosen_by_serve |= {"target_model", "target_revision", "target_hf_overrides", "revision_file"}
    between_machines = {"mtls_certfile", "mtls_keyfile", "mtls_ca_certs"}
    missing = names("target", "draft", "gateway") - names("serve")
    assert missing == chosen_by_serve | between_machines


@pytest.mark.parametrize(
    "flag", ["--device=gpu", "--device=cuda:-1", "--simulate-acceptance=0.5", "--draft-timeout=nan"]
)
def test_a_bad_value_is_refused_by_name(flag):
    result = CliRunner().invoke(main, ["serve", "model", flag])
    assert result.exit_code == 2
    assert flag.partition("=")[0] in result.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["serve", "model", "--draft-revision=v1"],
        ["serve", "model", "--draft=mtp", "--draft-revision=v1"],
        ["draft", "ngram", "--revision=v1"],
        ["draft", "head", "--target-revision=v1"],
    ],
)
def test_a_revision_of_no_model_is_refused(words):
    result = CliRunner().invoke(main, words)
    assert result.exit_code == 2
    assert f"{words[-1].partition('=')[0]} needs a model" in result.stderr


@pytest.mark.parametrize(
    ("flags", "target", "draft"),
    [
        ([], 0.9, 0.9),
        (["--load-format=dummy", "--hf-overrides.mtp_num_hidden_layers=1"], 0.85, 0.05),
        (
            [
                "--load-format=dummy",
                "--hf-overrides.mtp_num_hidden_layers=1",
                "--share-recycled-tokens",
            ],
            0.85,
            0.05,
        ),
        (["--draft=small"], 0.85, 0.05),
        (
            ["--draft=small", "--draft-device=cuda:0", "--draft-gpu-memory-utilization=0.1"],
            0.8,
            0.1,
        ),
        (["--draft=small", "--draft-device=cuda:1"], 0.9, 0.9),
        (["--draft=small", "--draft-device=cuda:1", "--tensor-parallel-size=2"], 0.85, 0.05),
        (["--draft=small", "--draft-device=cuda:2", "--tensor-parallel-size=2"], 0.9, 0.9),
    ],
)
def test_workers_on_one_gpu_divide_its_memory(tmp_path, monkeypatch, flags, target, draft):
    (tmp_path / "config.json").write_text("{}")
    values = main.commands["serve"].make_context("serve", [str(tmp_path), *flags]).params
    monkeypatch.setattr(cluster, "measure_draft_share", lambda *_: 0.05)
    values = cluster._with_draft_share(choose_drafter(values))
    shares = [each["gpu_memory_utilization"] for each in divide_flags(values)]
    assert shares == pytest.approx([target, draft])
