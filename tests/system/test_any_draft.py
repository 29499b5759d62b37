"""Any draft model for any target, and the sources that need none, through the real services."""

import json
import random

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from draftwire_draft.drafters import load_drafter
from draftwire_engine.options import EngineOptions
from tests.support.checkpoints import VOCAB_SIZE, random_llama, save
from tests.support.drafters import Watched
from tests.support.services import draft_info, eventually, is_idle
from tests.support.workloads import any_request, assert_same_as_plain

FREE = {"ignore_eos": True}


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    return save(random_llama(), folder, corpus="zwei kleine Katzen und der Hund the thing")


@pytest.fixture(scope="module")
def renumbered(tmp_path_factory, tiny):
    """The target itself, with its token ids in another order."""
    folder, model = tmp_path_factory.mktemp("renumbered"), random_llama()
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    vocab, size = tokenizer.get_vocab(), len(tokenizer)
    old_ids = [0, *range(size - 1, 0, -1), *range(size, VOCAB_SIZE)]
    with torch.no_grad():
        for weight in {model.model.embed_tokens.weight, model.lm_head.weight}:
            weight.copy_(weight[old_ids])
    save(model, folder, corpus=None)
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    merges = [tuple(each) for each in json.loads(backend.to_str())["model"]["merges"]]
    backend.model = type(backend.model)({t: old_ids.index(i) for t, i in vocab.items()}, merges)
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("accept", "searches"), [("shared-noise", True), ("rejection", False)])
def test_another_tokenizer_changes_no_answer(
    services, target, plain, tiny, foreign, accept, searches
):
    drafter = load_drafter(foreign, EngineOptions(max_model_len=128), target_model=tiny)
    drafter._searches = searches
    draft = services.draft(drafter)
    client = services.gateway(target, draft, num_speculative_tokens=6, accept=accept)
    rng, prefixes = random.Random(3), [[1]]
    requests = [any_request(rng, prefixes) for _ in range(24)]
    requests += [("Съешь 日本語 🙂", {"max_tokens": 150}), ([329, 328], {"max_tokens": 9})]
    for answer in assert_same_as_plain(client, plain, requests):
        assert not answer.finish.speculation.fallback_rounds.keys() - {
            "draft_behind",
            "request_off",
            "batch_full",
        }
    eventually(lambda: is_idle(draft_info(draft.address)))


def test_another_tokenizers_draft_shares_the_targets_noise(services, tiny, renumbered):
    draft = services.draft(renumbered, target_model=tiny, dtype="bfloat16")
    target = services.target(tiny, enable_prefix_caching=False)
    client = services.gateway(target, draft, num_speculative_tokens=1)
    # So hot that the noise alone decides. A guess without it is right once in 300.
    answers = [
        client.generate("fox", temperature=50, seed=s, max_tokens=3, **FREE) for s in range(40)
    ]
    assert sum(each.wait().finish.speculation.accepted_draft_tokens for each in answers) > 20


def test_a_draft_with_a_short_context_drafts_to_the_end(services, target, plain, tiny):
    drafter = Watched(load_drafter(tiny, EngineOptions(max_model_len=64)))
    client = services.gateway(target, services.draft(drafter), num_speculative_tokens=1)
    options = {"temperature": 50, "seed": 1, "max_tokens": 150, **FREE}
    [answer] = assert_same_as_plain(client, plain, [([*range(1, 300)], options)])
    counts = answer.finish.speculation
    assert counts.accepted_draft_tokens > 0.7 * counts.proposed_draft_tokens > 40
    assert drafter.calls[0][0].update.start > 300 - 64


@pytest.mark.usefixtures("full_size_passes")
def test_an_exact_prediction_takes_few_rounds(services, target, plain, tiny):
    """Digits are a token each, so the prediction is cut as the answer is."""
    digits = AutoTokenizer.from_pretrained(tiny).encode("0123456789")
    options = {
        "max_tokens": 150,
        "temperature": 3,
        "seed": 1,
        "logit_bias": dict.fromkeys(digits, 100),
    }
    expected = plain.generate("fox", **options).wait()
    client = services.gateway(target, "ngram")
    answer = client.generate("fox", prediction=expected.text, **options).wait()
    assert (answer.text, len(answer.token_ids)) == (expected.text, 150)
    assert answer.finish.speculation.rounds <= 12
    assert answer.finish.speculation.accepted_prediction_tokens >= 150 - 12


def test_an_answer_is_drafted_from_only_where_its_prefix_cache_is_shared(services, tiny, target):
    def rounds(client, **scope):
        options = {"max_tokens": 60, "temperature": 50, "seed": 1, **FREE}
        return client.generate("the fox walks", **options, **scope).wait().finish.speculation.rounds

    client = services.gateway(target, "ngram", num_speculative_tokens=8)
    first, salted, again = rounds(client), rounds(client, cache_salt="other"), rounds(client)
    assert min(first, salted) > 50 > 15 > again
    uncached = services.target(tiny, enable_prefix_caching=False)
    client = services.gateway(uncached, "ngram", num_speculative_tokens=8)
    assert min(rounds(client), rounds(client)) > 50


def test_the_other_sources_draft_while_the_drafter_is_down(services, target, tiny_draft):
    draft = services.draft(tiny_draft)
    client = services.gateway(target, draft, num_speculative_tokens=8)
    first = client.generate("the fox walks", max_tokens=40, **FREE).wait()
    draft.stop()
    eventually(lambda: not client.info().drafter)
    again = client.generate("the fox walks", max_tokens=40, **FREE).wait()
    assert again.token_ids == first.token_ids
    assert again.finish.speculation.fallback_rounds["draft_down"]
    assert again.finish.speculation.accepted_draft_tokens > 25
