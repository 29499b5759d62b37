"""Load tests of the real gateway, and of a scripted OpenAI server for what ours never does."""

import asyncio
import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import pytest
from aiohttp import web
from click.testing import CliRunner

from draftwire_cli.main import main
from tests.support.processes import DRAFTWIRE, free_port
from tests.support.services import eventually

pytestmark = pytest.mark.slow

MARKUP = "<script>x</script>[bold]\x1b[2J"


def bench(address, *flags):
    return CliRunner().invoke(main, ["bench", f"--address={address}", *map(str, flags)])


# Greedy, and the draft knows it, so that no other source's guess takes its place.
SURE = ["--temperature=1", "--top-k=1"]


def runs_of(address, *flags, status=0):
    result = bench(address, "--json", *flags)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)["runs"]


@pytest.fixture(scope="module")
def gateway(lasting_services, target, self_draft):
    client = lasting_services.gateway(target, self_draft, num_speculative_tokens=1)
    eventually(lambda: client.info().drafter)
    return client


@pytest.fixture(params=["address", "url"])
def address(request, gateway):
    return getattr(gateway, request.param)


@pytest.fixture
def short(tmp_path):
    """Two prompts that fill a few pages of the cache, and short answers."""
    (tmp_path / "p.txt").write_text(f"{'0123456789' * 9}\n{'9876543210' * 9}\n")
    return [f"--prompts={tmp_path}/p.txt", "--max-tokens=9", "--ignore-eos", *SURE]


class Peer:
    """Answers each request after the warm-up with `await script(index, request)`."""

    def __init__(self):
        self.model, self.chats, self.bodies = "peer-model", True, []
        self.in_flight = self.most_in_flight = 0
        self.script = lambda index, request: self.answer()

    async def start(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_post("/v1/completions", self._complete)
        self.runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"

    async def answer(self, after=0):
        await asyncio.sleep(after)
        choice = {"delta": {"content": "a b"}} if self.chats else {"text": "a b"}
        return events({"choices": [choice]}, {"choices": [], "usage": {"completion_tokens": 2}})

    async def _models(self, request):
        return web.json_response({"data": [{"id": self.model}]})

    async def _complete(self, request):
        body = await request.json()
        if "messages" in body and not self.chats:
            return web.Response(status=400)
        if "Count to ten" in str(body):
            return await self.answer()
        self.bodies.append(body)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            return await self.script(len(self.bodies) - 1, request)
        finally:
            self.in_flight -= 1


def events(*each):
    return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in each))


@pytest.fixture
def peer(services):
    peer = Peer()
    services.call(peer.start())
    yield peer
    services.call(peer.runner.cleanup())


def test_a_sweep_runs_each_level_with_speculation_on_and_off(address, short, tmp_path):
    report = tmp_path / "report.html"
    runs = runs_of(address, *short, "--concurrency=2,1", "--num-prompts=3", f"--report={report}")
    order = [(run["concurrency"], run["speculation"]) for run in runs]
    assert order == [(1, True), (1, False), (2, True), (2, False)]
    for run in runs:
        assert (run["requests"], run["output_tokens"], run["errors"]) == (3, 27, {})
        assert run["output_tokens_per_second"] == 27 / run["seconds"]
        assert run["cached_prompt_share"] < 0.15  # The template's opening, and a digit or two.
        assert run["round_ms"]["verify"] > 0
        # The target is its own draft: one token, then four rounds of two.
        expected = (9 / 5, [1]) if run["speculation"] else (1, [])
        assert (run["tokens_per_round"], run["acceptance_by_position"]) == expected

    page = report.read_text()
    assert re.findall("<h2>(.*)</h2>", page) == [
        "Speculation on against off",
        "Latency against load",
        "Acceptance by position",
        "Where a round's time goes",
        "Runs",
    ]
    assert not re.search(r"Nothing to plot|<script|<link|src=|url\(|//", page)


def test_a_warm_cache_helps_both_runs_alike(address, short):
    on, off = runs_of(address, *short, "--compare", "--prefix-cache=warm", "--num-prompts=2")
    assert on["cached_prompt_share"] == off["cached_prompt_share"] > 0.5


def test_the_table_has_each_rate_and_its_acceptance(address, short):
    lines = bench(address, *short, "--request-rate=50,inf", "--num-prompts=2").stdout.splitlines()
    assert re.fullmatch(r"50/s +2 +0( +[\d.]+){6} +1.80 +\d+%", lines[3])
    assert [" ".join(line.split()) for line in lines[-2:]] == [
        f"{load} of 8 drafted rounds: 100" for load in ("50/s", "all at once")
    ]


def test_one_at_a_time_gives_the_same_counts_over_either_front(address, short):
    overall = json.loads(bench(address, *short, "--json").stdout)["overall"]
    assert (overall["requests"], overall["tokens"], overall["tokens_per_round"]) == (2, 18, 9 / 5)


def test_a_refused_request_does_not_end_the_sweep(address, tmp_path):
    (tmp_path / "p.txt").write_text(f"fox\n{'7' * 600}\n")
    flags = [f"--prompts={tmp_path}/p.txt", "--max-tokens=2", "--num-prompts=4"]
    runs = runs_of(address, *flags, "--max-concurrency=1,2", status=1)
    kind = "HTTP 400" if address.startswith("http") else "INVALID_ARGUMENT"
    assert [(run["errors"][kind]["count"], run["output_tokens"]) for run in runs] == [(2, 4)] * 2


def test_without_a_drafter_there_is_nothing_to_compare(plain, short, tmp_path):
    refused = bench(plain.address, *short, "--compare")
    assert (refused.exit_code, refused.stderr.split()[1]) == (1, "--compare")
    assert len(runs_of(plain.address, *short, f"--report={tmp_path}/report.html")) == 1


@pytest.mark.parametrize("front", ["address", "url"])
def test_simulated_acceptance_is_never_passed_off_as_real(services, tiny, short, front, tmp_path):
    gateway = services.gateway(services.target(tiny, simulate_acceptance=2))
    result = bench(getattr(gateway, front), *short, f"--report={tmp_path}/report.html")
    assert "acceptance simulated at 2" in result.stderr
    assert "acceptance simulated at 2" in (tmp_path / "report.html").read_text()


def test_hundreds_of_streams_are_open_at_once(peer):
    everyone = asyncio.Barrier(256)

    async def script(index, request):
        await everyone.wait()
        return await peer.answer()

    peer.script = script
    [run] = runs_of(peer.url, "--concurrency=256", "--num-prompts=512", "--request-timeout=20")
    assert (peer.most_in_flight, run["output_tokens"]) == (256, 1024)


def test_arrivals_do_not_wait_for_answers_and_a_wait_for_a_place_counts(peer):
    peer.script = lambda index, request: peer.answer(after=0.1)
    flags = ["--request-rate=1000", "--num-prompts=5", "--seed=0"]
    [capped] = runs_of(peer.url, *flags, "--concurrency=1")
    assert peer.most_in_flight == 1
    # All five are due within 5 ms, and the third is answered after three delays.
    assert capped["time_to_first_token_ms"]["median"] > 290
    runs_of(peer.url, *flags)
    assert peer.most_in_flight > 1
    assert [body["seed"] for body in peer.bodies[:5]] == [0, 1, 2, 3, 4]


def test_another_server_gets_only_standard_fields_and_never_a_prompt_twice(peer):
    peer.chats = False
    for _ in range(2):
        [run] = runs_of(f"{peer.url}/v1/", "--num-prompts=13")
    assert run["output_tokens"] == 26
    assert [run["tokens_per_round"], run["round_ms"], run["cached_prompt_share"]] == [None] * 3
    assert peer.bodies[0].keys() == {"model", "prompt", "max_tokens", "stream", "stream_options"}
    assert len({body["prompt"][:11] for body in peer.bodies}) == 26


def test_failures_are_counted_by_kind(peer):
    async def script(index, request):
        if index == 0:
            request.transport.abort()
        replies = {
            1: web.json_response({"error": {"message": "the queue is full"}}, status=429),
            2: events({"error": {"message": "the target is lost"}}),
            3: events({"choices": [{"delta": {"content": "cut short"}}]}),
            4: events({"usage": {"completion_tokens": "many"}}),
            5: web.Response(text="data: " + "x" * 2_000_000),
        }
        return replies[index] if index in replies else await peer.answer(after=60 * (index == 6))

    peer.script = script
    [run] = runs_of(peer.url, "--num-prompts=8", "--request-timeout=1", status=1)
    counts = {kind: errors["count"] for kind, errors in run["errors"].items()}
    once = dict.fromkeys(["connection", "HTTP 429", "error in stream", "timeout"], 1)
    assert (counts, run["output_tokens"]) == ({"bad reply": 3, **once}, 2)
    assert run["errors"]["HTTP 429"]["first_message"] == "the queue is full"


def test_a_server_that_takes_one_request_on_a_connection_fails_none(peer):
    used = set()

    async def script(index, request):
        if request.transport in used:
            request.transport.abort()
        used.add(request.transport)
        return await peer.answer()

    peer.script = script
    [run] = runs_of(peer.url, "--num-prompts=4")
    assert (run["requests"], run["errors"]) == (4, {})


def test_a_servers_words_stay_text_even_when_every_request_fails(peer, tmp_path):
    async def script(index, request):
        return web.Response(status=500, text=MARKUP)

    peer.model, peer.script = MARKUP, script
    result = bench(peer.url, "--num-prompts=2", f"--report={tmp_path}/report.html")
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (
        1,
        "Error: 2 of 2 requests failed",
    )
    assert result.stdout.count(ascii(MARKUP)) == 2
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert page.count("&lt;script&gt;") == 3


def test_a_terminal_shows_progress_and_ctrl_c_keeps_the_finished_runs(peer):
    peer.script = lambda index, request: peer.answer(after=60 * (index >= 2))
    ours, theirs = pty.openpty()
    flags = [f"--address={peer.url}", "--concurrency=1,2", "--num-prompts=2", "--json"]
    with subprocess.Popen(
        # A test run in the background inherits SIGINT as ignored. preexec_fn would need a true
        # fork, which is not safe beside gRPC's threads.
        ["env", "--default-signal=INT", *DRAFTWIRE, "bench", *flags],
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
    ) as process:
        os.close(theirs)
        shown = b""
        while b"2/4" not in shown:
            shown += os.read(ours, 4096)
        eventually(lambda: peer.in_flight == 2)
        process.send_signal(signal.SIGINT)
        with suppress(OSError), os.fdopen(ours, "rb") as terminal:
            terminal.read()
        assert [run["concurrency"] for run in json.load(process.stdout)["runs"]] == [1]
    assert process.returncode == 1


@pytest.mark.parametrize(
    "flags",
    [
        "--concurrency=0",
        "--concurrency=1,,2",
        "--concurrency=2,2",
        "--concurrency=1,2 --request-rate=1,2",
        "--max-concurrency=1 --concurrency=1",
        "--request-rate=nan",
        "--request-rate=0",
        "--request-rate=fast",
        "--num-prompts=2 --concurrency=4",
        "--request-timeout=nan",
        "--address=http://",
        "--address=http://127.0.0.1:port",
        "--report={tmp}",
        "--report={tmp}/missing/report.html",
        "--report={tmp}/p.txt --prompts={tmp}/p.txt",
    ],
)
def test_a_bad_value_is_refused_by_name_before_any_request(peer, flags, tmp_path):
    (tmp_path / "p.txt").write_text("fox")
    result = bench(peer.url, *flags.format(tmp=tmp_path).split())
    assert (result.exit_code, peer.bodies) == (2, [])
    assert flags.partition("=")[0] in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_without_a_server_there_is_one_line_and_no_report_changes(scheme, tmp_path):
    (tmp_path / "old.html").write_text("old")
    for name in ("old.html", "new.html"):
        result = bench(f"{scheme}127.0.0.1:{free_port()}", f"--report={tmp_path / name}")
        assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
