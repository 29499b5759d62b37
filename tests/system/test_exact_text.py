"""However the gateway speculates, its tokens are plain decoding's."""

import random

import pytest

from draftwire.errors import StartupError
from draftwire.v1.gateway_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from draftwire_draft.drafters import load_drafter
from draftwire_engine.options import EngineOptions
from tests.support.checkpoints import random_llama, save
from tests.support.distributions import assert_fits_joint, joint_distribution, sample_many
from tests.support.drafters import Hostile, Watched
from tests.support.services import draft_info, eventually, is_idle, target_info
from tests.support.workloads import assert_same_as_plain, mixed_requests

SURE = {"temperature": 1, "top_k": 1}  # Greedy, and the draft knows it: its trees are chains.


@pytest.mark.parametrize("nodes", [None, 1, 8, 62])
@pytest.mark.parametrize("drafter", ["model", "self", "ngram", "hostile"])
def test_alone_and_in_a_batch(services, target, plain, tiny, tiny_draft, drafter, nodes):
    drafters = {"model": tiny_draft, "self": tiny, "ngram": "ngram", "hostile": Hostile()}
    draft = services.draft(drafters[drafter])
    client = services.gateway(target, draft, num_speculative_tokens=nodes)
    requests = mixed_requests(random.Random(nodes or 0), 12)
    answers = [each for one in requests for each in assert_same_as_plain(client, plain, [one])]
    assert_same_as_plain(client, plain, requests)

    counts = [answer.finish.speculation for answer in answers]
    # The default policy may well find that nothing pays on so small a target.
    assert not nodes or sum(each.proposed_draft_tokens for each in counts) > 0
    if drafter in ("model", "self") and nodes:
        assert sum(each.accepted_draft_tokens for each in counts) > 50
    if drafter == "hostile" and nodes:
        assert any(each.fallback_rounds["draft_error"] for each in counts)
    eventually(lambda: is_idle(target_info(target.address)) and is_idle(draft_info(draft.address)))


def test_the_drafter_shares_the_noise_and_so_guesses_every_sample(services, target, self_draft):
    client = services.gateway(target, self_draft, num_speculative_tokens=1)
    counts = client.generate("hi", temperature=2, seed=1, max_tokens=41).wait().finish.speculation
    assert (counts.rounds, counts.proposed_draft_tokens, counts.accepted_draft_tokens) == (
        21,
        20,
        20,
    )


def test_speculated_samples_follow_the_joint_distribution(services, target, tiny, tiny_draft):
    client = services.gateway(target, services.draft(tiny_draft), num_speculative_tokens=3)
    prompt, options = [9, 8, 7], {"temperature": 1.5, "top_k": 4, "top_p": 0.9}
    answers = sample_many(client, prompt, 2000, max_tokens=3, **options)
    assert sum(each.finish.speculation.accepted_draft_tokens for each in answers) > 500
    assert_fits_joint(answers, joint_distribution(tiny, prompt, 3, **options))


def test_stops_and_limits_at_every_offset_of_an_accepted_run(services, target, self_draft, plain):
    client = services.gateway(target, self_draft, num_speculative_tokens=8)
    whole = client.generate("fox", max_tokens=19, **SURE).wait()
    assert whole.finish.speculation.rounds == 3

    for offset, token in enumerate(whole.token_ids):
        answer = client.generate("fox", stop_token_ids=[token], max_tokens=19, **SURE).wait()
        assert answer.token_ids == whole.token_ids[: whole.token_ids.index(token) + 1]
        assert answer.finish.reason == FINISH_REASON_STOP
        assert_same_as_plain(client, plain, [("fox", {"max_tokens": offset + 1, **SURE})])
    for offset in range(len(whole.text) - 1):
        stop = whole.text[offset : offset + 2]
        options = {"stop": stop, "max_tokens": 19, **SURE}
        [answer] = assert_same_as_plain(client, plain, [("fox", options)])
        assert answer.text == whole.text[: whole.text.index(stop)]


def test_the_counts_tell_accepted_from_emitted(services, target, self_draft, plain):
    start = plain.generate("fox", max_tokens=4).wait()
    client = services.gateway(target, self_draft, num_speculative_tokens=8)
    finish = client.generate("fox", stop=start.text, **SURE).wait().finish
    counts = finish.speculation
    assert (counts.rounds, counts.proposed_draft_tokens, counts.accepted_draft_tokens) == (2, 8, 8)
    assert (counts.emitted_draft_tokens, finish.usage.completion_tokens) == (3, 4)
    # No row goes to a stop token, which comes as the bonus token, or to what would follow it.
    finish = client.generate("fox", stop_token_ids=start.token_ids[3:], **SURE).wait().finish
    assert (finish.speculation.proposed_draft_tokens, finish.usage.completion_tokens) == (2, 4)


def test_prompts_that_end_near_the_context_limit(services, target, self_draft, plain):
    client = services.gateway(target, self_draft, num_speculative_tokens=8)
    for length in range(502, 512):
        [answer] = assert_same_as_plain(client, plain, [([7] * length, SURE)])
        assert (len(answer.token_ids), answer.finish.reason) == (512 - length, FINISH_REASON_LENGTH)
        assert answer.finish.speculation.accepted_draft_tokens == max(510 - length, 0)


@pytest.mark.parametrize("vocab_size", [310, 384])
@pytest.mark.usefixtures("full_size_passes")
def test_a_draft_may_pad_its_vocabulary_differently(services, target, plain, tmp_path, vocab_size):
    model = random_llama()
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    client = services.gateway(target, services.draft(save(model, tmp_path)))
    [answer] = assert_same_as_plain(client, plain, [([329, 5], {"max_tokens": 200})])
    assert answer.finish.speculation.accepted_draft_tokens > 0
    assert set(answer.finish.speculation.fallback_rounds) <= {"timing_plain_step"}


def test_a_draft_with_another_tokenizer_must_be_told_its_target(services, target, tmp_path):
    draft = services.draft(save(random_llama(), tmp_path, corpus="zwei kleine Katzen"))
    with pytest.raises(StartupError, match=r"different tokenizer.*--target-model"):
        services.gateway(target, draft)


def test_a_drafter_runs_once_a_round_and_sees_each_token_once(services, target, tiny_draft):
    drafter = Watched(load_drafter(tiny_draft, EngineOptions()))
    client = services.gateway(target, services.draft(drafter), num_speculative_tokens=5)
    with client.generate([1, 2, 3] * 5, max_tokens=60) as answer:
        last_chunk = list(answer)[-1]
    # The prompt's round asks for nothing, nor does one that can only yield the last token.
    rounds = answer.finish.speculation.rounds - 1
    assert len(drafter.calls) in (
        {rounds} if len(last_chunk.token_ids) > 1 else {rounds, rounds - 1}
    )
    sent = [token for [job] in drafter.calls for token in job.update.token_ids]
    looked_up = drafter.calls[0][0].update.start
    assert sent == ([1, 2, 3] * 5 + answer.token_ids)[looked_up:][: len(sent)]
