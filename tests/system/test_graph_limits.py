"""Every rung of the fallback ladder, through the real services, with captures made to fail.

A "graph" here runs its step again over the same static, padded buffers, into the same outputs.
That such a step can be captured is the business of tests/gpu/test_capture_safety.py.
"""

import os
import random

import pytest
import torch
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from draftwire.tracing import Tracing
from draftwire_engine import graphs
from draftwire_engine.engine import Engine
from draftwire_engine.platform import device
from draftwire_target import worker as target_worker
from draftwire_target.verify.step import Step, Verifier
from tests.support.engines import load, run, segment
from tests.support.graphs import Capture
from tests.support.services import draft_info, eventually, target_info
from tests.support.workloads import any_request, assert_same_as_plain, mixed_requests

ONE = [("fox", {"max_tokens": 60, "temperature": 0.8, "seed": 1})]


@pytest.fixture
def capture(monkeypatch, plain, self_draft):
    """For services that start after it. `plain` and `self_draft` have no graphs."""
    capture = Capture()
    monkeypatch.setattr(device, "graph_capture", lambda _: capture)
    return capture


@pytest.fixture
def serve(services, capture, tiny, self_draft):
    def serve(tracing=None, **options):
        target = services.target(tiny, max_cudagraph_capture_size=16, **options)
        capture.replayed.clear()
        client = services.gateway(target, self_draft, num_speculative_tokens=7, tracing=tracing)
        return client, target

    return serve


def counts_of(client, plain):
    return assert_same_as_plain(client, plain, ONE)[0].finish.speculation


def out_of_memory_above(limit):
    return lambda kind, rows: rows > limit and torch.OutOfMemoryError("CUDA out of memory")


def test_trees_that_fit_run_on_graphs(serve, capture, plain):
    client, target = serve()
    listed = target_info(target.address).graphs
    assert [(shape.rows, shape.captured) for shape in listed.verify] == [
        (n, True) for n in (2, 4, 8, 16)
    ]
    assert [shape.rows for shape in listed.plain] == [1, 2, 4, 8, 16]
    counts = counts_of(client, plain)
    assert (counts.graph_rounds, counts.fallback_rounds) == (counts.rounds, {})
    assert (Step.VERIFY, 8) in capture.replayed


def test_requests_with_any_options_stay_on_graphs(serve, plain):
    client, rng, prefixes = serve()[0], random.Random(0), [[]]
    for _ in range(12):
        answers = assert_same_as_plain(client, plain, [any_request(rng, prefixes) for _ in "ab"])
        counts = [answer.finish.speculation for answer in answers]
        assert all(each.graph_rounds >= each.rounds - 1 for each in counts)


def test_prompt_logprobs_on_both_sides_of_the_largest_graph(serve, plain):
    client, options = serve()[0], {"max_tokens": 3, "echo": True, "logprobs": 2}
    for prompt in ([5] * length for length in range(14, 20)):
        ours, expected = (each.generate(prompt, **options).wait() for each in (client, plain))
        assert ours.echo == expected.echo


def test_prompts_of_every_length_around_the_buckets(serve, plain):
    client, _ = serve()
    for length in range(1, 20):
        [answer] = assert_same_as_plain(client, plain, [([length] * length, {"max_tokens": 9})])
        counts = answer.finish.speculation
        assert counts.rounds - counts.graph_rounds == (length > 16)


def test_a_prompt_that_does_not_fit_takes_its_own_pass_and_is_no_fallback(serve, brake, plain):
    client, _ = serve()
    long_prompt = [7] * 400
    expected = [
        plain.generate(each, max_tokens=50).wait().token_ids for each in ("fox", long_prompt)
    ]
    brake.engage()
    decoding = client.generate("fox", max_tokens=50)
    eventually(lambda: client.info().running_requests)
    prefilling = client.generate(long_prompt, max_tokens=50)
    eventually(lambda: client.info().waiting_requests)
    brake.release()
    assert [decoding.wait().token_ids, prefilling.wait().token_ids] == expected
    counts = decoding.finish.speculation
    assert counts.graph_rounds == counts.rounds
    assert not any(reason.startswith("graph") for reason in counts.fallback_rounds)


def test_a_split_batch_keeps_the_logits_of_both_its_passes(capture, tiny):
    engine = load(tiny, max_cudagraph_capture_size=16)
    verifier = Verifier(engine)
    segments = [segment(engine, n, 0, [n] * (10 if n == 4 else 1)) for n in range(10)]
    outputs = verifier.verify(segments)
    assert [output.on_graph for output in outputs] == [n != 4 for n in range(10)]
    assert torch.equal(torch.cat([output.logits for output in outputs]), run(engine, *segments))


def test_trees_shrink_to_the_graphs_that_memory_allowed_and_grow_when_it_is_back(
    serve, capture, plain, monkeypatch, caplog
):
    monkeypatch.setattr(graphs, "RETRY_SECONDS", 0)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    capture.failure, exporter = out_of_memory_above(4), InMemorySpanExporter()
    client, _ = serve(Tracing("gateway", exporter))
    counts = counts_of(client, plain)
    assert counts.fallback_rounds.keys() == {"graph_smaller_trees"}
    assert counts.graph_rounds == counts.rounds
    assert 0 < counts.accepted_draft_tokens <= counts.proposed_draft_tokens <= 3 * counts.rounds

    assert (
        "could not capture 4 of 9 graphs, the smallest of 8 rows: OutOfMemoryError" in caplog.text
    )
    assert caplog.text.count("falling back: graph_smaller_trees") == 1
    eventually(lambda: any(span.name == "generate" for span in exporter.get_finished_spans()))
    attributes = [span.attributes for span in exporter.get_finished_spans()]
    assert any(each.get("draftwire.fallback") == "graph_smaller_trees" for each in attributes)
    assert any(each.get("draftwire.can_run_cuda_graph") for each in attributes)

    capture.failure = out_of_memory_above(99)
    eventually(lambda: not counts_of(client, plain).fallback_rounds)


@pytest.mark.parametrize("plain_graphs", [True, False])
def test_with_no_verify_graph_decoding_is_plain(serve, capture, plain, plain_graphs):
    unsupported = RuntimeError("operation not permitted when stream is capturing")
    capture.failure = lambda kind, rows: (kind is Step.VERIFY or not plain_graphs) and unsupported
    counts = counts_of(serve()[0], plain)
    assert (counts.fallback_rounds, counts.proposed_draft_tokens) == (
        {"graph_capture_failed": 58},
        0,
    )
    assert counts.graph_rounds == (60 if plain_graphs else 0)


def test_a_batch_that_outgrows_the_graphs_goes_down_the_ladder_and_back_up(serve, brake, plain):
    client, _ = serve()
    lengths = [300, *range(10, 200, 10)]
    expected = [plain.generate([n], max_tokens=n).wait().token_ids for n in lengths]
    brake.engage()
    streams = [client.generate([n], max_tokens=n, temperature=1, top_k=1) for n in lengths]
    eventually(lambda: (info := client.info()).running_requests + info.waiting_requests == 20)
    brake.release()
    chunks = list(streams[0])
    assert [stream.wait().token_ids for stream in streams] == expected

    counts = streams[0].finish.speculation
    assert {"graph_batch_too_large", "graph_smaller_trees"} <= counts.fallback_rounds.keys()
    # Past 16 requests not even a plain graph fits; from 9 to 16 one does.
    assert 0 < counts.rounds - counts.graph_rounds < counts.fallback_rounds["graph_batch_too_large"]
    assert max(chunk.drafted_tokens for chunk in chunks[-10:]) > 3


def test_enforce_eager_skips_graphs_and_keeps_speculating(serve, capture, plain):
    capture.failure = out_of_memory_above(0)
    client, target = serve(enforce_eager=True)
    counts = counts_of(client, plain)
    assert (counts.graph_rounds, counts.fallback_rounds) == (0, {})
    assert counts.accepted_draft_tokens > 20
    assert not target_info(target.address).graphs.verify


@pytest.mark.parametrize("nodes", [2, 5, 20])
def test_a_drafter_on_graphs_proposes_what_it_would_without(
    services, capture, target, plain, tiny_draft, nodes
):
    requests, accepted = mixed_requests(random.Random(nodes), 3), []
    for limit in (999, 0):
        capture.failure, capture.replayed = out_of_memory_above(limit), []
        draft = services.draft(tiny_draft)
        assert {shape.captured for shape in draft_info(draft.address).graphs} == {limit > 0}
        client = services.gateway(target, draft, num_speculative_tokens=nodes)
        assert_same_as_plain(client, plain, requests)
        accepted.append(counts_of(client, plain).accepted_draft_tokens)
        assert bool(capture.replayed) == (limit > 0)
    assert accepted[0] == accepted[1] > 0


def test_a_fault_on_the_device_ends_the_worker(services, tiny, monkeypatch):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    client, exits = services.gateway(services.target(tiny)), []
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "forward", fault)
        patch.setattr(torch.cuda, "synchronize", fault)
        patch.setattr(
            target_worker, "synchronize", lambda _: device.synchronize(torch.device("cuda"))
        )
        patch.setattr(os, "_exit", lambda status: exits.append(status) or 1 / 0)
        with client.generate("fox", max_tokens=3):  # A stream that is dropped is cancelled.
            assert eventually(lambda: exits)[0] == 1
