"""Claude Code and Codex themselves, for 50 steps. `make test-agents` runs this."""

import base64
import os
import re
import shutil
import socket
import subprocess
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest

from draftwire_engine.kv_layouts.pages import PAGE_TOKENS
from tests.agents.clients import ClaudeCode, Codex
from tests.support.puppet import Answer, play, save_puppet, written
from tests.support.real_templates import real_model
from tests.support.services import scrape

pytestmark = pytest.mark.skipif("AGENTS_BIN" not in os.environ, reason="run `make test-agents`")

STEPS, CONTEXT, MODEL = 50, 65536, "served-model"
END_TOKENS = {"qwen3_6": "<|im_end|>", "qwen3_8": "<|im_end|>", "glm4moe": "<|observation|>"}
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)
LEFT_OUT = "An image was left out"
# These are what a step leaves in the prompt: its thought, its calls' files, and their results.
MARKS = re.compile(rf"thought-\d+\b|file-\d+[ab](?=\.)|text-\d+[ab]\b|{LEFT_OUT}")


@dataclass
class Request:
    step: int | None  # It is None for a request for a summary.
    tokens: tuple[int, ...]
    text: str
    answer: str


class Run:
    """Makes the agent's files, and writes the answers that have the agent read them."""

    def __init__(self, client, folder, tokenizer):
        self._client, self._tokenizer = client, tokenizer
        self.files = [_files(folder, step) for step in range(STEPS)]
        self.requests = []

    def __call__(self, chat, tokens):
        step = sum(each.step is not None for each in self.requests)
        if any(self._client.summary_request in each.content for each in chat.messages[-2:]):
            step, answer = None, Answer("Sum it up.", "<summary>Some files were read.</summary>")
        elif step < STEPS:
            remark = "On to the next." if step % 3 else ""
            answer = Answer(f"thought-{step}", remark, [*map(self._call, self.files[step])])
        else:
            answer = Answer("That is all.", "Every file is read.")
        text = written(self._tokenizer, answer)
        self.requests.append(Request(step, tokens, self._tokenizer.decode(tokens), text))
        return text

    def marks(self, step):
        files = self.files[step]
        results = [
            LEFT_OUT if f.suffix == ".png" else f.stem.replace("file", "text") for f in files
        ]
        return [f"thought-{step}", *(each.stem for each in files), *results]

    def _call(self, path):
        return self._client.view(path) if path.suffix == ".png" else self._client.read(path)


def _files(folder, step):
    """Some steps have an image, some have two calls, and some enter a folder with its own rules."""
    if step % 10 == 3:
        folder /= f"part{step}"
        folder.mkdir()
        (folder / "CLAUDE.md").write_text(f"Follow rule-{step} here.\n")
    paths = [folder / f"file-{step}a.{'png' if step % 10 == 5 else 'txt'}"]
    paths += [folder / f"file-{step}b.txt"] * (step % 4 == 1)
    for path in paths:
        text = path.stem.replace("file", "text") + "\n" + ("the quick brown fox " * 12 + "\n") * 14
        path.write_bytes(PIXEL if path.suffix == ".png" else text.encode())
    return paths


def _run_agent(client, url, context, folder, home):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-agents`"
    command, settings = client.command(url, MODEL, context, home)
    path = [os.environ["AGENTS_BIN"], str(Path(shutil.which("node")).parent), os.defpath]
    environment = {"HOME": str(home), "PATH": os.pathsep.join(path), "TMPDIR": str(home / "tmp")}
    (home / "tmp").mkdir()
    return subprocess.run(
        command,
        cwd=folder,
        env=environment | settings,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )


@pytest.mark.parametrize(
    ("client", "template", "told_context"),
    [
        pytest.param(ClaudeCode(), "qwen3_6", CONTEXT, id="claude-qwen3.6"),
        pytest.param(ClaudeCode(), "glm4moe", CONTEXT, id="claude-glm4.5"),
        pytest.param(ClaudeCode(), "qwen3_8", 1_000_000, id="claude-qwen3.8-overflow"),
        pytest.param(Codex(), "qwen3_6", CONTEXT, id="codex-qwen3.6"),
        pytest.param(Codex(), "glm4moe", CONTEXT, id="codex-glm4.5"),
    ],
)
def test_the_model_sees_a_long_run(
    client, template, told_context, services, tmp_path, monkeypatch, caplog
):
    folder, home, checkpoint = (tmp_path / name for name in ("work", "home", MODEL))
    folder.mkdir()
    home.mkdir()
    source = real_model(template).codec.chat_template
    tokenizer = save_puppet(checkpoint, source, END_TOKENS[template], CONTEXT)
    monkeypatch.chdir(tmp_path)
    gateway = services.gateway(services.target(MODEL), "ngram")
    run = Run(client, folder, tokenizer)
    play(monkeypatch, tokenizer, run)
    caplog.set_level("INFO", "draftwire_gateway.observability.request_log")

    ended = _run_agent(client, gateway.url, told_context, folder, home)

    assert (ended.returncode, ended.stdout.strip()) == (0, "Every file is read."), ended.stderr
    errors = sum(n for key, n in scrape(gateway.url).items() if "request_errors_total" in key[0])
    overflows = caplog.text.count("maximum context length")
    assert (errors, bool(overflows)) == (overflows, told_context > CONTEXT)
    steps = [each.step for each in run.requests]
    assert [step for step in steps if step is not None] == [*range(STEPS + 1)]
    assert None in steps, "there was no compaction"

    cached = [int(each) for each in re.findall(r"\((\d+) cached\)", caplog.text)]
    for (last, request), hit in zip(pairwise(run.requests), cached[1:], strict=True):
        if None in (last.step, request.step):
            continue
        assert request.text.startswith(last.text + last.answer), request.step
        assert hit >= len(last.tokens) - PAGE_TOKENS, request.step
        added = request.text.removeprefix(last.text)
        assert MARKS.findall(added) == run.marks(last.step)
        if isinstance(client, ClaudeCode) and last.step % 10 == 3:
            assert added.count(f"rule-{last.step}") == 1
