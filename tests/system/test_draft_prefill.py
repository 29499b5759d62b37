"""When the drafter prefills a prompt: beside the target's prefill, after it, or never."""

import random

import pytest

from draftwire_draft.drafters import load_drafter, paged
from draftwire_engine.options import EngineOptions
from draftwire_gateway.speculation.policy.adaptive import AdaptivePolicy
from tests.support.drafters import Watched
from tests.support.services import draft_info, eventually, is_idle, target_info
from tests.support.workloads import any_request, assert_same_as_plain, mixed_requests

pytestmark = pytest.mark.usefixtures("full_size_passes")
PROMPT = list(range(3, 103))


@pytest.fixture
def apart(monkeypatch):
    """The workers share this process, so the drafter has to lie."""
    monkeypatch.setattr(paged, "processor_names", lambda device: ["another machine"])


@pytest.mark.parametrize("case", ["apart", "same cores", "flag"])
def test_it_overlaps_only_on_hardware_of_its_own(request, services, brake, tiny, case):
    if case != "same cores":
        request.getfixturevalue("apart")
    drafter = Watched(load_drafter(tiny, EngineOptions()))
    target = services.target(tiny)
    client = services.gateway(target, services.draft(drafter), overlap=case != "flag")
    brake.engage()
    stream = client.generate(PROMPT, max_tokens=20, ignore_eos=True)
    if case == "apart":
        eventually(lambda: drafter.calls)  # While the target's pass is held up.
    brake.release()
    assert stream.wait().finish.speculation.accepted_draft_tokens
    [first] = drafter.calls[0]
    assert (first.update.end == len(PROMPT)) == (case == "apart")


def test_any_requests_keep_their_text_and_free_their_pages(
    services, apart, plain, tiny, tiny_draft
):
    small = {"kv_cache_memory_bytes": 448 * 640}
    target, draft = services.target(tiny, **small), services.draft(tiny_draft, **small)
    client, rng, prefixes = services.gateway(target, draft), random.Random(4), [[1]]
    for count in (1, 1, 2, 3, 4, 12):
        assert_same_as_plain(client, plain, [any_request(rng, prefixes) for _ in range(count)])
    assert_same_as_plain(client, plain, mixed_requests(rng, 10))
    eventually(lambda: is_idle(target_info(target.address)) and is_idle(draft_info(draft.address)))


def slow_prefill(monkeypatch, seconds_per_token):
    note = AdaptivePolicy.note_prefill
    monkeypatch.setattr(
        AdaptivePolicy, "note_prefill", lambda self, n, _: note(self, n, n * seconds_per_token)
    )


def drafted(client, prompt, max_tokens):
    answer = client.generate(prompt, max_tokens=max_tokens, ignore_eos=True).wait()
    return answer.finish.speculation.accepted_draft_tokens


def test_a_prompt_that_no_answer_repays_is_prefilled_once_it_is_shared(services, tiny, monkeypatch):
    slow_prefill(monkeypatch, 0.3)
    client = services.gateway(services.target(tiny), services.draft(tiny))
    assert drafted(client, [200] * 20, max_tokens=40)
    assert not drafted(client, PROMPT, max_tokens=12)
    assert drafted(client, PROMPT, max_tokens=12)


def test_one_slow_prefill_does_not_end_speculation(services, tiny, monkeypatch):
    target = services.target(tiny, enable_prefix_caching=False, max_num_batched_tokens=32)
    client = services.gateway(target, services.draft(tiny))
    with monkeypatch.context() as patch:
        slow_prefill(patch, 1000)
        assert not drafted(client, PROMPT, max_tokens=60)
    assert [drafted(client, PROMPT, max_tokens=100) for _ in range(2)][-1] > 50
