import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import click
import pytest
from click.testing import CliRunner

from benchmarks import race
from draftwire_cli.main import main
from draftwire_cli.prompts import read_prompts
from tests.support.processes import free_port

SPEC_BENCH = (
    '{"question_id": 1, "category": "coding", "turns": ["é\u2028a", "ignored"]}\n'
    '{"question_id": 2, "category": "qa", "turns": ["b"]}\n'
)


def read(tmp_path, content, name="prompts.txt", **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(prompt.group, prompt.text) for prompt in read_prompts(path, **options)]


@pytest.mark.parametrize(
    "save_as",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n " + text.replace("\n", " \n\t\n").rstrip(),
    ],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, save_as):
    assert read(tmp_path, save_as(SPEC_BENCH)) == [("conversation", "é\u2028a"), ("qa", "b")]
    assert read(tmp_path, save_as("one\n{two}\n")) == [("prompts", "one"), ("prompts", "{two}")]


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (" \n", "a.txt", "no prompts"),
        ("hi".encode("utf-16"), "a.txt", "UTF-8"),
        ("hi".encode("utf-16-le"), "a.txt", "UTF-8"),
        (SPEC_BENCH + "\n{oops", "a.txt", "line 4: not one JSON object"),
        ("[" * 100_000, "a.JSONL", "line 1: not one JSON object"),
        ('{"turns": []}', "a.jsonl", "line 1: expected"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, name, cause):
    with pytest.raises(click.ClickException, match=cause):
        read(tmp_path, content, name)


def test_a_sample_is_spread_through_its_group(tmp_path):
    assert [text for _, text in read(tmp_path, "\n".join("abcdef"), per_group=2)] == ["a", "d"]


def test_bench_reports_speed_latency_and_tokens_a_round(services, target, self_draft, tmp_path):
    client = services.gateway(target, self_draft, num_speculative_tokens=1)
    (tmp_path / "p.jsonl").write_text(SPEC_BENCH.replace("qa", "[bold]qa"))
    command = ["bench", "--address", client.address, "--prompts", str(tmp_path / "p.jsonl")]
    report = json.loads(CliRunner().invoke(main, [*command, "--max-tokens=9", "--json"]).stdout)
    assert report["groups"].keys() == {"conversation", "[bold]qa"}
    overall = report["overall"]
    assert (overall["requests"], overall["tokens"], overall["tokens_per_round"]) == (2, 18, 9 / 5)
    assert overall["tokens_per_second"] > 0 < overall["median_seconds_to_first_token"]
    assert "[bold]qa" in CliRunner().invoke(main, [*command, "--max-tokens=1"]).stdout


def test_bench_without_a_gateway_gives_one_line():
    result = CliRunner().invoke(main, ["bench", "--address", f"127.0.0.1:{free_port()}"])
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)


class OpenAiPeer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(json.dumps({"data": [{"id": "peer-model"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.path, body["model"]) == ("/v1/chat/completions", "peer-model")
        deltas = [{"role": "assistant"}, {"content": "a"}, {"content": "b c"}]
        events = [{"choices": [{"delta": delta}]} for delta in deltas]
        events.append({"choices": [], "usage": {"completion_tokens": 3}})
        self.reply("".join(f"data: {json.dumps(each)}\n\n" for each in events) + "data: [DONE]\n\n")

    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


def test_the_race_counts_a_peers_tokens_from_its_usage(plain, tmp_path):
    (tmp_path / "p.jsonl").write_text(SPEC_BENCH)
    with HTTPServer(("127.0.0.1", 0), OpenAiPeer) as peer:
        threading.Thread(target=peer.serve_forever, daemon=True).start()
        servers = [f"ours={plain.address}", f"peer=http://127.0.0.1:{peer.server_port}/v1"]
        result = CliRunner().invoke(
            race.main, [*servers, f"--prompts={tmp_path}/p.jsonl", "--max-tokens=5", "--json"]
        )
        peer.shutdown()
    ours, theirs = json.loads(result.stdout).values()
    assert (ours["tokens"], ours["same_text_as_first"]) == (10, 2)
    assert (theirs["tokens"], theirs["same_text_as_first"]) == (6, 0)
