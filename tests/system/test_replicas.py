"""Several targets, drafters and gateways: finding them, sharing work out, and losing them."""

import random
import socket
import threading
import time

import httpx
import openai
import pytest

from draftwire import DraftwireError
from draftwire.errors import StartupError
from draftwire_gateway.fleet import discovery
from draftwire_gateway.structured.constraint import Constraint
from draftwire_gateway.workers.replica import TargetReplica
from draftwire_target.worker import TargetWorker
from tests.support.drafters import Modelless
from tests.support.services import (
    HOST,
    draft_info,
    eventually,
    is_idle,
    scrape,
    target_info,
    wait_for_requests,
)
from tests.support.workloads import any_request, assert_same_as_plain, outcome

LONG = {"max_tokens": 200, "temperature": 0.8, "seed": 5}
POISON = 329


@pytest.fixture(autouse=True)
def _quick_looks(monkeypatch):
    monkeypatch.setattr(discovery, "_RESOLVE_SECONDS", 0.05)
    monkeypatch.setattr(discovery, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(
        TargetReplica, "_stall_seconds", lambda *_: 60
    )  # Or the brake would be a stall.


@pytest.fixture
def pair(services, tiny):
    return [services.target(tiny), services.target(tiny)]


def sequences(targets):
    return [target_info(each.address).load.sequences for each in targets]


def test_requests_spread_by_load_that_of_other_gateways_too(services, brake, pair):
    brake.engage()
    first_only, both = services.gateway(pair[0]), services.gateway(pair)
    streams = [first_only.generate([1, 1], **LONG)]
    eventually(lambda: scrape(both.url)["draftwire_worker_sequences", "target"] == 1)
    streams.append(both.generate([2, 2], **LONG))
    eventually(lambda: sequences(pair) == [1, 1])
    streams += [both.generate([token], **LONG) for token in range(3, 11)]
    wait_for_requests(both, 9)
    for _ in range(20):  # Slowly, or one gateway's steps could take them all.
        brake.allow(1)
        time.sleep(0.02)
    eventually(lambda: sequences(pair) == [5, 5])


def test_a_prefix_goes_where_it_is_cached_through_any_gateway(services, pair):
    clients = [services.gateway(pair), services.gateway(pair[::-1])]
    prefixes = [random.Random(seed).choices(range(300), k=128) for seed in range(12)]
    for prefix in prefixes:
        clients[0].generate([*prefix, 1], max_tokens=1).wait()
    assert all(target_info(each.address).load.cached_kv_tokens for each in pair)
    for client in clients:
        eventually(lambda c=client: not scrape(c.url)["draftwire_worker_sequences", "target"])
        for prefix in prefixes:
            assert client.generate([*prefix, 2], max_tokens=1).wait().finish.cached_tokens == 128


def test_a_cached_prefix_outweighs_a_little_load_but_not_much(services, brake, pair):
    client, prefix = services.gateway(pair), [7] * 128
    client.generate([*prefix, 0], max_tokens=1).wait()
    pair.sort(key=lambda each: -target_info(each.address).load.cached_kv_tokens)
    eventually(lambda: sequences(pair) == [0, 0])
    brake.engage()
    streams = []
    for count, spread in ((2, [2, 0]), (6, [4, 4])):
        streams += [client.generate([*prefix, 1], **LONG) for _ in range(count)]
        wait_for_requests(client, len(streams))
        brake.allow(20)
        eventually(lambda spread=spread: sequences(pair) == spread)


def test_a_name_is_looked_up_again_and_its_replicas_come_and_go(
    services, brake, plain, tiny, monkeypatch
):
    expected = plain.generate("fox", **LONG).wait().token_ids
    hosts, look_up = [HOST], socket.getaddrinfo

    def resolve(host, *rest, **options):
        if host != "targets.test":
            return look_up(host, *rest, **options)
        if not hosts:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [found for each in hosts for found in look_up(each, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    old = services.target(tiny)
    client = services.gateway(f"targets.test:{old.port}")
    brake.engage()
    running = client.generate("fox", **LONG)
    eventually(lambda: sequences([old]) == [1])
    new = services.target(tiny, host="127.0.0.2", port=old.port)
    hosts.append("127.0.0.2")
    eventually(lambda: client.info().targets == 2)
    hosts.remove(HOST)
    eventually(lambda: client.info().targets == 1)
    assert sequences([old, new]) == [1, 0]
    hosts.clear()
    brake.release()
    assert running.wait().token_ids == expected
    eventually(lambda: not target_info(old.address).status.streams)
    assert client.generate("fox", **LONG).wait().token_ids == expected
    assert target_info(new.address).load.cached_kv_tokens


def test_one_worker_with_two_addresses_counts_once(services, target):
    client = services.gateway([target, f"localhost:{target.port}"])
    assert client.info().targets == 1


@pytest.mark.parametrize("difference", ["model", "numerics"])
def test_a_replica_that_differs_is_refused(services, target, tiny, tiny_draft, difference, caplog):
    other = (
        services.target(tiny_draft)
        if difference == "model"
        else services.target(tiny, dtype="float16")
    )
    client = services.gateway([target, other])
    assert f"cannot use the target at {other.address}: its numerics_id" in caplog.text
    assert (client.info().targets, target_info(other.address).status.streams) == (1, 0)


def test_an_address_of_the_wrong_service_stops_the_gateway(services, self_draft):
    with pytest.raises(StartupError, match="not a target service"):
        services.gateway(self_draft)


@pytest.mark.usefixtures("full_size_passes")
def test_streams_of_every_kind_outlive_their_target(services, brake, plain, pair, self_draft):
    rng, prefixes = random.Random(0), [[]]
    requests = [any_request(rng, prefixes) for _ in range(24)]
    expected = [outcome(plain.generate(p, **options).wait()) for p, options in requests]
    client = services.gateway(pair, self_draft)
    brake.engage()
    streams = [client.generate(prompt, **options) for prompt, options in requests]
    wait_for_requests(client, 24)
    brake.allow(8)
    eventually(lambda: all(sequences(pair)))
    pair[0].stop()
    brake.release()
    assert [outcome(each.wait()) for each in streams] == expected
    assert scrape(client.url)[("draftwire_moved_requests_total",)] > 0
    eventually(lambda: is_idle(target_info(pair[1].address)))


def test_a_request_whose_masks_are_late_outlives_its_target(
    services, plain, pair, tiny, monkeypatch
):
    options = LONG | {"regex": "[a-z]{20}", "timeout": 30}
    expected, mask = plain.generate("fox", **options).wait(), Constraint.mask
    may_mask = threading.Event()
    monkeypatch.setattr(Constraint, "mask", lambda *given: may_mask.wait(30) and mask(*given))
    pair[1].stop()
    client = services.gateway(pair)
    stream = client.generate("fox", **options)
    eventually(lambda: client.info().running_requests)
    services.target(tiny, port=pair[1].port)
    pair[0].stop()
    eventually(lambda: scrape(client.url)[("draftwire_moved_requests_total",)])
    eventually(lambda: client.info().running_requests)
    time.sleep(0.1)  # For the new session to fall idle.
    may_mask.set()
    assert outcome(stream.wait()) == outcome(expected)


def test_health_says_when_the_only_target_takes_no_work(services, brake, tiny, monkeypatch):
    target = services.target(tiny)
    client = services.gateway(target)

    def health():
        return httpx.get(f"{client.url}/health").status_code

    monkeypatch.setattr(TargetReplica, "_stall_seconds", lambda *_: 0.05)
    brake.engage()
    stream = client.generate("fox", **LONG)
    eventually(lambda: health() == 503)
    monkeypatch.setattr(TargetReplica, "_stall_seconds", lambda *_: 60)
    eventually(lambda: health() == 200)
    target.drain()
    eventually(lambda: health() == 503)
    brake.release()
    assert len(stream.wait().token_ids) == LONG["max_tokens"]


def test_a_draining_target_finishes_what_it_has_and_gets_no_more(services, brake, plain, pair):
    expected = plain.generate("fox", **LONG).wait().token_ids
    client = services.gateway(pair)
    brake.engage()
    running = client.generate("fox", **LONG)
    eventually(lambda: any(sequences(pair)))
    pair.sort(key=lambda each: -target_info(each.address).load.sequences)
    drained = pair[0].drain()
    eventually(lambda: client.info().targets == 1)
    later = [client.generate("fox", **LONG) for _ in range(3)]
    brake.allow(10)
    eventually(lambda: sequences(pair) == [1, 3])
    assert not drained.done()
    brake.release()
    drained.result(30)
    assert [each.wait().token_ids for each in (running, *later)] == [expected] * 4
    assert scrape(client.url)[("draftwire_moved_requests_total",)] == 0


@pytest.mark.usefixtures("full_size_passes")
def test_targets_share_drafters_out_and_then_share_the_last(services, plain, pair, tiny):
    drafts = [services.draft(tiny), services.draft(tiny)]
    client = services.gateway(pair, drafts)
    eventually(lambda: [draft_info(each.address).status.streams for each in drafts] == [1, 1])
    drafts[0].drain().result(30)
    eventually(lambda: draft_info(drafts[1].address).status.streams == 2)
    answers = assert_same_as_plain(client, plain, [([n], LONG) for n in range(1, 5)])
    assert all(each.finish.speculation.rounds < 100 for each in answers)


def test_gateways_share_passes(services, plain, tiny, monkeypatch):
    sizes, run = [], TargetWorker.run

    def slow_run(worker, batches):
        if batches[0][1].items:
            sizes.append(len(batches))
            time.sleep(0.03)
        return run(worker, batches)

    expected = plain.generate("fox", max_tokens=40).wait().token_ids
    target = services.target(tiny)
    clients = [services.gateway(target) for _ in range(3)]
    monkeypatch.setattr(TargetWorker, "run", slow_run)
    streams = [client.generate("fox", max_tokens=40) for client in clients]
    assert [each.wait().token_ids for each in streams] == [expected] * 3
    assert 3 in sizes
    assert len(sizes) < 90  # Taking turns, they would need 120.


def test_a_request_that_fails_a_shared_pass_fails_alone(services, brake, plain, pair, monkeypatch):
    expected = plain.generate("fox", **LONG).wait().token_ids
    poisoned, verify = [], TargetWorker._verify

    def fail_on_poison(worker, admitted):
        if any(
            POISON in each.segment.token_ids[:1] and not each.segment.start for each in admitted
        ):
            poisoned.append(worker)
            raise RuntimeError("poison")
        return verify(worker, admitted)

    monkeypatch.setattr(TargetWorker, "_verify", fail_on_poison)
    client = services.gateway(pair)
    brake.engage()
    others = [client.generate("fox", **LONG) for _ in range(6)]
    bad = client.generate([POISON, 1])
    wait_for_requests(client, 7)
    brake.release()
    with pytest.raises(DraftwireError, match="poison"):
        bad.wait()
    assert [each.wait().token_ids for each in others] == [expected] * 6
    assert len(set(poisoned)) == 1
    poisoned.clear()
    with pytest.raises(openai.InternalServerError, match="poison"):
        openai.OpenAI(base_url=f"{client.url}/v1", api_key="-").completions.create(
            model="", prompt=[POISON, 1]
        )
    assert len(poisoned) == 1, "the client tried again"


def test_a_request_that_fails_the_drafter_alone_goes_without_it(services, plain, target):
    class Allergic(Modelless):
        failures = 0

        def propose(self, jobs):
            if any(job.update.sampling.seed == 13 for job in jobs):
                self.failures += 1
                raise RuntimeError("poison")
            return super().propose(jobs)

    drafter = Allergic()
    # On a busy machine the default policy would count some of these rounds as `does_not_pay`.
    client = services.gateway(target, services.draft(drafter), num_speculative_tokens=3)
    requests = [([3, 4] * 9, LONG | {"seed": seed}) for seed in (13, 1, 2)]
    bad, *good = (a.finish.speculation for a in assert_same_as_plain(client, plain, requests))
    assert drafter.failures == 2
    assert bad.fallback_rounds["draft_error"] > 190
    assert all(each.fallback_rounds["draft_error"] <= 1 for each in good)
