"""A draft that `auto` chose never costs the start."""

import pytest

from draftwire import Client
from draftwire.errors import StartupError
from draftwire_cli.launch.cluster import Cluster
from draftwire_cli.main import main
from draftwire_draft import auto


def parse(*words):
    serve = main.commands["serve"]
    return serve.make_context("serve", [*words, "--port=0", "--grpc-port=0"]).params


@pytest.mark.slow
def test_the_target_serves_on_when_the_chosen_draft_fails(plain, tiny, tmp_path, caplog, capfd):
    (tmp_path / "config.json").write_text("damaged")
    values = parse(tiny)
    cluster = Cluster(values, restart_workers=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(auto, "choose_draft", lambda *_: auto.Choice(str(tmp_path)))
        cluster.start()
    try:
        with Client(cluster.address) as client:
            info, answer = client.info(), client.generate("fox", max_tokens=9).wait()
    finally:
        cluster.stop()
    assert answer.token_ids == plain.generate("fox", max_tokens=9).wait().token_ids
    assert caplog.text.count(f"drafting with ngram, and not with {tmp_path}: cannot read") == 1
    start = f"serving {tiny}, drafter: ngram, kernels: {info.kernels}, context: "
    assert capfd.readouterr().err.count(f"{start}{info.max_model_len:,} tokens, KV cache: ") == 1


@pytest.mark.slow
def test_a_target_that_lacks_memory_is_tried_again_without_the_draft(tiny, monkeypatch, caplog):
    monkeypatch.setattr(auto, "choose_draft", lambda *_: auto.Choice(tiny))
    values = parse(tiny, f"--kv-cache-memory-bytes={10**15}")
    with pytest.raises(StartupError, match="not enough memory"):
        Cluster(values).start()
    assert caplog.text.count(f"not with {tiny}: not enough memory") == 1


def test_a_draft_that_cannot_share_the_gpu_is_never_started(tiny, monkeypatch, caplog):
    def refuse(*_):
        raise StartupError("not enough memory")

    def stop_at_the_first(child, _argument, values):
        raise RuntimeError(child.name, values["draft"], values["gpu_memory_utilization"])

    monkeypatch.setattr(auto, "choose_draft", lambda *_: auto.Choice(tiny))
    monkeypatch.setattr("draftwire_cli.launch.cluster.measure_draft_share", refuse)
    monkeypatch.setattr("draftwire_cli.launch.cluster.Child.send_flags", stop_at_the_first)
    values = parse(tiny)
    with pytest.raises(RuntimeError) as stopped:
        Cluster(values).start()
    assert stopped.value.args == ("target", "ngram", 0.9)
    assert f"drafting with ngram, and not with {tiny}: not enough memory" in caplog.text
