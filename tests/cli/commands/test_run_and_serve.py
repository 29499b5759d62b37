import os
import pty
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
import torch

from draftwire import Client
from tests.support.checkpoints import random_llama, save
from tests.support.processes import DRAFTWIRE, draftwire, is_gone
from tests.support.services import eventually

pytestmark = pytest.mark.slow


def chat(*turns):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]


def test_run_prints_the_answer_alone_on_stdout(plain, tiny, tiny_draft):
    flags = ["--draft", tiny_draft, "--max-tokens=30", "--temperature=0.8"]
    result = draftwire(
        "run", tiny, *flags, input=b"\xef\xbb\xbffox\r\n", env={"DRAFTWIRE_SEED": "4"}
    )
    expected = plain.generate(chat("fox"), max_tokens=30, temperature=0.8, seed=4).wait()
    assert result.stdout.decode() == expected.text + "\n"
    assert re.search(rb"30 tokens, [\d.]+ tokens/s, [\d.]+ tokens a round", result.stderr)
    assert re.search(rb"rounds fell back: .*timing_plain_step", result.stderr.splitlines()[-1])


def test_doctor_reports_on_the_target_and_the_drafter(tiny, tiny_draft):
    result = draftwire(
        "doctor", tiny, "--draft", tiny_draft, "--max-num-batched-tokens=40", text=True
    )
    assert result.returncode == 0
    assert "Left out the summarization prompt" in result.stderr
    for line in (r"Device: .*threads", r"Kernels: +cpu-", r"Exact: +yes", r"Speed-up: +[\d.]+x"):
        assert re.search(f"^{line}", result.stdout, re.M)
    rows = re.findall(r"^ +(\d+) +[\d.]+ +[\d.]+$", result.stdout, re.M)
    assert rows == ["1", "2", "4", "8", "16", "32"]


def test_on_a_terminal_run_chats_and_colours_drafted_tokens(plain, tiny):
    ours, theirs = pty.openpty()
    # The policy would rightly find a draft as slow as its target not worth running.
    always = ["--draft", tiny, "--num-speculative-tokens=3", "--draft-timeout=30"]
    command = [*DRAFTWIRE, "run", tiny, *always, "--max-tokens=20", "--show-drafted"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL) as run:
        os.write(ours, b"fox\n\ndog\n\x04")
        assert run.wait(120) == 0
    screen = os.read(ours, 1 << 16).decode()
    first = plain.generate(chat("fox"), max_tokens=20).wait().text
    second = plain.generate(chat("fox", first, "dog"), max_tokens=20).wait().text
    assert "\x1b[32m" in screen
    shown = re.sub(r"\x1b\[(32|0)m|\r", "", screen)
    assert shown.endswith(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", f"{first}\n{second}\n"))


def assert_all_end(serve, children, status):
    assert serve.wait(30) == status
    eventually(lambda: all(map(is_gone, children.values())))
    assert "Traceback" not in serve.log


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL, "gateway"])
def test_serve_leaves_no_process_behind(start, tiny, end):
    serve = start("serve", tiny, "--port=0", "--grpc-port=0")
    with Client(serve.address) as client:
        assert client.info().drafter == "ngram"
    assert httpx.get(f"{serve.url}/health").status_code == 200
    children = serve.children()
    assert children.keys() == {"target", "gateway"}
    if end in children:
        children[end].kill()
        assert_all_end(serve, children, 1)
        assert f"the {end} process was killed" in serve.log
    else:
        serve.send_signal(end)
        assert_all_end(serve, children, -end if end == signal.SIGKILL else 0)


def test_serve_restarts_a_lost_drafter_and_ends_on_sigterm(start, tiny):
    serve = start("serve", tiny, "--draft", tiny, "--port=0", "--grpc-port=0")
    with Client(serve.address) as client:
        serve.children()["draft"].kill()
        eventually(lambda: "lost the drafter" in serve.log)
        eventually(lambda: "starting it again" in serve.log)
        eventually(lambda: serve.children().get("draft")).kill()  # While it loads.
        eventually(lambda: serve.log.count("starting it again") == 2)
        eventually(lambda: client.info().drafter)
    children = serve.children()
    serve.terminate()
    assert_all_end(serve, children, 0)


def test_serve_says_why_a_restarted_drafter_cannot_load(start, tiny, tiny_draft, tmp_path):
    folder = shutil.copytree(tiny_draft, tmp_path / "draft")
    serve = start("serve", tiny, "--draft", folder, "--port=0", "--grpc-port=0")
    assert serve.address
    shutil.rmtree(folder)
    serve.children()["draft"].kill()
    eventually(lambda: f"status 1: {folder} is neither a folder" in serve.log, 120)


@pytest.mark.parametrize("end", ["target", "SIGTERM"])
def test_a_chat_ends_with_its_target_or_on_sigterm(start, tiny, end):
    ours, theirs = pty.openpty()
    run = start("run", tiny, "--draft=none", stdin=theirs)
    eventually(lambda: ">>>" in run.log, 120)
    children = run.children()
    children["target"].suspend()
    os.write(ours, b"fox\n")
    if end == "target":
        children["target"].kill()
        assert run.wait(20) == 1
        assert "the target process was killed" in run.log
    else:
        run.terminate()
        children["target"].resume()
        assert run.wait(20) == 143
    eventually(lambda: all(map(is_gone, children.values())))


def one_line(result):
    assert (result.returncode, result.stdout) == (1, b"")
    [line] = result.stderr.decode().splitlines()
    return line


def test_a_wrong_model_name_gives_one_line(tiny):
    line = one_line(draftwire("run", "./no/such/folder", "hi", "--draft", "./no/such/folder"))
    assert line == "Error: ./no/such/folder is neither a folder nor a model on the hub"
    offline = draftwire("run", tiny, "hi", "--draft", "nobody/nothing", env={"HF_HUB_OFFLINE": "1"})
    assert "nobody/nothing is not a folder, is not cached" in one_line(offline)


@pytest.mark.parametrize(
    "words",
    [
        "serve MODEL --port=0 --grpc-port",
        "serve MODEL --grpc-port=0 --port",
        "gateway --target-address=TARGET --grpc-port=0 --port",
        "target MODEL --port",
    ],
)
def test_a_busy_port_gives_one_line(tiny, target, words):
    words = words.replace("MODEL", tiny).replace("TARGET", target.address).split()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = one_line(draftwire(*words, port))
    assert line == f"Error: cannot listen on 127.0.0.1:{port}: Address already in use"


def test_too_little_memory_gives_one_line(tiny):
    line = one_line(
        draftwire("serve", tiny, "--port=0", "--grpc-port=0", f"--kv-cache-memory-bytes={10**15}")
    )
    assert "not enough memory" in line


def test_the_target_holds_its_weights_once(start, tiny, tmp_path):
    """The libraries' own memory, small beside a real checkpoint, is measured and left out."""
    with torch.device("meta"):  # Drawing this many weights takes longer than loading them.
        big = random_llama(
            hidden_size=1024, num_attention_heads=8, intermediate_size=4096, num_hidden_layers=24
        )
    for weight in big.bfloat16().to_empty(device="cpu").parameters():
        weight.fill_(0.01)
    folder = save(big, tmp_path / "big")
    peaks = []
    for model in (tiny, folder):
        process = start("target", model, "--port=0")
        assert process.address
        status = Path(f"/proc/{process.pid}/status").read_text()
        peaks.append(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024)
    assert peaks[1] - peaks[0] < 1.25 * Path(folder, "model.safetensors").stat().st_size
