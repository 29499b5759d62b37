"""`run-batch`, over HTTP to services in this process."""

import json
from contextlib import nullcontext

import pytest
from click.testing import CliRunner
from openai.types.chat import ChatCompletion

from draftwire_cli import run_batch
from draftwire_cli.batch_files import read_requests
from draftwire_cli.main import main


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
def run(monkeypatch, speculative, tiny, tmp_path, output):
    monkeypatch.setattr(run_batch, "Cluster", lambda *_: nullcontext(speculative))

    def run(lines, *flags, status=0):
        (path := tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
        words = ["run-batch", "-i", path, "-o", output, "--model", tiny, *flags]
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        rows = [] if status else list(map(json.loads, output.read_text().splitlines()))
        return rows, result.stderr

    return run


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
    (first, *failed, refused, last), log = run([request("a"), *bad, cold, request("z")])
    for row, cause in zip(failed, bad.values(), strict=True):
        assert row["response"] is None
        assert cause in row["error"]["message"]
    assert (refused["custom_id"], refused["response"]["status_code"]) == ("cold", 400)
    assert "2 answered, 0 already done, 8 failed" in log
    assert ChatCompletion.model_validate(last["response"]["body"]).usage.completion_tokens == 8
    assert texts([first]) != texts([last])


@pytest.mark.parametrize("kept", [3, 100])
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


@pytest.mark.parametrize("content", [request("a"), b"notes\n"])
def test_another_file_is_not_overwritten(run, output, content):
    output.write_bytes(content)
    assert "is not a result of run-batch" in run([request("a")], status=1)[1]
    assert output.read_bytes() == content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r", "\n \n\n"])
def test_how_the_file_was_saved_changes_nothing(tmp_path, encoding, end):
    lines = [request(name, "é\u2028").decode() for name in "ab"]
    (path := tmp_path / "in.jsonl").write_bytes((end.join(lines) + end).encode(encoding))
    read = [(each.custom_id, each.body["messages"]) for each in read_requests(path, 0, None)]
    assert read == [(name, [{"role": "user", "content": "é\u2028"}]) for name in "ab"]
