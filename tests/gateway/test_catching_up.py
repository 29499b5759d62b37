"""When the learned policy pays for a prefix that the drafter lacks."""

from types import SimpleNamespace

import pytest

from draftwire.v1.target_pb2 import TargetServiceInfoResponse
from draftwire_gateway.catching_up import CatchingUp
from draftwire_gateway.features import HeldFeatures
from draftwire_gateway.policy import policy_for
from draftwire_gateway.policy.interface import Load


@pytest.mark.parametrize("cached_tokens", [0, 990])
def test_answers_that_went_without_pay_for_a_prefix_only_if_it_is_reused(cached_tokens):
    target = TargetServiceInfoResponse(cheap_rows=6, max_pass_rows=144, step_seconds=0.1)
    policy = policy_for(target, None)
    link = SimpleNamespace(features=HeldFeatures(64), unread_tokens=lambda turn: turn.end)
    catching_up = CatchingUp(None, link, policy.timings, None, None)
    generation = SimpleNamespace(sequence_id=1, tally=SimpleNamespace(cached_tokens=cached_tokens))
    turn, budget = SimpleNamespace(generation=generation, end=1000), policy.budget(Load(1))
    cost, plain_rounds = catching_up.seconds(turn), 0
    while plain_rounds < 5000 and not policy.catches_up(budget, catching_up.seconds(turn), 50):
        catching_up.note_refused([turn], budget.seconds_saved_per_token)
        plain_rounds += 1
    break_even = cost / budget.seconds_saved_per_token - 50
    assert plain_rounds == pytest.approx(break_even if cached_tokens else 5000, rel=0.03)
