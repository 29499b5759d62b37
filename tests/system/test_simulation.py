"""Simulated acceptance and dummy weights."""

import shutil
from pathlib import Path

import pytest

from tests.support.drafters import Scripted, Watched
from tests.support.engines import load, step_by_step


@pytest.fixture
def config_only(tiny, tmp_path):
    shutil.copy(Path(tiny, "config.json"), tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize("length", [1, 2, 3.51])
def test_rounds_have_the_simulated_length_whatever_the_drafter(
    services, tiny, config_only, caplog, length
):
    target = services.target(tiny, simulate_acceptance=length)
    client = services.gateway(target, services.draft(config_only, load_format="dummy"))
    assert "the text is not the model's" in caplog.text
    sizes, enough = [], 500 if length % 1 else 30  # Only a fraction needs averaging.
    for token in (1, 2, 3):
        stream = client.generate([token], max_tokens=enough)
        sizes += [len(chunk.token_ids) for chunk in stream][1:-3]
        assert (stream.start.exact, stream.start.simulated_acceptance) == (False, length)
    assert set(sizes) == ({3, 4} if length == 3.51 else {length})
    assert sum(sizes) / len(sizes) == pytest.approx(length, abs=0.08)


def test_it_emits_the_real_drafts_and_then_the_targets_own_token(services, tiny):
    drafter = Watched(Scripted(truth=range(400), right=2))
    client = services.gateway(services.target(tiny, simulate_acceptance=3), services.draft(drafter))
    prompt = [*range(1, 30)]
    first, second, third, bonus = client.generate(prompt, max_tokens=4).wait().token_ids
    assert (second, third) == (30, 31)
    assert drafter.calls[-1][0].chain
    assert bonus == step_by_step(load(tiny), [*prompt, first, second, third])[-1].argmax()


def test_a_budget_below_the_length_caps_it(services, tiny, self_draft):
    target = services.target(tiny, simulate_acceptance=5)
    stream = services.gateway(target, self_draft, num_speculative_tokens=2).generate(
        [1], max_tokens=10
    )
    assert [len(chunk.token_ids) for chunk in stream] == [1, 3, 3, 3]


def test_dummy_weights_need_only_a_config_and_are_the_same_each_time(config_only, tiny):
    first, second = (load(config_only, load_format="dummy") for _ in range(2))
    assert first.numerics_id == second.numerics_id != load(tiny).numerics_id
    assert step_by_step(first, [4, 5])[1].equal(step_by_step(second, [4, 5])[1])
