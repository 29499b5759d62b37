"""The policies, on simulated machines and drafters."""

import math
import random
from dataclasses import dataclass

import pytest

from draftwire.tree import TokenTree
from draftwire.v1.common_pb2 import GraphShape
from draftwire.v1.target_pb2 import TargetServiceInfoResponse
from draftwire_gateway.policy import policy_for
from draftwire_gateway.policy.calibration import Calibration
from draftwire_gateway.policy.cost_curve import CostCurve
from draftwire_gateway.policy.interface import Load
from draftwire_gateway.policy.rest import Rest

SHARES = (0.66, 0.15, 0.055, 0.035)  # How often a drafter's first four choices are right.
CURVES = {
    "tiles of 6": lambda rows: 0.18 if rows <= 6 else 0.135 * math.ceil(rows / 6),
    "tiles of 11": lambda rows: 0.1 * math.ceil(rows / 11),
    "free to 100": lambda rows: 0.1 * max(1, rows / 100),
    "nothing is free": lambda rows: 0.1 * rows,
}


def policy(fixed=None, **target):
    target = {"cheap_rows": 8, "max_pass_rows": 144, "step_seconds": 0.1} | target
    return policy_for(TargetServiceInfoResponse(**target), fixed)


def best_tree(nodes):
    """Token t is the drafter's choice number t."""
    found, frontier = [], [(share, 0, token) for token, share in enumerate(SHARES)]
    while len(found) < nodes:
        frontier.sort()
        found.append(frontier.pop())
        frontier += [(found[-1][0] * s, len(found), token) for token, s in enumerate(SHARES)]
    chances, parents, token_ids = zip(*found, strict=True)
    return TokenTree(token_ids, parents, chances)


TREE = best_tree(62)


@dataclass
class World:
    pass_seconds: object
    draft_seconds: float = 0.02
    honesty: float = 1.0  # The share of what it claims that the drafter gets right.
    requests: int = 1

    def __post_init__(self):
        self.rng, self.speed, self.rows = random.Random(1), 0.0, []

    def best_rate(self):
        rates = [self.requests / self.pass_seconds(self.requests)]
        chances = [0] * 32
        for node in range(1, 32):
            depth = TREE.ancestor_masks()[node].bit_count() - 1
            chances[node] = TREE.chances[node - 1] * self.honesty**depth
        pooled = sorted(chances * self.requests, reverse=True)
        for nodes in range(1, min(len(pooled), 144 - self.requests)):
            seconds = self.pass_seconds(self.requests + nodes) + self.draft_seconds
            rates.append((self.requests + sum(pooled[:nodes])) / seconds)
        return max(rates)

    def run(self, learner, rounds):
        """Tokens a second, as they would be without the noise that the policy sees."""
        tokens = seconds = 0
        if not learner.timings.verified_seconds:
            learner.timings.meet_drafter(self.draft_seconds / 4)
        for _ in range(rounds):
            self.speed = 0.98 * self.speed + self.rng.gauss(0, 0.03)
            load, trees, kept = Load(self.requests), [], []
            budget, drafted = learner.budget(load), self.requests
            if not budget.nodes:
                drafted, budget = learner.probe(load, [0] * self.requests) or (0, None)
            if budget:
                trees = [TREE.prefix(budget.candidates)] * drafted
                kept = learner.prune(load, budget, trees)
                learner.timings.note_draft(drafted, 0, self.noisy(self.draft_seconds))
                seconds += self.draft_seconds
            self.rows.append(self.requests + sum(map(len, kept)))
            learner.timings.note_verify(self.rows[-1], self.noisy(self.pass_seconds(self.rows[-1])))
            seconds += self.pass_seconds(self.rows[-1])
            tokens += self.requests
            for proposed, tree in zip(trees, kept, strict=True):
                learner.note_outcome(proposed, self.verify(tree))
                tokens += self.expected_accepted(tree)
        return tokens / seconds

    def noisy(self, seconds):
        hiccup = 5 if self.rng.random() < 0.01 else 1
        return seconds * hiccup * math.exp(self.speed + self.rng.gauss(0, 0.05))

    def expected_accepted(self, tree):
        depths = [mask.bit_count() - 1 for mask in tree.ancestor_masks()[1:]]
        return sum(c * self.honesty**d for c, d in zip(tree.chances, depths, strict=True))

    def verify(self, tree):
        weights = [share * self.honesty for share in SHARES]
        children = {
            pair: n for n, pair in enumerate(zip(tree.parents, tree.token_ids, strict=True), 1)
        }
        node, token_ids = 0, []
        while node is not None:
            token_ids += self.rng.choices(range(5), [*weights, 1 - sum(weights)])
            node = children.get((node, token_ids[-1]))
        return token_ids


@pytest.mark.parametrize("requests", [1, 2, 4, 8, 32])
@pytest.mark.parametrize("curve", CURVES)
def test_it_comes_close_to_the_best_choice_on_any_machine_at_any_load(curve, requests):
    world, learner = World(CURVES[curve], requests=requests), policy()
    world.run(learner, 100)
    assert world.run(learner, 300) > 0.95 * world.best_rate()


@pytest.mark.parametrize(("curve", "tile"), [("tiles of 6", 6), ("tiles of 11", 11)])
def test_it_finds_the_step_in_the_curve(curve, tile):
    world = World(CURVES[curve])
    world.run(policy(), 300)
    rows = world.rows[100:]
    # The last row before the step gains too little to be worth the risk of finding it.
    assert sum(tile - 2 <= each <= tile for each in rows) > 180
    assert max(set(rows), key=rows.count) >= tile - 1


@pytest.mark.parametrize("requests", [1, 4, 32])
@pytest.mark.parametrize("drafter", [{"honesty": 0}, {"draft_seconds": 2}], ids=str)
def test_a_useless_or_slow_drafter_costs_little_even_from_the_start(drafter, requests):
    world = World(CURVES["tiles of 6"], requests=requests, **drafter)
    assert world.run(policy(), 600) > 0.97 * requests / world.pass_seconds(requests)


@pytest.mark.parametrize(
    "before", [{"honesty": 0}, {"draft_seconds": 1}, {"requests": 40}], ids=str
)
def test_it_comes_back_when_speculation_pays_again(before):
    learner, after = policy(), World(CURVES["tiles of 6"])
    World(CURVES["tiles of 6"], **before).run(learner, 300)
    after.run(learner, 1500)
    assert after.run(learner, 200) > 0.95 * after.best_rate()


def test_a_batch_comes_back_after_a_slow_spell_of_the_drafter():
    learner, after = policy(), World(CURVES["free to 100"], requests=8)
    World(CURVES["free to 100"], draft_seconds=0.5).run(learner, 300)
    for requests, seconds in [(1, 0.3), (8, 1)] * 20:
        learner.timings.note_draft(requests, 0, seconds)
        learner.timings.note_verify(8 * requests, 0.1 * requests)
    after.run(learner, 3000)
    assert after.run(learner, 200) > 0.95 * after.best_rate()


def test_rows_go_to_the_request_that_can_use_them():
    learner = policy()
    World(CURVES["tiles of 6"], requests=2).run(learner, 200)
    sure, unsure = TokenTree.chain([1] * 4, [0.9, 0.8, 0.7, 0.6]), TokenTree.chain([1], [0.1])
    assert learner.prune(Load(2), learner.budget(Load(2)), [unsure, sure]) == [TokenTree(), sure]


def test_a_long_prompt_is_not_read_for_a_short_answer():
    learner = policy()
    learner.timings.meet_drafter(step_seconds=0.008)
    budget = learner.budget(Load(1))
    reading = learner.timings.seconds_to_catch_up(4000)
    assert learner.catches_up(budget, reading, tokens_left=200)
    assert not learner.catches_up(budget, reading, tokens_left=5)
    recalling = learner.timings.seconds_to_catch_up(4000, missing_features=4000)
    assert not learner.catches_up(budget, recalling, tokens_left=200)


def test_a_drafter_as_slow_as_the_target_is_never_tried():
    learner = policy()
    learner.timings.meet_drafter(step_seconds=0.15)
    assert learner.budget(Load(1))[:2] == (0, "does_not_pay")


def test_drift_and_hiccups_do_not_bend_a_curve():
    curve, rng = CostCurve(64, lambda sizes: sizes * 0 + 1, 0.08), random.Random(0)
    for step in range(600):
        size = rng.choice([4, 5]) if step < 300 else 4
        curve.note(size, size * 1.005**step * (30 if step % 50 == 7 else 1))
    assert curve.expected(4) == pytest.approx(4 * 1.005**600, rel=0.1)
    assert curve.expected(5) / curve.expected(4) == pytest.approx(1.25, rel=0.05)


def test_calibration_learns_from_nodes_that_were_never_verified():
    calibration, tree = Calibration(), TokenTree((7, 8, 9), (0, 0, 1), (0.9, 0.05, 0.36))
    for index in range(900):
        calibration.note(tree, [[7, 9], [8], [8]][index % 3])
    assert calibration.chances(tree) == pytest.approx([1 / 3, 2 / 3, 1 / 3], abs=0.04)


@pytest.mark.parametrize("chance", [math.nan, math.inf, -1, 0, 7])
def test_chances_that_make_no_sense_still_give_a_tree(chance):
    learner, tree = policy(), TokenTree((1, 2, 3), (0, 1, 2), (chance, 0.5, chance))
    for _ in range(3):
        [kept] = learner.prune(Load(1), learner.budget(Load(1)), [tree])
        learner.note_outcome(tree, [1, 2, 3, 4])
    assert kept.token_ids == tree.token_ids[: len(kept)]
    assert math.isfinite(learner.budget(Load(1)).tokens_per_second)


@pytest.mark.parametrize(
    ("load", "expected"),
    [(Load(4), (8, None)), (Load(40), (2, None)), (Load(1, 143), (0, "batch_full"))],
)
def test_a_fixed_budget_gives_way_only_to_a_full_pass(load, expected):
    assert policy(8).budget(load)[:2] == expected


@pytest.mark.parametrize("fixed", [7, None])
@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        (3, (4, "graph_smaller_trees")),
        (5, (0, "graph_capture_failed")),
        (17, (0, "graph_batch_too_large")),
    ],
)
def test_the_ladder(fixed, requests, expected):
    graphs = [GraphShape(rows=16, sequences=4, captured=True), GraphShape(rows=32, sequences=32)]
    assert policy(fixed, cheap_rows=128).budget(Load(requests, 0, graphs))[:2] == expected


def test_a_prompt_crowds_out_trees_unless_it_has_a_pass_of_its_own():
    graphs = [GraphShape(rows=8, sequences=8, captured=True)]
    learner = policy()
    for requests in (100, 1):
        World(CURVES["tiles of 6"], requests=requests).run(learner, 40)
    loads = Load(1, 100), Load(1, 100, graphs)
    [beside], [apart] = (learner.prune(each, learner.budget(each), [TREE]) for each in loads)
    assert len(beside) <= 4 < len(apart)


def test_a_simulation_gets_trees_deep_enough_for_its_length():
    assert policy(simulated_acceptance=8.5).budget(Load(1))[:2] == (9, None)


@pytest.mark.parametrize(
    ("pass_seconds", "requests", "rounds"), [(0.02, 8, 15), (0.1, 9, 4), (0.5, 8, 0), (0.02, 7, 0)]
)
def test_a_rest_is_short_and_ends_when_the_load_falls(pass_seconds, requests, rounds):
    rest = Rest()
    rest.begin(8, pass_seconds)
    assert [rest.goes_on(requests) for _ in range(20)] == [True] * rounds + [False] * (20 - rounds)


def test_probes_try_one_request_often_and_the_whole_batch_rarely():
    learner, world = policy(), World(CURVES["nothing is free"], honesty=0.1, requests=8)
    sizes, probe = [], learner.probe

    def noted(*arguments):
        if found := probe(*arguments):
            sizes.append(found.requests)
        return found

    learner.probe = noted
    world.run(learner, 1500)
    assert set(sizes) == {1, 8}
    assert sizes.count(1) > sizes.count(8)
