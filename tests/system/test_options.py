"""Each option does what transformers says, and does the same at every node of a tree."""

import json
import random
from collections import Counter

import pytest
import torch
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    NoBadWordsLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
)

from draftwire import DraftwireError
from draftwire.v1.gateway_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tests.support.checkpoints import EOS, random_llama, save
from tests.support.services import draft_info, eventually, is_idle, target_info
from tests.support.workloads import any_request, assert_same_as_plain, outcome

PROMPT = [9, 8, 7, 9]


@pytest.fixture(scope="module")
def logits_after(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32).requires_grad_(False)
    return lambda token_ids: model(torch.tensor([token_ids])).logits[0]


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": -2},
        {"frequency_penalty": 2, "logit_bias": {5: 20, 6: 15}},
        {"presence_penalty": -1.5},
        {"repetition_penalty": 0.6},
        {"repetition_penalty": 1.8, "presence_penalty": 1, "logit_bias": {9: 8, 7: 7}},
    ],
    ids=str,
)
def test_penalties_count_a_nodes_own_ancestors(speculative, plain, logits_after, options):
    [answer] = assert_same_as_plain(speculative, plain, [(PROMPT, {"max_tokens": 30, **options})])
    assert answer.token_ids != plain.generate(PROMPT, max_tokens=30).wait().token_ids
    assert answer.finish.speculation.rounds < 15  # The drafter applies them too.

    repetition = RepetitionPenaltyLogitsProcessor(float(options.get("repetition_penalty", 1)))
    for length, token in enumerate(answer.token_ids):
        so_far = PROMPT + answer.token_ids[:length]
        logits = logits_after(so_far)[-1]
        for biased, bias in options.get("logit_bias", {}).items():
            logits[biased] += bias
        logits = repetition(torch.tensor([so_far]), logits[None])[0]
        for seen, count in Counter(answer.token_ids[:length]).items():
            logits[seen] -= count * options.get("frequency_penalty", 0)
            logits[seen] -= options.get("presence_penalty", 0)
        assert logits[token] > logits.max() - 0.02


def test_min_p_and_bias_reach_every_node(speculative, plain):
    greedy = plain.generate(PROMPT, max_tokens=40).wait().token_ids
    sampled = {"max_tokens": 40, "temperature": 1, "seed": 3}
    assert speculative.generate(PROMPT, min_p=1, **sampled).wait().token_ids == greedy
    banned = dict.fromkeys(range(0, 330, 2), -100)
    [answer] = assert_same_as_plain(
        speculative, plain, [(PROMPT, {"logit_bias": banned, **sampled})]
    )
    assert not banned.keys() & set(answer.token_ids)


def test_bad_words_ban_what_transformers_bans(speculative, plain, tiny, logits_after):
    tokenizer, options = AutoTokenizer.from_pretrained(tiny), {"max_tokens": 24, "ignore_eos": True}
    options["allowed_token_ids"] = allowed = tokenizer.convert_tokens_to_ids(list("#$%&*"))
    free = plain.generate(PROMPT, **options).wait()
    words = [free.text[:2], free.text[5:8], min(set("#$%&*") - {free.text[0]})]
    [answer] = assert_same_as_plain(speculative, plain, [(PROMPT, options | {"bad_words": words})])
    assert not any(word in answer.text for word in words)
    assert answer.finish.speculation.rounds < 15
    ban = NoBadWordsLogitsProcessor([tokenizer.encode(word) for word in words])
    for length, token in enumerate(answer.token_ids):
        so_far = PROMPT + answer.token_ids[:length]
        logits = ban(torch.tensor([so_far]), logits_after(so_far)[-1:])[0]
        assert token in allowed
        assert logits[token] > logits[allowed].max() - 0.02


def test_allowed_tokens_bind_only_their_own_request(speculative, plain):
    sampled = {"max_tokens": 20, "temperature": 1.5, "seed": 3}
    requests = [sampled | {"allowed_token_ids": [7, 200, 7]}, sampled | {"presence_penalty": 1}]
    bound, free = assert_same_as_plain(speculative, plain, [(PROMPT, each) for each in requests])
    assert set(bound.token_ids) <= {7, 200}
    assert len(set(free.token_ids)) > 2


def test_a_dead_end_names_its_options_and_spares_the_drafter(speculative, tiny):
    only = AutoTokenizer.from_pretrained(tiny).encode("b")
    with pytest.raises(DraftwireError, match=r"bad_words.*allowed_token_ids"):
        speculative.generate(PROMPT, allowed_token_ids=only, bad_words=["bbbb"]).wait()
    assert speculative.generate(PROMPT, max_tokens=20).wait().finish.speculation.rounds < 15


@pytest.mark.parametrize("least", range(12))
def test_min_tokens_can_end_at_any_offset_of_a_run(speculative, plain, least):
    options = {"logit_bias": {EOS: 100}, "min_tokens": least}
    [answer] = assert_same_as_plain(speculative, plain, [(PROMPT, options)])
    assert (answer.token_ids.index(EOS), answer.finish.reason) == (least, FINISH_REASON_STOP)


def test_ignore_eos_goes_on_but_still_heeds_the_requests_own_stops(speculative):
    options = {"logit_bias": {EOS: 100}, "ignore_eos": True, "max_tokens": 7}
    answer = speculative.generate(PROMPT, **options).wait()
    assert (answer.token_ids, answer.finish.reason) == ([EOS] * 7, FINISH_REASON_LENGTH)
    assert speculative.generate(PROMPT, stop_token_ids=[EOS], **options).wait().token_ids == [EOS]


def test_choices_differ_share_their_prompt_and_start_with_the_lone_answer(speculative, plain):
    prompt, options = list(range(200, 300)), {"max_tokens": 12, "temperature": 1, "seed": 7}
    [answer] = assert_same_as_plain(speculative, plain, [(prompt, {"n": 4, **options})])
    assert len({tuple(choice.token_ids) for choice in answer.choices}) == 4
    assert answer.token_ids == plain.generate(prompt, **options).wait().token_ids
    assert all(choice.finish.cached_tokens >= 96 for choice in answer.choices[1:])


@pytest.mark.usefixtures("full_size_passes")
def test_logprobs_are_the_models_own_for_the_prompt_and_the_answer(
    services, precise_target, self_draft, logits_after, tiny
):
    speculative, plain = (
        services.gateway(precise_target, self_draft),
        services.gateway(precise_target),
    )
    prompt = random.Random(0).choices(range(1, 290), k=300)  # Three chunks.
    options = {"max_tokens": 20, "logprobs": 5, "echo": True, "temperature": 0.7, "seed": 1}
    options |= {"presence_penalty": 1}
    speculative.generate(prompt, max_tokens=1).wait()  # A cache hit must not skip any.
    [answer] = assert_same_as_plain(speculative, plain, [(prompt, options)])
    first, *rest = [*answer.echo.logprobs, *answer.logprobs]
    token_ids = prompt + answer.token_ids
    assert [each.token.token_id for each in (first, *rest)] == token_ids
    assert not first.token.HasField("logprob")

    expected = logits_after(token_ids)[:-1].log_softmax(1)
    chosen = expected.gather(1, torch.tensor(token_ids[1:])[:, None]).flatten()
    near = {"atol": 0.03, "rtol": 0}  # The KV is f16.
    assert_close(torch.tensor([each.token.logprob for each in rest]), chosen, **near)
    tops = torch.tensor([[top.logprob for top in each.top] for each in rest])
    assert_close(tops, expected.topk(5).values, **near)
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    assert answer.echo.text == tokenizer.decode(prompt)
    utf8 = b"".join(each.token.utf8 for each in answer.echo.logprobs)
    assert utf8.decode(errors="replace") == answer.echo.text


@pytest.mark.parametrize("prompt", ["t", "the quick brown fox", [7] * 512], ids=len)
def test_a_prompt_can_be_scored_without_an_answer(speculative, prompt):
    answer = speculative.generate(prompt, max_tokens=0, echo=True, logprobs=0).wait()
    assert (answer.token_ids, answer.finish.reason) == ([], FINISH_REASON_LENGTH)
    assert len(answer.echo.logprobs) == len(answer.start.prompt_token_ids)
    for each in answer.echo.logprobs:
        assert answer.echo.text.startswith(each.token.text, each.text_offset)


def test_a_request_can_cap_its_speculation_or_turn_it_off(services, target, self_draft):
    client = services.gateway(target, self_draft, num_speculative_tokens=8)

    def counts(cap):
        options = {"max_tokens": 13, "temperature": 1, "top_k": 1, "num_speculative_tokens": cap}
        return client.generate(PROMPT, **options).wait().finish.speculation

    assert (counts(0).proposed_draft_tokens, counts(0).fallback_rounds) == (0, {"request_off": 12})
    assert (counts(2).acceptance_histogram, counts(2).fallback_rounds) == ([0, 0, 4], {})
    assert counts(99).acceptance_histogram == [0, 0, 1, 0, 0, 0, 0, 0, 1]


def test_defaults_come_from_the_generation_config(services, plain, tmp_path):
    defaults = {
        "temperature": 0.9,
        "top_k": 9,
        "top_p": 0.9,
        "min_p": 0.3,
        "repetition_penalty": 2.0,
    }
    folder = save(random_llama(), tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, **defaults}))
    client, common = services.gateway(services.target(folder)), {"seed": 1, "max_tokens": 60}
    for given in ({}, {"repetition_penalty": 1}, {"min_p": 0}):
        expected = plain.generate(PROMPT, **common, **defaults | given).wait()
        assert client.generate(PROMPT, **common, **given).wait().token_ids == expected.token_ids


@pytest.mark.parametrize(
    ("seed", "drafter", "kv_tokens", "rows"),
    [(0, "self", 4096, 144), (1, "blurred", 384, 40), (2, "ngram", 256, 144)],
)
@pytest.mark.usefixtures("full_size_passes")
def test_any_mix_of_options_cache_states_and_cancellations_equals_plain_and_alone(
    services, plain, tiny, tiny_draft, seed, drafter, kv_tokens, rows
):
    memory = {"kv_cache_memory_bytes": kv_tokens * 448}
    target = services.target(tiny, max_num_batched_tokens=rows, **memory)
    draft = services.draft({"self": tiny, "blurred": tiny_draft}.get(drafter, drafter), **memory)
    client = services.gateway(target, draft)
    rng, prefixes, finishes = random.Random(seed), [[]], []
    for _ in range(10):
        requests = [any_request(rng, prefixes) for _ in range(rng.randint(1, 12))]
        streams = [client.generate(prompt, **options) for prompt, options in requests]
        for stream, (prompt, options) in zip(streams, requests, strict=True):
            if rng.random() < 0.2:
                next(iter(stream))
                stream.cancel()
                continue
            expected = plain.generate(prompt, **options).wait()
            assert outcome(stream.wait()) == outcome(expected), options
            assert "echo" not in options or stream.echo == expected.echo
            finishes.append(stream.finish)
    assert sum(each.cached_tokens for each in finishes) > 0
    assert sum(each.speculation.accepted_draft_tokens for each in finishes) > 0
    eventually(lambda: is_idle(target_info(target.address)) and is_idle(draft_info(draft.address)))


def test_a_stream_interval_joins_chunks_and_changes_nothing_else(plain):
    options = {"max_tokens": 20, "temperature": 1, "seed": 1, "logprobs": 1, "ignore_eos": True}
    joined, single = (
        plain.generate("fox", stream_interval=8, **options),
        plain.generate("fox", **options),
    )
    first, *middle, _ = (len(each.token_ids) for each in joined)
    assert (first, {each % 8 for each in middle} <= {0}) == (1, True)
    assert (joined.text, joined.logprobs) == (single.wait().text, single.logprobs)
