"""Ranks as real processes: they start and end together."""

import os
import queue
import random
import subprocess
import sys

import grpc
import psutil
import pytest

from draftwire.v1 import target_pb2, target_pb2_grpc
from tests.support.processes import is_gone
from tests.support.services import eventually
from tests.support.workloads import any_request, assert_same_as_plain

pytestmark = pytest.mark.slow

# Without a model, so that they start at once.
RANK_0 = """
import sys
from draftwire_engine.parallel.processes import RankProcesses

ranks = RankProcesses("idle_rank", 3, {})
ranks.watch()
print(*(channel.recv() for channel in ranks.channels), flush=True)
for line in sys.stdin:
    if line == "hang\\n":
        ranks.replay_deadline = 0
    else:
        ranks.channels[1].send("out of luck")
"""
IDLE_RANK = """
import os
from draftwire_engine.parallel.processes import run_rank

def follow(channel):
    channel.send(os.getpid())
    raise ValueError(channel.recv())

run_rank(follow)
"""


@pytest.fixture
def idle(tmp_path):
    """Rank 0, and the two others."""
    (tmp_path / "idle_rank.py").write_text(IDLE_RANK)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", RANK_0],
        env=os.environ | {"PYTHONPATH": path},
        text=True,
        start_new_session=True,
        **pipes,
    ) as first:
        others = [psutil.Process(int(pid)) for pid in first.stdout.readline().split()]
        yield first, others
        first.kill()
        for each in others:
            if not is_gone(each):
                each.kill()


def test_a_killed_rank_ends_an_idle_replica(idle):
    first, others = idle
    others[0].kill()
    assert first.wait(20) == 1
    assert "this replica ends, since rank 1 was killed" in first.stderr.read()
    assert not any(each.is_running() for each in others)


def test_a_rank_that_fails_is_quoted(idle):
    first, others = idle
    print("fail", file=first.stdin, flush=True)
    assert first.wait(20) == 1
    assert "since rank 2 failed: ValueError: out of luck" in first.stderr.read()
    assert not any(each.is_running() for each in others)


def test_a_replay_past_its_deadline_ends_the_replica(idle):
    first, others = idle
    print("hang", file=first.stdin, flush=True)
    assert first.wait(20) == 1
    assert "since a CUDA graph's replay timed out" in first.stderr.read()
    assert not any(each.is_running() for each in others)


def test_a_killed_rank_0_takes_the_others_with_it_even_a_frozen_one(idle):
    first, others = idle
    others[1].suspend()
    eventually(lambda: others[1].status() == psutil.STATUS_STOPPED)
    first.kill()
    eventually(lambda: all(map(is_gone, others)))


def test_an_orderly_exit_is_silent_and_leaves_no_rank(idle):
    first, others = idle
    assert (first.communicate(timeout=20), first.returncode) == (("", ""), 0)
    assert not any(each.is_running() for each in others)


@pytest.mark.usefixtures("full_size_passes")
def test_a_target_of_two_ranks_serves_exactly_on_loopback_and_drains(
    start, services, tiny, self_draft
):
    target = start("target", tiny, "--port=0", "--tensor-parallel-size=2")
    speculative = services.gateway(target.address, self_draft)
    plain = services.gateway(target.address)
    first = psutil.Process(target.pid)
    [second] = first.children()
    for rank in (first, second):
        hosts = {each.laddr.ip for each in rank.net_connections() if each.status == "LISTEN"}
        assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}

    rng, prefixes = random.Random(0), [[]]
    requests = [any_request(rng, prefixes) for _ in range(8)]
    answers = assert_same_as_plain(speculative, plain, requests)
    assert all(each.start.exact for each in answers)
    assert sum(each.finish.speculation.accepted_draft_tokens for each in answers) > 20

    outbox, update = queue.Queue(), {"token_ids": [5, 6], "sampling": {"top_p": 1}}
    with grpc.insecure_channel(target.address) as channel:
        replies = target_pb2_grpc.TargetServiceStub(channel).Verify(iter(outbox.get, None))

        def step():
            outbox.put(target_pb2.VerifyRequest(items=[{"update": update, "tree": {}}]))
            return next(replies).results[0].token_ids

        [before] = step()
        for rank in (second, first):  # As an init system does.
            rank.terminate()
        eventually(lambda: "draining" in target.log)
        assert step() == [before]
        outbox.put(None)
    assert target.wait(30) == 0, target.log
    assert not second.is_running()
