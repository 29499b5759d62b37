"""`serve` and `run` when their target is paused or dies."""

import os
import pty
import shutil
import subprocess
import time
from types import SimpleNamespace

import grpc
import pytest

from draftwire import Client, DraftwireError
from draftwire.errors import StartupError
from draftwire_cli.launch import supervisor
from tests.support.checkpoints import blurred, random_llama, save
from tests.support.processes import is_gone
from tests.support.services import eventually

pytestmark = pytest.mark.slow

# One sequence at a time, so that the answers take long enough to interrupt.
FLAGS = "--port=0", "--grpc-port=0", "--draft=none", "--max-num-seqs=1"
OPTIONS = {"max_tokens": 150, "n": 4, "temperature": 0.8, "seed": 1, "timeout": 200}


def interrupted_stream(client, process, options=OPTIONS):
    """A stream that is unfinished, since `process` was paused after its first chunk."""
    stream = client.generate("fox", **options)
    next(iter(stream))
    process.suspend()
    info = client.info()
    assert info.running_requests + info.waiting_requests
    return stream


def tokens(stream):
    return [each.token_ids for each in stream.wait().choices]


def next_target(serve, last):
    eventually(lambda: not last.is_running())
    return eventually(lambda: serve.children().get("target"))


def test_a_stream_outlasts_a_pause_and_a_restart_but_not_new_weights(start, plain, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    serve = start("serve", folder, *FLAGS)
    expected = tokens(plain.generate("fox", **OPTIONS))
    # Without resuming, which would hide a stream that the gateway had failed.
    with Client(serve.address, resume_timeout=0) as client:
        target = serve.children()["target"]
        stream = interrupted_stream(client, target)
        eventually(lambda: not client.info().targets)
        time.sleep(1)
        target.resume()
        assert tokens(stream) == expected
        assert "starting it again" not in serve.log

        stream = interrupted_stream(client, target)
        target.kill()
        assert tokens(stream) == expected
        eventually(lambda: "the target process is serving again" in serve.log)

    save(blurred(random_llama()), folder)
    serve.children()["target"].kill()
    assert serve.wait(120) == 1
    assert "Error: the restarted target has other weights" in serve.log


def test_a_dead_rank_restarts_the_whole_target(start, tiny):
    serve = start("serve", tiny, *FLAGS, "--tensor-parallel-size=2")
    with Client(serve.address, resume_timeout=0) as client:
        first = serve.children()["target"]
        [second] = first.children()
        options = OPTIONS | {"max_tokens": 40}  # On busy cores, two ranks take slow steps.
        stream = interrupted_stream(client, second, options)
        second.kill()
        assert tokens(stream) == tokens(client.generate("fox", **options))
    assert "rank 1 was killed" in serve.log
    assert is_gone(first)


def test_serve_gives_up_on_a_target_that_keeps_dying(start, tiny):
    serve = start("serve", tiny, *FLAGS)
    with Client(serve.address, resume_timeout=0) as client:
        gateway, target = serve.children()["gateway"], serve.children()["target"]
        stream = interrupted_stream(client, target)
        for _ in range(4):
            target.kill()
            target = next_target(serve, target)
        target.kill()
        with pytest.raises(DraftwireError) as failure:
            stream.wait()
    assert failure.value.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
    assert serve.wait(30) == 1
    last_line = serve.log.splitlines()[-1]
    assert last_line.startswith("Error: giving up on the target, which exited 5 times in a row")
    assert last_line.endswith("the target process was killed, perhaps for lack of memory")
    assert is_gone(gateway)


def test_run_waits_for_a_paused_target(start, tiny):
    ours, theirs = pty.openpty()
    run = start("run", tiny, "--draft=none", "--max-tokens=9", stdin=theirs)
    eventually(lambda: ">>>" in run.log, 120)
    target = run.children()["target"]
    target.suspend()
    os.write(ours, b"fox\n\x04")
    time.sleep(3)
    target.resume()
    assert run.wait(30) == 0, run.log
    assert "9 tokens" in run.log


def test_backoff_doubles_until_a_worker_has_served_for_a_minute(monkeypatch):
    clock, process = SimpleNamespace(now=0), SimpleNamespace(status=None)
    process.poll = lambda: process.status
    child = SimpleNamespace(name="draft", address="127.0.0.1:1", process=process, started_at=0)
    child.is_ready, child.describe_exit, child.stop = lambda: True, str, str
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def spawn(port):
        process.status, child.started_at = None, clock.now
        return child

    worker, backoffs = supervisor.Supervisor(child, spawn, 120), []
    for uptime in (1, 1, 1, 59, 60, 1):
        clock.now += uptime
        process.status, died_at = 1, clock.now
        worker.check()
        while worker.check() or process.status:
            clock.now += 1
        backoffs.append(clock.now - died_at)
        worker.check()
    assert backoffs == [0, 1, 2, 4, 0, 1]


def test_a_hung_reload_is_killed_and_serve_gives_up_in_the_end(target, monkeypatch):
    clock, spawned = SimpleNamespace(now=0), []
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def spawn(port):
        """A real process, which never reports."""
        process = subprocess.Popen(["sleep", "300"])
        child = SimpleNamespace(name="target", address=target.address, process=process)
        child.started_at, child.is_ready, child.stop = clock.now, lambda: False, process.wait
        child.describe_exit = lambda: "it died"
        spawned.append(child)
        return child

    first = spawn(0)
    clock.now = 10
    worker = supervisor.TargetSupervisor(first, spawn, 120, weights_may_change=False)
    first.process.kill()
    first.process.wait()

    def pass_seconds(count):
        for _ in range(count):
            clock.now += 1
            worker.check()

    pass_seconds(150)
    assert spawned[1].process.poll() is None
    with pytest.raises(StartupError, match=r"giving up on the target.*did not load within 150 s"):
        pass_seconds(600)
    assert [each.process.wait(5) for each in spawned] == [-9] * supervisor.MAX_TARGET_EXITS
