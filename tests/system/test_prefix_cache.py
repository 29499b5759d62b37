"""The prefix cache, conversations and a target that is short of KV."""

import random

import grpc
import pytest

from draftwire import AsyncClient, DraftwireError
from draftwire_draft.drafters import load_drafter
from draftwire_engine.options import EngineOptions
from tests.support.drafters import Watched
from tests.support.services import draft_info, eventually, is_idle, scrape, target_info
from tests.support.workloads import assert_same_as_plain, outcome

SAMPLED = {"max_tokens": 24, "temperature": 0.8, "seed": 3}


def kv_for(tokens):
    return {"kv_cache_memory_bytes": tokens * 448}


def tokens(seed, count):
    return random.Random(seed).choices(range(1, 290), k=count)


def user(text):
    return {"role": "user", "content": text}


def test_a_warm_prompt_costs_its_new_tokens_and_keeps_its_text_and_acceptance(
    services, plain, tiny, tiny_draft
):
    drafter = Watched(load_drafter(tiny_draft, EngineOptions()))
    fixed = {"num_speculative_tokens": 4}
    warm = services.gateway(services.target(tiny), services.draft(drafter), **fixed)
    off = {"enable_prefix_caching": False}
    cold = services.gateway(
        services.target(tiny, **off), services.draft(tiny_draft, **off), **fixed
    )
    prompt = tokens(0, 300)
    warm.generate([*prompt, 5, 6], max_tokens=3).wait()
    cold.generate([*prompt, 5, 6], max_tokens=3).wait()
    drafter.calls.clear()

    request = [([*prompt, 7, 8, 9], SAMPLED)]
    [hit], [miss] = (assert_same_as_plain(client, plain, request) for client in (warm, cold))
    assert (hit.finish.cached_tokens, miss.finish.cached_tokens) == (300, 0)
    assert drafter.calls[0][0].update.token_ids == [7, 8, 9, hit.token_ids[0]]
    assert hit.finish.speculation.accepted_draft_tokens > 0
    assert (
        hit.finish.speculation.acceptance_histogram == miss.finish.speculation.acceptance_histogram
    )


def test_each_turn_reuses_the_answers_before_it(services, plain, tiny, self_draft):
    client, history = services.gateway(services.target(tiny), self_draft), []
    for turn in range(5):
        prompt = history + tokens(turn, 20)
        [answer] = assert_same_as_plain(client, plain, [(prompt, SAMPLED)])
        # An answer's last token has never had a row.
        assert answer.finish.cached_tokens == max(len(history) - 1, 0)
        history = prompt + answer.token_ids


@pytest.mark.usefixtures("full_size_passes")
def test_eight_requests_on_kv_for_two_all_finish(services, plain, tiny):
    target, draft = services.target(tiny, **kv_for(256)), services.draft(tiny, **kv_for(256))
    client = services.gateway(target, draft)
    options = SAMPLED | {"max_tokens": 100, "logprobs": 1, "echo": True, "frequency_penalty": 0.5}
    assert_same_as_plain(client, plain, [(tokens(seed, 28), options) for seed in range(8)])

    eventually(lambda: is_idle(target_info(target.address)) and is_idle(draft_info(draft.address)))
    eventually(lambda: not scrape(client.url)["draftwire_kv_pages", "used", "draft"])
    metrics = scrape(client.url)
    assert metrics[("vllm:num_preemptions_total",)] > 0
    for worker in ("target", "draft"):
        free, cached = (metrics["draftwire_kv_pages", s, worker] for s in ("free", "cached"))
        assert (free + cached, cached > 0) == (8, True)


def test_a_long_prompt_is_prefilled_between_other_requests_rounds(services, brake, tiny):
    client = services.gateway(services.target(tiny, max_num_batched_tokens=16))
    brake.engage()
    short = client.generate([1], max_tokens=20)
    eventually(lambda: client.info().running_requests)
    long = client.generate(tokens(0, 480), max_tokens=1)
    eventually(lambda: client.info().waiting_requests or client.info().running_requests == 2)
    brake.allow(20)  # The long prompt needs 32.
    assert len(short.wait().token_ids) == 20
    brake.allow(25)
    assert len(long.wait().token_ids) == 1


def test_a_chat_conversation_equals_sending_the_whole_chat_each_time(speculative, plain):
    messages = []
    with speculative.converse() as conversation:
        for text in ("the fox", "the dog", "home"):
            answer = conversation.generate([user(text)], regex="[a-z ]{30}").wait()
            messages.append(user(text))
            expected = plain.generate(messages, regex="[a-z ]{30}").wait()
            assert (answer.start.prompt_token_ids, outcome(answer)) == (
                expected.start.prompt_token_ids,
                outcome(expected),
            )
            messages.append({"role": "assistant", "content": answer.text})


@pytest.mark.parametrize("timeout", [300, 0], ids=["held", "timed out"])
def test_a_conversations_kv_outlasts_other_traffic_until_its_timeout(
    services, plain, tiny, timeout
):
    target = services.target(tiny, **kv_for(320))
    client = services.gateway(target, conversation_timeout=timeout)
    with client.converse() as conversation:
        first = conversation.generate(tokens(0, 100), **SAMPLED).wait()
        eventually(lambda: target_info(target.address).load.sequences == bool(timeout))
        for seed in range(1, 6):
            client.generate(tokens(seed, 100), **SAMPLED).wait()
        second = conversation.generate([4, 5], **SAMPLED).wait()
    assert second.finish.cached_tokens == (123 if timeout else 0)
    whole = [*tokens(0, 100), *first.token_ids, 4, 5]
    assert outcome(second) == outcome(plain.generate(whole, **SAMPLED).wait())
    eventually(lambda: is_idle(target_info(target.address)))


@pytest.mark.parametrize(("length", "answer"), [(300, 10), (10, 300)], ids=["to start", "to grow"])
@pytest.mark.parametrize("gateways", [1, 2])
def test_an_idle_conversation_gives_way_to_a_request(
    services, plain, tiny, length, answer, gateways
):
    client = services.gateway(target := services.target(tiny, **kv_for(320)))
    with client.converse() as conversation:
        conversation.generate(tokens(0, 100), **SAMPLED).wait()
        request = tokens(1, length), {"max_tokens": answer, "timeout": 60}
        assert_same_as_plain(services.gateway(target) if gateways > 1 else client, plain, [request])
        assert len(conversation.generate("on", **SAMPLED).wait().token_ids) == 24


@pytest.mark.usefixtures("full_size_passes")
def test_idle_conversations_do_not_fill_the_drafter_or_evict_one_another(services, tiny):
    target = services.target(tiny, **kv_for(512))
    client = services.gateway(target, services.draft(tiny, **kv_for(288)))
    with client.converse() as first, client.converse() as second:
        first.generate(tokens(0, 30), max_tokens=3).wait()
        second.generate(tokens(1, 260), max_tokens=3).wait()
        second.generate([1], max_tokens=3).wait()
        answer = client.generate(tokens(2, 30), **SAMPLED).wait()
        assert not answer.finish.speculation.fallback_rounds
        eventually(lambda: target_info(target.address).load.sequences == 2)


def test_choices_whose_prompt_fits_only_once_run_together(services, brake, tiny):
    client = services.gateway(services.target(tiny, **kv_for(512)))
    brake.engage()
    stream = client.generate(tokens(0, 288), n=4, max_tokens=20, timeout=30)
    brake.allow(50)  # One after another they would take 80.
    assert [len(choice.token_ids) for choice in stream.wait().choices] == [20] * 4


def test_a_turn_that_fails_or_is_left_ends_its_conversation(services, speculative, target):
    async def converse():
        async with AsyncClient(speculative.address) as client:
            async with client.converse() as conversation:
                await conversation.generate("a", max_tokens=2).wait()
                with pytest.raises(DraftwireError, match="cannot mix") as error:
                    await conversation.generate([user("b")]).wait()
                assert error.value.code == grpc.StatusCode.INVALID_ARGUMENT
                with pytest.raises(DraftwireError, match="has ended"):
                    conversation.generate("c")
            async with client.converse() as conversation:
                await anext(aiter(conversation.generate("a")))
                with pytest.raises(DraftwireError, match="unread"):
                    conversation.generate("b")

    services.call(converse())
    eventually(lambda: is_idle(target_info(target.address)))
