"""Heads through the three services.

A miswired head still gives the right text. So these tests also check that every tree is the one
that the head would grow from scratch, on hidden states that came straight from the target.
"""

import asyncio
import random
from dataclasses import replace
from functools import cache

import pytest

from draftwire.errors import StartupError
from draftwire.v1 import target_pb2
from draftwire.worker.sequence_table import SequenceKey
from draftwire_draft.drafters import load_drafter, paged
from draftwire_draft.drafters.head import HeadDrafter
from draftwire_draft.trees.best_first import BestFirst
from draftwire_engine.kv_layouts.pages import KvShape
from draftwire_engine.options import EngineOptions
from draftwire_engine.platform import device
from draftwire_gateway.workers import hidden_states as gateway_states
from draftwire_target.verify import hidden_states as target_states
from draftwire_target.verify import transfers
from draftwire_target.verify.step import Verifier
from draftwire_target.worker import TargetWorker
from tests.support.checkpoints import random_llama, save
from tests.support.engines import load
from tests.support.graphs import Capture
from tests.support.heads import FIXTURES, TARGET, gemma_with_assistant
from tests.support.mtp import with_mtp
from tests.support.services import draft_info, eventually, is_idle, scrape, target_info
from tests.support.workloads import assert_same_as_plain

pytestmark = pytest.mark.usefixtures("full_size_passes")
KINDS = ["eagle1", "eagle3-specforge", "dflash-zlab-sliding", "dspark-speculators", "assistant"]
ROW_BYTES = 3 * 32 * 2  # For the default head.


def hot(seed, **options):
    """Enough noise that even a random head is often right."""
    return {"temperature": 2, "seed": seed, "max_tokens": 40, "ignore_eos": True} | options


def prompt(seed, length):
    return random.Random(seed).choices(range(3, 96), k=length)


class Audit:
    """Notes every tree that a head grows, to grow it again on an empty cache."""

    def __init__(self, monkeypatch, target, head):
        self.target, self.head, self.trees = target, head, []
        self._propose = HeadDrafter.propose

        def propose(drafter, jobs):
            trees = self._propose(drafter, jobs)
            for job, tree in zip(jobs, trees, strict=True):
                if job.node_budget:
                    self.trees.append(
                        (list(drafter._sequences.tokens_of(job.update.key)), job, tree)
                    )
            return trees

        monkeypatch.setattr(HeadDrafter, "propose", propose)

    def check(self, at_least):
        eager = {"enforce_eager": True}
        drafter = load_drafter(self.head, EngineOptions(**eager), target_model=self.target)
        worker, key = TargetWorker(load(self.target, **eager), 256, None), SequenceKey(0, 0)
        assert len(self.trees) >= at_least
        for tokens, job, tree in random.Random(0).sample(self.trees, min(len(self.trees), 40)):
            item = {
                "update": {"token_ids": tokens[:-1], "sampling": {"top_p": 1}},
                "return_aux_hidden_states": True,
            }
            request = target_pb2.VerifyRequest(items=[item], aux_spec=drafter.describe().aux_spec)
            rows = worker.run([(0, request)])[0].results[0].aux_hidden_states.rows
            job = replace(
                job,
                update=replace(job.update, key=key, start=0, token_ids=tokens),
                aux_hidden_states=rows,
            )
            assert drafter.reserve(job)
            [again] = self._propose(drafter, [job])
            assert again.token_ids == tree.token_ids
            assert again.probs == pytest.approx(tree.probs, rel=1e-4)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return gemma_with_assistant(tmp_path_factory.mktemp("gemma"), clustered=True)[:2]


class Cluster:
    def __init__(self, services, monkeypatch, plain, target, head):
        self.services, self.model, self.head = services, target, head
        self.audit = Audit(monkeypatch, target, head)
        self.plain = plain

    def start(self, target=None, draft=None, **gateway):
        self.target = self.services.target(self.model, **target or {})
        self.draft = self.services.draft(self.head, target_model=self.model, **draft or {})
        gateway.setdefault("num_speculative_tokens", 5)  # A random head would not pay.
        self.client = self.services.gateway(self.target, self.draft, **gateway)

    def ask(self, *requests):
        return [
            each.finish for each in assert_same_as_plain(self.client, self.plain, list(requests))
        ]

    def metric(self, name):
        return scrape(self.client.url)[(name,)]


@pytest.fixture(scope="module")
def plain_of(lasting_services):
    @cache
    def plain_of(model):
        return lasting_services.gateway(lasting_services.target(model, enable_prefix_caching=False))

    return plain_of


@pytest.fixture
def cluster(request, services, monkeypatch, plain_of):
    name = getattr(request, "param", "eagle3-specforge")
    if name.startswith("mtp-"):
        pair = with_mtp(name.removeprefix("mtp-"), request.getfixturevalue("tmp_path")), "mtp"
    elif name == "assistant":
        pair = request.getfixturevalue("gemma")
    else:
        pair = TARGET, str(FIXTURES / name)
    return Cluster(services, monkeypatch, plain_of(pair[0]), *pair)


every_kind = pytest.mark.parametrize("cluster", KINDS, indirect=True)
# A pass for each token, and a pass for a block. Both score a part of the vocabulary.
both_styles = pytest.mark.parametrize(
    "cluster", ["eagle3-specforge", "dspark-speculators"], indirect=True
)


def accepted(finishes):
    return sum(each.speculation.accepted_draft_tokens for each in finishes)


@every_kind
def test_a_batch_with_chunked_prompts_and_penalties(cluster):
    cluster.start(target={"max_num_batched_tokens": 48}, num_speculative_tokens=7)
    requests = [(prompt(n, n), hot(n, presence_penalty=n % 2)) for n in (1, 2, 33, 150)]
    assert accepted(cluster.ask(*requests, ([5, 6], {"max_tokens": 9}))) > 10
    assert cluster.metric("draftwire_recalled_tokens_total") == 0
    eventually(
        lambda: (
            is_idle(target_info(cluster.target.address))
            and is_idle(draft_info(cluster.draft.address))
        )
    )
    cluster.audit.check(40)


@every_kind
def test_a_prefix_hit_keeps_the_acceptance_of_a_cold_start(cluster):
    cluster.start(num_speculative_tokens=5)
    (cold,), (warm,) = (cluster.ask((prompt(0, 100), hot(0))) for _ in range(2))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 98)
    assert accepted([warm]) >= accepted([cold]) > 0  # The first answer drafts too.
    cluster.ask((prompt(0, 70) + prompt(1, 20), hot(1)))
    assert cluster.metric("draftwire_recalled_tokens_total") == 0
    cluster.audit.check(30)


@every_kind
def test_a_new_drafter_gets_the_hidden_states_of_a_prefix_that_only_the_target_has(cluster):
    cluster.start(target={"max_num_batched_tokens": 48})
    cluster.ask((prompt(0, 150), hot(0, num_speculative_tokens=0)))
    [finish] = cluster.ask((prompt(0, 150), hot(0)))
    assert finish.cached_tokens == cluster.metric("draftwire_recalled_tokens_total") == 148
    fallbacks = finish.speculation.fallback_rounds
    assert fallbacks == {"draft_behind": 3}
    cluster.audit.check(10)


def test_a_drafter_that_restarts_mid_stream_drafts_as_before(cluster, brake, services):
    cluster.start()
    request = prompt(0, 40), hot(0, max_tokens=150)
    expected = cluster.plain.generate(request[0], **request[1]).wait().token_ids
    brake.engage()
    stream = cluster.client.generate(request[0], **request[1])
    brake.allow(5)
    chunks = iter(stream)
    for _ in range(5):
        next(chunks)
    cluster.draft.stop()
    eventually(lambda: not cluster.client.info().drafter)
    services.draft(cluster.head, target_model=cluster.model, port=cluster.draft.port)
    eventually(lambda: cluster.client.info().drafter)
    cluster.audit.trees.clear()
    brake.release()
    assert stream.wait().token_ids == expected
    assert cluster.metric("draftwire_recalled_tokens_total") >= 44
    cluster.audit.check(30)


def test_preempted_requests_draft_as_before(cluster):
    cluster.start(
        target={
            "kv_cache_memory_bytes": 9 * 32 * load(TARGET).ops.kv_bytes_per_token(KvShape(2, 8)) * 8
        }
    )
    cluster.ask(*((prompt(seed, 20), hot(seed, max_tokens=120)) for seed in range(4)))
    assert cluster.metric("vllm:num_preemptions_total") > 0
    cluster.audit.check(100)


def limit_hidden_states(monkeypatch, held_rows):
    for module in (gateway_states, target_states):
        monkeypatch.setattr(module, "MAX_HIDDEN_STATE_BYTES", 24 * ROW_BYTES)
    monkeypatch.setattr(gateway_states, "_MAX_HELD_BYTES", held_rows * ROW_BYTES)


def test_hidden_states_past_the_limits_are_split_or_made_again(cluster, monkeypatch):
    limit_hidden_states(monkeypatch, held_rows=40)
    sizes, run = [], TargetWorker.run

    def measured(worker, batches):
        [response] = run(worker, batches)
        pieces = [*response.recomputed, *(each.aux_hidden_states for each in response.results)]
        sizes.append(sum(len(each.rows) for each in pieces))
        return [response]

    monkeypatch.setattr(TargetWorker, "run", measured)
    cluster.start()
    assert accepted(cluster.ask(*((prompt(seed, 180), hot(seed)) for seed in range(3)))) > 5
    assert 18 * ROW_BYTES <= max(sizes) <= 24 * ROW_BYTES
    monkeypatch.undo()
    cluster.audit.check(40)


def test_a_long_prompt_is_run_once_after_a_short_prefix_hit_and_beside_a_tree(cluster, monkeypatch):
    limit_hidden_states(monkeypatch, held_rows=60)
    cluster.start()
    cluster.ask(([4, 5, 6], hot(0)))
    cluster.ask(([7], hot(1, temperature=20)), ([4, 5, 6, *prompt(0, 200)], hot(2)))
    assert cluster.metric("draftwire_recalled_tokens_total") == 0


def send_prompts_apart(monkeypatch):
    monkeypatch.setattr(target_states, "_MAX_INLINE_PROMPT_BYTES", 8 * ROW_BYTES)
    monkeypatch.setattr(transfers, "_PIECE_BYTES", 7 * ROW_BYTES)


def test_tokens_do_not_wait_for_a_long_prompts_hidden_states_and_the_head_does(
    cluster, brake, services, monkeypatch
):
    send_prompts_apart(monkeypatch)
    gate, arrived = asyncio.Event(), set()
    read, add = transfers.Transfers.read, gateway_states.HiddenStateBuffer.add

    async def gated(*given):
        await gate.wait()
        async for piece in read(*given):
            yield piece

    def noted(*given):
        arrived.update(positions := add(*given))
        return positions

    monkeypatch.setattr(transfers.Transfers, "read", gated)
    monkeypatch.setattr(gateway_states.HiddenStateBuffer, "add", noted)
    cluster.start()
    tokens, options = prompt(0, 100), hot(0)
    expected = cluster.plain.generate(tokens, **options).wait().token_ids
    brake.engage()
    stream = cluster.client.generate(tokens, timeout=30, **options)
    brake.allow(5)
    chunks = iter(stream)
    while len(stream.token_ids) < 5:
        next(chunks)
    assert min(arrived) == len(tokens)
    assert not cluster.audit.trees
    services.loop.call_soon_threadsafe(gate.set)
    eventually(lambda: arrived >= set(range(len(tokens))))
    brake.release()
    assert stream.wait().token_ids == expected
    assert cluster.metric("draftwire_recalled_tokens_total") == 0
    monkeypatch.undo()
    cluster.audit.check(10)


def test_a_full_gateway_waits_for_hidden_states_and_recomputes_none(cluster, monkeypatch):
    send_prompts_apart(monkeypatch)
    limit_hidden_states(monkeypatch, held_rows=60)
    cluster.start()
    cluster.ask((prompt(0, 200), hot(0)))
    assert cluster.metric("draftwire_recalled_tokens_total") == 0


@pytest.mark.parametrize("fault", ["no room", "failure"])
def test_a_drafter_that_refuses_does_not_keep_the_target_recomputing(cluster, monkeypatch, fault):
    if fault == "no room":
        monkeypatch.setattr(HeadDrafter, "reserve", lambda *given: False)
    else:
        monkeypatch.setattr(HeadDrafter, "propose", lambda *given: 1 / 0)
    cluster.start()
    for _ in range(2):
        cluster.ask((prompt(0, 100), hot(0)))
    assert cluster.metric("draftwire_recalled_tokens_total") == 98


def test_several_choices_and_a_cancelled_stream(cluster):
    cluster.start()
    cancelled = cluster.client.generate(prompt(1, 30), **hot(1, max_tokens=200))
    next(iter(cancelled))
    cancelled.cancel()
    cluster.ask((prompt(0, 70), hot(0, n=3)))
    eventually(lambda: is_idle(draft_info(cluster.draft.address)))
    cluster.audit.check(60)


@pytest.mark.parametrize("cluster", ["assistant"], indirect=True)
def test_a_conversation_recomputes_no_more_than_its_last_round(cluster):
    cluster.start()
    with cluster.client.converse() as conversation:
        for seed in range(3):
            turn = conversation.generate([{"role": "user", "content": "fox"}], **hot(seed)).wait()
            assert not turn.finish.speculation.fallback_rounds
    assert turn.finish.cached_tokens > 15
    assert cluster.metric("draftwire_recalled_tokens_total") <= 12
    cluster.audit.check(40)


def test_draft_prefill_beside_the_targets(cluster, monkeypatch):
    monkeypatch.setattr(paged, "processor_names", lambda device: ["another machine"])
    cluster.start(target={"max_num_batched_tokens": 48})
    finishes = cluster.ask(*((prompt(seed, 70), hot(seed)) for seed in range(4)))
    assert all(accepted([each]) for each in finishes)
    cluster.audit.check(40)


@pytest.mark.parametrize("cluster", [*KINDS, "dflash2-zlab"], indirect=True)
def test_on_graphs(cluster, monkeypatch):
    capture, small = Capture(), {"max_cudagraph_capture_size": 16}
    monkeypatch.setattr(device, "graph_capture", lambda _: capture)
    cluster.start(target=small, draft=small, num_speculative_tokens=5)
    finishes = cluster.ask(*((prompt(seed, 5), hot(seed)) for seed in range(2)))
    assert all(each.speculation.graph_rounds == each.speculation.rounds for each in finishes)
    assert sum(isinstance(kind, BestFirst) for kind, _ in capture.replayed) > 10
    cluster.audit.check(20)


@pytest.mark.parametrize("cluster", ["eagle3-specforge"], indirect=True)
def test_a_target_captures_for_a_head_before_a_request_whichever_comes_last(cluster, monkeypatch):
    captured, keep = set(), Verifier.keep_aux_layers

    def note(verifier, layers):
        keep(verifier, layers)
        captured.add(verifier)

    monkeypatch.setattr(Verifier, "keep_aux_layers", note)
    services, model = cluster.services, cluster.model
    first, second = services.target(model), services.target(model)
    draft = services.draft(cluster.head, target_model=model)
    draft.stop()
    second.stop()
    services.gateway([first, second], draft)
    services.draft(cluster.head, port=draft.port, target_model=model)
    eventually(lambda: len(captured) == 1)
    services.target(model, port=second.port)
    eventually(lambda: len(captured) == 2)


@pytest.mark.parametrize("cluster", ["mtp-qwen3.5", "mtp-deepseek"], indirect=True)
def test_a_models_own_mtp_layer_on_graphs_and_after_a_prefix_hit(cluster, monkeypatch):
    capture, small = Capture(), {"max_cudagraph_capture_size": 8}
    monkeypatch.setattr(device, "graph_capture", lambda _: capture)
    cluster.start(target=small | {"max_num_batched_tokens": 48}, draft=small)
    assert cluster.client.info().drafter == "mtp"
    cluster.ask((prompt(0, 70), hot(0, max_tokens=2, num_speculative_tokens=0)))
    finishes = cluster.ask(*((prompt(0, n), hot(n, max_tokens=16)) for n in (5, 80)))
    assert finishes[1].cached_tokens > 0 < cluster.metric("draftwire_recalled_tokens_total")
    assert accepted(finishes) > 0
    assert any(isinstance(kind, BestFirst) for kind, _ in capture.replayed)
    cluster.audit.check(5)


@both_styles
def test_simulated_acceptance(cluster):
    cluster.start(target={"simulate_acceptance": 3})
    counts = cluster.client.generate([5, 6], **hot(0, max_tokens=31)).wait().finish.speculation
    assert (counts.rounds, counts.accepted_draft_tokens) == (11, 20)


@both_styles
def test_rejection_sampling(cluster):
    cluster.start(accept="rejection", num_speculative_tokens=20)
    assert accepted([cluster.client.generate([5, 6], **hot(0, max_tokens=80)).wait().finish]) > 3


@pytest.mark.parametrize("cluster", ["assistant"], indirect=True)
def test_structured_output(cluster):
    cluster.start()
    assert (
        accepted(cluster.ask(("fox", hot(0, regex="[a-z ]{60}", ignore_eos=False, max_tokens=70))))
        > 0
    )
    cluster.audit.check(10)


def test_a_block_too_short_for_the_simulation_is_refused(services):
    draft = services.draft(str(FIXTURES / "dflash-zlab"), target_model=TARGET)
    with pytest.raises(StartupError, match=r"drafts 4 tokens deep.*simulated 5\.5"):
        services.gateway(services.target(TARGET, simulate_acceptance=5.5), draft)


def test_a_gateway_refuses_a_head_that_was_loaded_for_another_target(services, tmp_path):
    draft = services.draft(str(FIXTURES / "eagle1"), target_model=TARGET)
    other = services.target(save(random_llama(), tmp_path, corpus=None))
    with pytest.raises(StartupError, match=r"loaded for .*hidden_size: 32.* is .*hidden_size: 72"):
        services.gateway(other, draft)
