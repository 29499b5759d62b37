"""What a request costs in messages, and a target that runs ahead of the gateway."""

import time

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from draftwire import DraftwireError
from draftwire.tracing import Tracing
from draftwire.worker.server import WorkerHost
from draftwire_gateway.outputs.processor import OutputProcessor
from draftwire_gateway.speculation import speculator
from draftwire_target import service
from tests.support.services import eventually, is_idle, target_info, wait_for_requests

FREE = {"ignore_eos": True, "temperature": 0.8, "seed": 1}


def watch_requests(monkeypatch, on_request):
    """Of the streams that open from now on."""
    answer = WorkerHost.answer

    async def watched(requests):
        async for request in requests:
            on_request(request)
            yield request

    monkeypatch.setattr(WorkerHost, "answer", lambda h, r, write: answer(h, watched(r), write))


def test_lookups_and_releases_ride_on_passes(services, brake, target, monkeypatch):
    watch_requests(monkeypatch, (seen := []).append)
    client = services.gateway(target, max_num_seqs=1)
    brake.engage()
    streams = [client.generate([7] * 40, max_tokens=20, **FREE) for _ in range(3)]
    wait_for_requests(client, 3)
    brake.release()
    assert [len(each.wait().token_ids) for each in streams] == [20] * 3
    eventually(lambda: len(seen) == 4)
    shapes = [(len(r.released_sequence_ids), len(r.lookups), r.max_steps) for r in seen]
    assert shapes == [(0, 1, 20), (1, 1, 20), (1, 1, 20), (1, 0, 0)]


@pytest.mark.parametrize("news", ["arrival", "cancel"])
def test_news_interrupts_the_targets_steps(services, brake, tiny, monkeypatch, news):
    watch_requests(monkeypatch, (seen := []).append)
    client = services.gateway(target := services.target(tiny))
    brake.engage()
    long = client.generate([1, 2], max_tokens=100, **FREE)
    brake.allow(2)
    next(iter(long))
    short = client.generate([3], max_tokens=1, timeout=30) if news == "arrival" else long.cancel()
    eventually(lambda: len(seen) >= 2)
    brake.allow(2)
    assert (
        short.wait().token_ids
        if short
        else eventually(lambda: is_idle(target_info(target.address)))
    )


def test_every_step_has_its_own_spans(services, tiny, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    exporter, serving = InMemorySpanExporter(), service.serving
    monkeypatch.setattr(service, "serving", lambda o, e, _: serving(o, e, Tracing("t", exporter)))
    client = services.gateway(services.target(tiny), tracing=Tracing("gateway", exporter))
    client.generate([1, 2], max_tokens=40, **FREE).wait()
    eventually(lambda: len(exporter.get_finished_spans()) == 2 + 3 * 40)
    spans = exporter.get_finished_spans()
    parents = sorted(each.parent.span_id for each in spans if each.name == "target.verify")
    assert parents == sorted({each.context.span_id for each in spans if each.name == "verify"})


def test_the_policy_gets_each_steps_own_time_though_they_are_read_together(
    services, target, self_draft, monkeypatch
):
    noted, computed, note_step = [], [], speculator.Speculator.note_step

    def watched(self, step):
        computed.append(step.rpc.response.timings.compute_seconds)
        if len(computed) == 3:
            time.sleep(0.05)  # The target goes on meanwhile.
        note_step(self, step)

    monkeypatch.setattr(
        speculator, "RoundOutcome", lambda _, __, seconds, *___: noted.append(seconds)
    )
    monkeypatch.setattr(speculator.Speculator, "note_step", watched)
    client = services.gateway(target, self_draft, num_speculative_tokens=3)
    client.generate([1, 2], max_tokens=30, num_speculative_tokens=0, **FREE).wait()
    assert len(noted) == 30
    assert all(ours >= theirs for ours, theirs in zip(noted, computed, strict=True))


def test_a_fault_in_one_requests_output_costs_the_others_nothing(
    services, brake, target, plain, monkeypatch
):
    expected, process = plain.generate([2], max_tokens=9, **FREE).wait(), OutputProcessor.process
    monkeypatch.setattr(
        OutputProcessor,
        "process",
        lambda p, *given: (
            1 / 0 if p.request.prompt == (1,) and p.token_ids[3:] else process(p, *given)
        ),
    )
    client, streams = services.gateway(target), []
    brake.engage()
    for token in (1, 2):
        streams.append(client.generate([token], max_tokens=9, timeout=30, **FREE))
        wait_for_requests(client, token)
    brake.release()
    with pytest.raises(DraftwireError, match="its log has the cause"):
        streams[0].wait()
    assert streams[1].wait().token_ids == expected.token_ids
