"""Clients whose gateway stops, and go on through another."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from itertools import islice

import grpc
import httpx
import pytest

from draftwire import AsyncClient, DraftwireError
from draftwire.client import gateways as client_gateways
from draftwire.client.options import build_request
from draftwire.v1 import gateway_pb2_grpc
from draftwire.v1.gateway_pb2 import Resume
from draftwire_gateway.errors import Overloaded, Unavailable
from draftwire_gateway.fleet.router import Router
from draftwire_gateway.gateway import Gateway
from tests.support.checkpoints import EOS
from tests.support.processes import free_port
from tests.support.services import HOST, eventually, wait_for_requests
from tests.support.workloads import any_request, outcome

LONG = {"max_tokens": 120, "temperature": 0.8, "frequency_penalty": 0.5}


def events_of(gateway, request):
    with grpc.insecure_channel(gateway.address) as channel:
        return list(gateway_pb2_grpc.GatewayServiceStub(channel).Generate(request))


@pytest.fixture
def gateways(services, target):
    return [services.gateway(target), services.gateway(target)]


def stop_the_busy_one(gateways):
    eventually(lambda: [each for each in gateways if each.info().running_requests])[
        0
    ].stop_gateway()


@pytest.mark.parametrize("seed", range(2))
def test_a_stream_that_breaks_at_any_event_is_whole(
    services, speculative, plain, seed, monkeypatch
):
    rng, prefixes, generate = random.Random(seed), [[]], Gateway.generate
    requests = [any_request(rng, prefixes) for _ in range(12)]
    expected = [plain.generate(prompt, **options).wait() for prompt, options in requests]

    async def breaking(*arguments):
        async with aclosing(generate(*arguments)) as events:
            async for event in events:
                yield event
                if rng.random() < (0.4 if event.HasField("chunk") else 0.05):
                    raise Unavailable("broken")

    monkeypatch.setattr(Gateway, "generate", breaking)
    monkeypatch.setattr(client_gateways, "_PAUSE_SECONDS", 0)
    client = services.client(speculative.address)
    for (prompt, options), whole in zip(requests, expected, strict=True):
        stream = client.generate(prompt, **options)
        lengths = {}
        for chunk in stream:
            assert chunk.text_offset == lengths.get(chunk.choice, 0)
            lengths[chunk.choice] = chunk.text_offset + len(chunk.text)
        assert outcome(stream) == outcome(whole)
        assert not options.get("echo") or stream.echo == whole.echo


def test_a_stream_with_a_drawn_seed_goes_on_at_the_other_gateway(services, brake, gateways, plain):
    brake.engage()
    stream = services.client([each.address for each in gateways]).generate("fox", **LONG)
    brake.allow(5)
    assert len(list(islice(stream, 5))) == 5
    stop_the_busy_one(gateways)
    brake.release()
    assert stream.wait().finish.speculation.rounds == len(stream.token_ids) - 5
    assert outcome(stream) == outcome(plain.generate("fox", seed=stream.start.seed, **LONG).wait())


def test_an_async_stream_waits_for_its_one_gateway_to_return(services, brake, target, plain):
    gateway = services.gateway(target)

    def restart():
        gateway.stop_gateway()
        brake.release()
        services.gateway(target, port=gateway.port)

    async def ask():
        async with AsyncClient(gateway.address) as client:
            async for _ in (stream := client.generate("fox", seed=1, **LONG)):
                if len(stream.token_ids) == 1:
                    restarting = asyncio.create_task(asyncio.to_thread(restart))
            await restarting
            return stream

    brake.engage()
    brake.allow(1)
    assert outcome(services.call(ask())) == outcome(plain.generate("fox", seed=1, **LONG).wait())


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_conversation_outlives_its_gateway_within_a_turn_and_between_two(
    services, brake, target, plain, is_chat
):
    turns = [[{"role": "user", "content": t}] if is_chat else t for t in ("fox", " dog", " home")]
    options = {"max_tokens": 20, "temperature": 0.8, "seed": 3, "presence_penalty": 1}
    with plain.converse() as conversation:
        expected = [outcome(conversation.generate(turn, **options).wait()) for turn in turns]
    gateway = services.gateway(target)
    with services.client(gateway.address).converse() as conversation:
        answers = [conversation.generate(turns[0], **options).wait()]
        gateway.drain_gateway().result(30)
        gateway.stop_gateway()
        gateway = services.gateway(target, port=gateway.port)
        brake.engage()
        brake.allow(3)
        answers.append(stream := conversation.generate(turns[1], **options))
        assert len(list(islice(stream, 3))) == 3
        gateway.stop_gateway()
        brake.release()
        services.gateway(target, port=gateway.port)
        stream.wait()
        answers.append(conversation.generate(turns[2], **options).wait())
    assert list(map(outcome, answers)) == expected


def test_a_draining_gateway_finishes_its_streams_and_takes_no_more(services, brake, target, plain):
    expected = plain.generate("fox", seed=1, **LONG).wait()
    gateway, body = services.gateway(target), {"prompt": "fox", "seed": 1, **LONG}
    brake.engage()
    stream = gateway.generate("fox", seed=1, **LONG)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(httpx.post, f"{gateway.url}/v1/completions", json=body, timeout=60)
        wait_for_requests(gateway, 2)
        drained = gateway.drain_gateway()
        with pytest.raises(TimeoutError):
            drained.result(0.7)
        with pytest.raises(DraftwireError):
            gateway.generate("fox").wait()
        with pytest.raises(httpx.ConnectError):
            httpx.get(f"{gateway.url}/health")
        brake.release()
        drained.result(30)
        gateway.stop_gateway()
    assert reply.result().json()["choices"][0]["text"] == stream.wait().text == expected.text


def test_a_client_does_not_wait_where_waiting_cannot_help(services, tiny):
    def failure(client):
        with pytest.raises(DraftwireError) as error:
            client.generate("fox", timeout=20).wait()
        assert error.value.code == grpc.StatusCode.UNAVAILABLE
        return str(error.value)

    assert "refused" in failure(services.client([f"{HOST}:{free_port()}"] * 2))
    target = services.target(tiny)
    client = services.client(services.gateway(target, target_timeout=0).address)
    client.generate("fox", max_tokens=1).wait()
    target.stop()
    assert "no target has been up" in failure(client)


def test_a_new_client_does_not_inherit_anothers_failure(services, target, monkeypatch):
    monkeypatch.setattr(
        client_gateways, "QUICK_RECONNECTS", [("grpc.initial_reconnect_backoff_ms", 60_000)]
    )
    address = f"{HOST}:{(port := free_port())}"
    with pytest.raises(DraftwireError, match="refused"):
        services.client(address).info()
    services.gateway(target, port=port)
    assert services.client(address).info().targets == 1


def test_a_stream_under_way_waits_out_each_break_and_a_full_queue(services, plain, monkeypatch):
    expected, generate = plain.generate("fox", seed=1, **LONG).wait(), Gateway.generate
    # The seconds that each call waits after its start, and how it then fails.
    calls = [(0, Unavailable), (None, Overloaded), (1.1, Unavailable)]

    async def troubled(*arguments):
        seconds, error = calls.pop(0) if calls else (0, None)
        async with aclosing(generate(*arguments)) as events:
            if error and seconds is not None:
                yield await anext(events)
                await asyncio.sleep(seconds)
            if error:
                raise error("trouble")
            async for event in events:
                yield event

    monkeypatch.setattr(Gateway, "generate", troubled)
    client = services.client(plain.address, resume_timeout=1)
    assert outcome(client.generate("fox", seed=1, **LONG).wait()) == outcome(expected)
    calls.append((None, Overloaded))
    with pytest.raises(DraftwireError, match="trouble"):
        client.generate("fox").wait()


def test_closing_an_async_client_fails_its_readers_without_cancelling_them(services, brake, plain):
    async def close_while_reading():
        async with AsyncClient(plain.address) as client:
            await anext(aiter(stream := client.generate("fox", **LONG)))
            reading = asyncio.create_task(stream.wait())
            await asyncio.sleep(0.05)
        await asyncio.wait([reading])
        return reading.exception().code

    brake.engage()
    brake.allow(1)
    assert services.call(close_while_reading()) == grpc.StatusCode.CANCELLED


def test_a_request_that_breaks_every_call_is_given_up(services, plain, monkeypatch):
    calls = []
    monkeypatch.setattr(Router, "add", lambda _, s: calls.append(s.abort(Unavailable("broken"))))
    with pytest.raises(DraftwireError, match="broken"):
        services.client(plain.address).generate("fox", timeout=20).wait()
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("resume", "options", "status", "cause"),
    [
        ({"numerics_id": "other"}, {}, "FAILED_PRECONDITION", "same text"),
        ({}, {"seed": None}, "INVALID_ARGUMENT", "needs the seed"),
        ({"answers": [{"ids": [9999]}]}, {}, "INVALID_ARGUMENT", "outside the vocabulary"),
        ({"prompt_token_ids": [9999]}, {}, "INVALID_ARGUMENT", "outside the vocabulary"),
        ({"answers": [{}, {}]}, {}, "INVALID_ARGUMENT", "more than n"),
        ({"answers": [{"ids": [1, EOS, 1]}]}, {}, "INVALID_ARGUMENT", "ends after 2"),
        ({"answers": [{"ids": [1] * 600}]}, {}, "INVALID_ARGUMENT", "ends after"),
        ({"answers": [{"ids": [1]}]}, {"echo": True}, "INVALID_ARGUMENT", "echo"),
        ({"answers": [{"ids": [1]}]}, {"regex": "a+"}, "INVALID_ARGUMENT", "cannot follow"),
    ],
)
def test_a_resume_that_cannot_be_is_refused(plain, resume, options, status, cause):
    request = build_request("fox", {"seed": 1} | options)
    request.resume.CopyFrom(Resume(**{"numerics_id": plain.info().numerics_id} | resume))
    with pytest.raises(grpc.RpcError, match=cause) as error:
        events_of(plain, request)
    assert error.value.code().name == status
