"""`run-batch`, over HTTP to services in this process."""

import errno
import json
import os
import shutil
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner
from openai.types.chat import ChatCompletion

from draftwire_cli.batch.requests import read_batch
from draftwire_cli.main import main
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edit_json, random_llama

# What `draftwire run-batch tiny -i requests.jsonl -o results.jsonl` wrote in release 0.1.0.
VERSION_1 = Path(__file__).with_name("batch_v1")


def request(name, text="fox", **fields):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 8, "temperature": 1}
    line = {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(line | fields, ensure_ascii=False).encode()


def texts(rows):
    return [row["response"]["body"]["choices"][0]["message"]["content"] for row in rows]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def model(tiny, tmp_path):
    """A copy to edit. The services go on serving the original."""
    return Path(shutil.copytree(tiny, tmp_path / "tiny"))


@pytest.fixture
def while_loading():
    return []


@pytest.fixture
def run(monkeypatch, speculative, model, tmp_path, output, while_loading):
    @contextmanager
    def cluster(*_):
        while while_loading:
            while_loading.pop()()
        yield speculative

    monkeypatch.setattr("draftwire_cli.batch.run.Cluster", cluster)
    monkeypatch.chdir(tmp_path)

    def run(lines, *flags, status=0):
        (path := tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
        words = ["run-batch", "-i", path, "-o", output, "--model", "tiny", *flags]
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return [] if status else read(output), result.stderr

    return run


@pytest.fixture
def refused(run, output):
    """Returns the message of a run that must fail and leave the output as it was."""

    def refused(lines, *flags):
        before = output.read_bytes()
        _, log = run(lines, *flags, status=1)
        assert output.read_bytes() == before
        return log

    return refused


def read(path):
    return list(map(json.loads, path.read_text().splitlines()))


def change_a_weight(folder):
    stored = bytearray((path := folder / "model.safetensors").read_bytes())
    stored[-2] ^= 1
    path.write_bytes(stored)


def test_a_bad_line_fails_alone(run):
    bad = {
        b'{"custom_id": "cut': "line 2: it is not one JSON object",
        b"[1]": "custom_id is a string",
        request("latin", "é").decode().encode("latin-1"): "not UTF-8",
        request("a"): "line 1 has the same custom_id",
        request("get", method="GET"): "method must be POST",
        request("embed", url="/v1/embeddings"): "url must be one of",
        request("streams", body={"stream": True}): "cannot stream",
    }
    cold = request("cold", url="/v1/completions", body={"prompt": "fox", "temperature": -1})
    (first, *failed, too_cold, last), log = run([request("a"), *bad, cold, request("z")])
    for row, cause in zip(failed, bad.values(), strict=True):
        assert row["response"] is None
        assert cause in row["error"]["message"]
    assert (too_cold["custom_id"], too_cold["response"]["status_code"]) == ("cold", 400)
    assert "2 answered, 0 already done, 8 failed" in log
    assert ChatCompletion.model_validate(last["response"]["body"]).usage.completion_tokens == 8
    assert texts([first]) != texts([last])


@pytest.mark.parametrize("kept", [3, 100, -2])
def test_a_rerun_after_a_kill_within_a_line_does_only_the_rest(run, output, kept):
    lines = [request(name) for name in "abcd"]
    whole, _ = run(lines)
    written = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(written[2] + written[0] + written[1][:kept])
    again, log = run(lines)
    assert "2 answered, 2 already done" in log
    assert (again[0], again[2]) == (whole[0], whole[2])  # A new answer would have a new id.
    assert texts(again) == texts(whole)


def test_a_changed_request_or_flag_is_answered_again(run):
    run([request("a"), request("b"), request("gone")])
    lines = [request("a"), request("b", "dog")]
    rows, log = run(lines)
    assert "1 answered, 1 already done" in log
    assert [row["custom_id"] for row in rows] == ["a", "b", "gone"]
    assert "0 answered, 2 already done" in run(lines, "--draft=none")[1]
    reseeded, log = run(lines, "--seed=1")
    assert "2 answered, 0 already done" in log
    assert texts(reseeded)[0] != texts(rows)[0]
    assert "2 answered, 0 already" in run(lines, "--seed=1", "--reasoning-parser=none")[1]


def test_an_answer_stays_until_another_takes_its_place(run, output):
    (a, b), _ = run([request("a"), request("b")])
    too_long = request("a", "fox " * 2000)
    for first in (too_long, request("a", method="GET"), b"{"):
        (failure, *answers), log = run([first, request("b")])
        assert (failure["error"] or failure["response"]["body"]["error"])["message"]
        assert answers == [b, a]
        assert "1 failed; 1 kept at the end" in log
    assert run([request("a"), request("b")])[0] == [a, b]
    # A new line takes the custom_id of one that is still there.
    (new, repeat, *kept), _ = run([request("a", "dog"), request("a")])
    assert (texts([new]) != texts([a]), repeat["response"], kept) == (True, None, [a, b])


def test_what_changes_no_answer_changes_no_byte(run, output, model, tmp_path):
    run([request("a")])
    before = output.read_bytes(), output.stat().st_ino
    moved = model.rename(tmp_path / "moved")
    message = {"content": "fox", "role": "user"}
    body = {"model": "moved", "temperature": 1.0, "max_tokens": 8, "n": None, "messages": [message]}
    flags = ["--model", moved, "--max-model-len=8", "--kernels=portable", "--dtype=bfloat16"]
    assert "0 answered, 1 already done" in run([request("a", body=body)], *flags)[1]
    assert (output.read_bytes(), output.stat().st_ino) == before


def test_an_answer_that_the_context_cut_off_is_asked_again_with_more_room(run):
    lines = [request("a", url="/v1/completions", body={"prompt": [5, 6], "max_tokens": 8})]
    run(lines, "--max-model-len=10")
    assert "1 already done" in run(lines, "--max-model-len=10")[1]
    rows, log = run(lines)
    assert (len(rows), "1 answered" in log) == (1, True)
    assert "1 already done" in run(lines, "--max-model-len=20")[1]


def test_another_model_is_refused(run, refused, model, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ messages }}")
    lines = [request("a"), request("b")]
    run(lines[:1], "--chat-template", template)
    template.write_text("{{ messages }}!")
    assert "differs in its chat template, so" in refused(lines, "--chat-template", template)
    change_a_weight(model)
    log = refused(lines, "--chat-template={{ messages }}")
    assert "differs in its weights, so" in log
    assert "name another --output-file" in log


def test_a_model_that_changes_while_it_loads_answers_nothing(run, output, model, while_loading):
    while_loading.append(lambda: change_a_weight(model))
    assert "weights changed while" in run([request("a")], status=1)[1]
    assert not output.read_bytes()


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_no_link_lets_the_output_be_the_input_or_have_two_writers(
    run, refused, output, tmp_path, while_loading, link
):
    output.touch()
    link(alias := tmp_path / "alias", output)
    logs = []
    while_loading.append(lambda: logs.append(refused([request("b")], "-o", alias)))
    rows, _ = run([request("a")])
    assert "another run-batch is writing" in logs[0]
    assert [row["custom_id"] for row in rows] == ["a"]
    assert "are the same file" in refused([], "-i", alias)


def test_the_file_keeps_its_link_and_its_mode(run, output, tmp_path):
    output.symlink_to(real := tmp_path / "real")
    a, b = run([request("a"), request("b")])[0]
    real.chmod(0o640)
    assert run([request("b"), request("a")])[0] == read(real) == [b, a]
    assert (output.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)


def test_a_file_that_takes_the_name_during_a_run_is_kept_too(run, output, while_loading):
    while_loading += [lambda: output.write_text("notes"), output.unlink]
    spare = run([request("a")], status=1)[1].split()[-1]
    assert (output.read_text(), read(Path(spare))[0]["custom_id"]) == ("notes", "a")


def test_a_pipe_is_refused(run, output):
    os.mkfifo(output)
    assert "must be a plain file" in run([request("a")], status=1)[1]


def test_a_full_disk_costs_no_answer(run, output, monkeypatch, tmp_path):
    lines = [request(name) for name in "abc"]
    [c], _ = run(lines[2:])
    write = os.write

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write_half(fd, data):
        if os.path.samestat(os.fstat(fd), output.stat()):
            full(write(fd, data[: len(data) // 2]))
        return write(fd, data)

    for name, fault in (("write", write_half), ("fchmod", full)):
        with monkeypatch.context() as patch:
            patch.setattr(os, name, fault)
            assert "No space left" in run(lines, status=1)[1]
    assert not list(tmp_path.glob("*.tmp"))
    rows, log = run(lines)
    assert (rows[2], "3 already done" in log) == (c, True)


def test_another_file_is_not_overwritten(run, refused, output):
    run([request("a")])
    row = output.read_bytes()
    response = {"status_code": 200, "request_id": "req_1", "body": {}}
    openai = {"id": "batch_req_1", "custom_id": "a", "response": response, "error": None}
    edited, joined = row.replace(b'"object"', b"object"), row[:50] + row
    for content in (request("a"), b"notes\n", b"null", json.dumps(openai).encode(), edited, joined):
        output.write_bytes(content)
        assert "is not a result of run-batch" in refused([request("a")])
    output.write_bytes(row.replace(b'"version": 2', b'"version": 3'))
    assert "a newer draftwire" in refused([request("a")])


@pytest.mark.parametrize("end", [b"\r\n", b"\r", b"\n\n", b"\n\0\0", b""])
def test_how_the_results_were_saved_changes_nothing(run, output, end):
    [a], _ = run([request("a")])
    output.write_bytes(b"\xef\xbb\xbf" + output.read_bytes().strip() + end)
    rows, log = run([request("a"), request("b")])
    assert (len(rows), rows[0], "1 already done" in log) == (2, a, True)


def test_resuming_holds_neither_file_in_memory(run, output):
    lines = [request(str(number), "fox " * 25_000) for number in range(100)]
    [row], _ = run([request("a")])
    Path("big.jsonl").write_bytes(b"\n".join(lines))
    row["response"]["body"]["choices"][0]["message"]["content"] = "dog " * 25_000
    with read_batch(Path("big.jsonl"), 0, {}, {}) as batch:
        rows = [row | {"id": each.id, "custom_id": each.custom_id} for each in batch.requests]
    output.write_text("\n".join(map(json.dumps, reversed(rows))))
    words = ["run-batch", "tiny", "-i", "big.jsonl", "-o", str(output)]
    tracemalloc.start()
    result = CliRunner().invoke(main, words)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "100 already done" in result.stderr
    assert read(output) == rows
    assert peak < output.stat().st_size / 3


@pytest.fixture
def version_1(output):
    shutil.copy(VERSION_1 / "results.jsonl", output)
    return (VERSION_1 / "requests.jsonl").read_bytes().splitlines()


@pytest.mark.parametrize(
    "flags", [[], ["--max-model-len=99"], ["--model=./tiny/"], ["--reasoning-parser=none"]]
)
def test_version_1_continues_with_its_answers(run, refused, output, model, version_1, flags):
    answers = output.read_bytes().splitlines()[:3]
    lines = [*version_1, request("new")]
    assert "1 answered, 3 already done, 2 failed" in run(lines, *flags)[1]
    assert output.read_bytes().splitlines()[:3] == answers
    moved = model.rename("moved")
    lines[0] = request("chat", "dog")
    rows, log = run(lines, *flags, "--model", moved)
    assert (len(rows), "1 answered, 3 already done" in log) == (6, True)
    edit_json(moved / "config.json", rms_norm_eps=0.1)
    assert "differs in its config" in refused(lines, "--model", moved)


def test_version_1_is_refused_if_the_model_may_differ(run, refused, model, version_1):
    assert "give the flags that wrote it" in refused(version_1, "--dtype=float32")
    change_a_weight(other := Path(shutil.copytree(model, "other")))
    for lines in (version_1, [request("new")]):
        assert "answers of another model, tiny" in refused(lines, "--model", other)
    renamed = ["--model", model.rename("renamed")]
    assert "add --served-model-name tiny" in refused(version_1, *renamed)
    assert "3 already done" in run(version_1, *renamed, "--served-model-name=tiny")[1]


def test_a_requests_id_never_changes(tmp_path):
    """Results files hold it. With another, every request would be answered again."""
    (path := tmp_path / "in.jsonl").write_bytes(request("a"))
    with read_batch(path, 0, {}, {}) as batch:
        assert batch.requests[0].id == "batch_req_002d7993c55e2fde0929c5828f1f7e34"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r", "\n \n\n"])
def test_how_the_file_was_saved_changes_nothing(tmp_path, encoding, end):
    lines = [request(name, "é\u2028").decode() for name in "ab"]
    (path := tmp_path / "in.jsonl").write_bytes((end.join(lines) + end).encode(encoding))
    with read_batch(path, 0, {}, {}) as batch:
        found = [(x.custom_id, json.loads(batch.body(x))["messages"]) for x in batch.requests]
    assert found == [(name, [{"role": "user", "content": "é\u2028"}]) for name in "ab"]


def test_an_answer_belongs_to_its_adapters_contents(run, refused, tmp_path, tiny):
    """The services answer to the tiny model's name, so here that name stands for an adapter."""
    base = random_llama()
    one, other = (save_adapter(base, tmp_path / str(seed), seed=seed)[0] for seed in (1, 2))
    edit_json(Path(one, "adapter_config.json"), base_model_name_or_path="tiny")
    named = request(
        "b", body={"model": tiny, "max_tokens": 2, "messages": [{"role": "user", "content": "a"}]}
    )
    lines, flags = [request("a"), named], ("--enable-lora", "--lora-modules")
    run(lines)
    assert "its adapter," in refused(lines, "--model", one)
    assert "1 answered, 1 already done" in run(lines, *flags, f"{tiny}={one}")[1]
    copy = shutil.copytree(one, tmp_path / "copy")
    assert "2 already done" in run(lines, *flags, f"{tiny}={copy}")[1]
    assert "its adapter " in refused(lines, *flags, f"{tiny}={other}")
    edit_json(copy / "adapter_config.json", lora_alpha=9)
    assert "its adapter " in refused(lines, *flags, f"{tiny}={copy}")
