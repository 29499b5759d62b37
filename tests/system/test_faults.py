"""Workers that are absent, slow, full or killed, and clients that leave."""

import random
import signal
import threading
from itertools import islice
from types import SimpleNamespace

import grpc
import pytest

from draftwire import DraftwireError
from draftwire.v1.target_pb2 import TargetServiceInfoResponse
from draftwire_engine.engine import Engine
from draftwire_gateway.tokenizer import TextCodec
from draftwire_gateway.workers.replica import TargetReplica
from draftwire_gateway.workers.target_client import TargetClient
from tests.support.drafters import Watched
from tests.support.processes import draftwire, free_port
from tests.support.services import draft_info, eventually, is_idle, scrape, target_info
from tests.support.workloads import assert_same_as_plain, mixed_requests

LONG = {"max_tokens": 400, "temperature": 0.8, "seed": 5}
KV_BYTES_PER_TOKEN = 448  # At most, for the tiny model.


def read(stream, chunks):
    return list(islice(stream, chunks))


@pytest.mark.usefixtures("full_size_passes")
def test_a_draft_process_killed_mid_stream_changes_nothing_and_can_return(
    services, start, brake, target, plain, tiny_draft
):
    expected = plain.generate("fox", **LONG).wait().token_ids
    port = free_port()
    draft = start("draft", tiny_draft, "--port", port)
    client = services.gateway(target, draft)
    brake.engage()
    stream = client.generate("fox", **LONG)
    brake.allow(10)
    assert any(chunk.drafted_tokens for chunk in read(stream, 10))

    draft.kill()
    eventually(lambda: not client.info().drafter)
    brake.allow(10)
    read(stream, 10)

    assert start("draft", tiny_draft, "--port", port).address == draft_address(port)
    eventually(lambda: client.info().drafter)
    brake.release()
    assert sum(chunk.drafted_tokens for chunk in stream) > 50
    assert stream.token_ids == expected
    assert stream.finish.speculation.fallback_rounds["draft_down"] >= 9


def draft_address(port):
    return f"127.0.0.1:{port}"


@pytest.mark.usefixtures("full_size_passes")
def test_a_gateway_starts_without_its_drafter_and_uses_it_when_it_comes(services, target, tiny):
    port = free_port()
    client = services.gateway(target, SimpleNamespace(address=draft_address(port)))
    before = client.generate("fox", max_tokens=9).wait()
    assert before.finish.speculation.fallback_rounds == {"draft_down": 7}
    services.draft(tiny, port=port)
    eventually(lambda: client.info().drafter)
    after = client.generate("fox", max_tokens=9, cache_salt="unseen").wait()
    assert after.token_ids == before.token_ids
    assert after.finish.speculation.accepted_draft_tokens > 0


@pytest.mark.usefixtures("full_size_passes")
def test_a_frozen_draft_process_is_left_behind_and_taken_back(services, start, target, plain, tiny):
    draft = start("draft", tiny, "--port", 0)
    client = services.gateway(target, draft, draft_timeout=0.2)
    draft.send_signal(signal.SIGSTOP)
    [answer] = assert_same_as_plain(client, plain, [("fox", LONG)])
    fallbacks = answer.finish.speculation.fallback_rounds
    # It counts as down from when a ping goes unanswered, which may be within the answer.
    assert fallbacks["draft_late"] > 0
    assert fallbacks["draft_late"] + fallbacks["draft_down"] >= answer.finish.speculation.rounds - 2
    draft.send_signal(signal.SIGCONT)
    eventually(lambda: client.generate("dog", max_tokens=9).wait().finish.speculation.draft_seconds)
    eventually(lambda: is_idle(draft_info(draft.address)))


def test_a_drafters_deadline_does_not_take_a_whole_pass_for_each_row(services):
    async def seconds_per_row():
        replica = TargetReplica("", grpc.aio.insecure_channel(f"127.0.0.1:{free_port()}"))
        replica.info = TargetServiceInfoResponse(cheap_rows=8, step_seconds=0.16)
        async with replica.channel:
            return TargetClient(replica).seconds_per_row

    assert services.call(seconds_per_row()) == pytest.approx(0.02)


@pytest.mark.usefixtures("full_size_passes")
def test_a_late_drafter_is_waited_for_once_not_once_a_round(services, target):
    drafter = Watched()
    client = services.gateway(target, services.draft(drafter), draft_timeout=0.05)
    drafter.gate.clear()
    client.generate("fox", **LONG).wait()
    drafter.gate.set()
    eventually(lambda: client.generate("fox", max_tokens=3).wait() and len(drafter.calls) > 1)
    assert drafter.calls[1][0].update.key != drafter.calls[0][0].update.key


def test_a_drafter_without_room_falls_back(services, target, plain, tiny):
    draft = services.draft(tiny, max_model_len=256, kv_cache_memory_bytes=256 * KV_BYTES_PER_TOKEN)
    client = services.gateway(target, draft, num_speculative_tokens=3)
    requests = [([token] * 40, {"max_tokens": 200}) for token in range(1, 7)]
    answers = assert_same_as_plain(client, plain, requests)
    assert any(answer.finish.speculation.fallback_rounds["draft_no_room"] for answer in answers)


def test_requests_that_outgrow_the_kv_are_preempted_and_all_finish(
    services, plain, tiny, self_draft
):
    target = services.target(tiny, kv_cache_memory_bytes=320 * KV_BYTES_PER_TOKEN)
    client = services.gateway(target, self_draft, num_speculative_tokens=4)
    requests = mixed_requests(random.Random(0), 12, longest_prompt=30, most_tokens=250)
    assert_same_as_plain(client, plain, requests)
    assert scrape(client.url)[("vllm:num_preemptions_total",)]
    eventually(lambda: is_idle(target_info(target.address)))


def test_gateways_that_fill_a_target_together_take_turns(services, brake, plain, tiny):
    expected = plain.generate([7] * 400, max_tokens=20).wait().token_ids
    limits = {"kv_cache_memory_bytes": 512 * KV_BYTES_PER_TOKEN, "max_num_batched_tokens": 32}
    target = services.target(tiny, **limits)
    clients = [services.gateway(target) for _ in range(2)]
    brake.engage()
    streams = [client.generate([7] * 400, max_tokens=20, timeout=60) for client in clients]
    eventually(lambda: all(client.info().running_requests for client in clients))
    # Enough for both prompts and a few false starts, but not for giving way in lockstep.
    brake.allow(200)
    assert [stream.wait().token_ids for stream in streams] == [expected] * 2


@pytest.mark.parametrize("how", ["cancel", "deadline", "gateway stops"])
@pytest.mark.usefixtures("full_size_passes")
def test_a_request_that_is_abandoned_is_freed_on_both_workers(services, brake, tiny, how):
    target, draft = services.target(tiny), services.draft(tiny)
    client = services.gateway(target, draft)
    brake.engage()
    stream = client.generate("fox", timeout=3 if how == "deadline" else None, **LONG)
    brake.allow(3)
    read(stream, 3)
    assert (
        target_info(target.address).load.sequences == draft_info(draft.address).load.sequences == 1
    )

    {"cancel": stream.cancel, "deadline": lambda: None, "gateway stops": client.stop_gateway}[how]()
    if how == "cancel":
        assert list(stream) == []
    else:
        with pytest.raises(DraftwireError) as error:
            stream.wait()
        assert (error.value.code == grpc.StatusCode.DEADLINE_EXCEEDED) == (how == "deadline")
    # Far fewer passes than the answer would need.
    brake.allow(30)
    eventually(lambda: is_idle(target_info(target.address)) and is_idle(draft_info(draft.address)))


def test_a_full_queue_refuses_at_once_and_a_cancelled_request_leaves_it(services, brake, target):
    client = services.gateway(target, max_num_seqs=1, max_waiting_requests=1)
    brake.engage()
    running = client.generate("a", max_tokens=2)
    eventually(lambda: client.info().running_requests)
    waiting = client.generate("b")
    eventually(lambda: client.info().waiting_requests)
    with pytest.raises(DraftwireError, match="waiting already") as error:
        client.generate("c").wait()
    assert error.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    waiting.cancel()
    eventually(lambda: not client.info().waiting_requests)
    brake.release()
    assert len(running.wait().token_ids) == 2


@pytest.mark.usefixtures("full_size_passes")
def test_a_restarted_target_resumes_the_stream(services, brake, plain, tiny, self_draft, caplog):
    expected = plain.generate("fox", **LONG).wait().token_ids
    target = services.target(tiny)
    client = services.gateway(target, self_draft)
    brake.engage()
    stream = client.generate("fox", **LONG)
    brake.allow(5)
    read(stream, 5)
    target.stop()
    brake.release()
    assert b"not serving" in draftwire("health", "--address", client.address).stderr
    services.target(tiny, port=target.port, max_model_len=500)
    assert stream.wait().token_ids == expected
    assert client.info().max_model_len == 500
    assert "the context is now 500" in caplog.text
    assert draftwire("health", "--address", client.address).returncode == 0


def test_a_target_that_stays_away_or_returns_changed_fails_requests(services, tiny, tiny_draft):
    target = services.target(tiny)
    client = services.gateway(target, target_timeout=0.2)

    def failure():
        with pytest.raises(DraftwireError) as error:
            client.generate("fox").wait()
        assert error.value.code == grpc.StatusCode.UNAVAILABLE
        return str(error.value)

    target.stop()
    assert "no target has been up" in failure()
    services.target(tiny_draft, port=target.port)
    eventually(lambda: "its numerics_id is" in failure())


def test_a_failed_step_fails_its_request_and_not_the_gateway(plain, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "forward", lambda *_: 1 / 0)
        with pytest.raises(DraftwireError, match="ZeroDivisionError") as error:
            plain.generate("fox").wait()
    assert error.value.code == grpc.StatusCode.INTERNAL
    assert len(plain.generate("fox", max_tokens=3).wait().token_ids) == 3


def test_a_reader_that_never_reads_holds_up_nobody(speculative, plain):
    # Megabytes of logprobs, far past what gRPC buffers.
    unread = speculative.generate("fox", n=8, logprobs=20, ignore_eos=True, **LONG)
    eventually(lambda: speculative.info().running_requests)
    assert_same_as_plain(speculative, plain, [("dog", LONG)])
    eventually(lambda: not speculative.info().running_requests, 60)
    assert [len(choice.logprobs) for choice in unread.wait().choices] == [400] * 8


def test_long_prompts_being_tokenized_hold_up_nobody(plain, monkeypatch):
    gate, encode = threading.Event(), TextCodec.encode
    monkeypatch.setattr(
        TextCodec,
        "encode",
        lambda c, text, **o: (len(text) < 99 or gate.wait(60)) and encode(c, text, **o),
    )
    slow = [plain.generate("the fox " * 200, max_tokens=1) for _ in range(20)]
    assert len(plain.generate("fox", max_tokens=9, timeout=30).wait().token_ids) == 9
    gate.set()
    assert all(stream.wait().token_ids for stream in slow)
