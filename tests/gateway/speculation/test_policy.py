"""The policies, on simulated machines. `python -m benchmarks.policy` runs the whole grid."""

import math
import random
from dataclasses import replace

import pytest

from benchmarks.policy.drafters import DRAFTERS
from benchmarks.policy.machines import MACHINES, SPELLS, spell
from benchmarks.policy.simulation import Cell, Simulation, over_best_fixed
from draftwire.tree import Draw, TokenTree
from draftwire.v1.common_pb2 import GraphShape
from draftwire.v1.draft_pb2 import DraftServiceInfoResponse as DraftInfo
from draftwire.v1.target_pb2 import TargetServiceInfoResponse
from draftwire_gateway.speculation.policy import policy_for
from draftwire_gateway.speculation.policy.calibration import Calibration
from draftwire_gateway.speculation.policy.fixed import Load, RoundOutcome
from draftwire_gateway.speculation.policy.pass_times import PassTimes

ZEN_5 = Cell(MACHINES["Zen 5"], DRAFTERS["good"], requests=1)


def policy(fixed=None, **target):
    return policy_for(TargetServiceInfoResponse(max_pass_rows=144, **target), fixed, DraftInfo())


def timed(seconds_by_rows, fixed=None):
    """A policy that has seen these passes."""
    learner = policy(fixed)
    for rows, seconds in seconds_by_rows.items():
        learner.note_round(Load(rows), RoundOutcome(rows, 0, seconds))
    return learner


def trained(cell, waves=2):
    simulation = Simulation(cell)
    simulation.tokens_per_second(waves)
    return simulation


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("requests", "load"), [(1, "quiet"), (1, "busy later"), (4, "quiet")])
def test_it_matches_the_best_fixed_budget(machine, requests, load):
    cell = Cell(MACHINES[machine], DRAFTERS["good"], requests, SPELLS[load])
    assert over_best_fixed(cell, waves=20 if requests == 1 else 8) > 0.95


def test_a_quick_head_on_graphs_gets_trees_past_15_nodes():
    machine = replace(MACHINES["H100"], draft=lambda rows: 0.00035 + rows * 1e-6)
    cell = Cell(machine, DRAFTERS["good"], requests=1)
    ours, capped = (Simulation(cell, nodes).tokens_per_second(8) for nodes in (None, 15))
    assert ours > 1.04 * capped


@pytest.mark.parametrize("requests", [1, 4, 32])
@pytest.mark.parametrize(("drafter", "least"), [("useless", 0.97), ("oversized", 0.95)])
def test_a_bad_drafter_costs_little(drafter, least, requests):
    cell = replace(ZEN_5, drafter=DRAFTERS[drafter], requests=requests)
    ours, plain = (Simulation(cell, nodes).tokens_per_second(20) for nodes in (None, 0))
    assert ours > least * plain


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("quiet_waves", [0, 4])
def test_it_is_back_at_full_speed_as_soon_as_other_load_has_gone(quiet_waves, seed):
    cell = replace(ZEN_5, seed=seed)
    simulation = trained(cell, quiet_waves) if quiet_waves else Simulation(cell)
    simulation.cell = replace(cell, slowdown=spell(0, 1, target=2, draft=17))
    simulation.tokens_per_second(6)
    simulation.cell = cell
    assert simulation.tokens_per_second(12) > 0.95 * Simulation(cell).tokens_per_second(12)


@pytest.mark.parametrize(
    "before",
    [
        {"drafter": DRAFTERS["useless"]},
        {"slowdown": spell(0, 1, target=1, draft=1000)},
        {"requests": 40},
    ],
    ids=["useless", "drafter stalled", "crowded"],
)
def test_nothing_that_it_learned_outlasts_a_few_minutes(before):
    simulation = trained(replace(ZEN_5, **before), waves=4)
    simulation.cell = ZEN_5
    simulation.tokens_per_second(12)  # Two minutes of plain decoding.
    assert simulation.tokens_per_second(8) > 0.95 * Simulation(ZEN_5).tokens_per_second(8)


def test_the_gateways_own_time_can_stop_speculation():
    machine = replace(MACHINES["slow gateway"], per_tree=0.004)
    cell = Cell(machine, DRAFTERS["good"], requests=8)
    ours, plain, fixed = (Simulation(cell, n).tokens_per_second(8) for n in (None, 0, 15))
    assert ours > 0.95 * plain > fixed


def test_it_times_a_plain_step_before_it_speculates():
    assert policy().budget(Load(1))[:2] == (0, "timing_plain_step")
    assert timed({1: 0.1}).budget(Load(1)).nodes
    assert timed({1: 0.1}).budget(Load(8))[:2] == (0, "timing_plain_step")


def backed_off():
    learner = timed({1: 0.1})
    learner.budget(Load(1))
    learner.note_round(Load(1), RoundOutcome(1, 60, 0.1, [(TokenTree(), [5])]))
    assert learner.budget(Load(1)).fallback == "does_not_pay"
    return learner


def test_one_unlucky_round_does_not_end_a_drafters_trial():
    learner, wrong = timed({1: 0.04, 4: 0.065, 80: 0.9}), [(TokenTree.chain([5], [0.5]), [6])]
    asked = 0
    while learner.budget(Load(1)).nodes:
        learner.note_round(Load(1), RoundOutcome(1, 0.03, 0.04, wrong))
        learner.note_trees(wrong)
        asked += 1
    assert asked == 4


def test_a_stall_in_the_target_does_not_end_a_drafter_that_pays():
    learner, right = timed({1: 0.1, 2: 0.1}), [(TokenTree.chain([5], [0.9]), [5, 6])]
    for seconds in (0.1, 0.1, 3):
        learner.budget(Load(1))
        learner.note_round(Load(1), RoundOutcome(2, 0.02, seconds, right))
    assert learner.budget(Load(1)).nodes


def test_a_new_batch_size_does_not_restart_draft_prefill_in_a_backoff():
    assert backed_off().budget(Load(8)).fallback == "does_not_pay"


@pytest.mark.parametrize(("idle_seconds", "speculates"), [(1, False), (121, True)])
def test_a_backoff_runs_out_on_an_idle_server_too(idle_seconds, speculates):
    learner = backed_off()
    learner.note_idle(idle_seconds)
    learner.note_round(Load(1), RoundOutcome(1, 0, 0.1))
    assert bool(learner.budget(Load(1)).nodes) == speculates


def test_one_slow_prefill_is_forgotten_while_other_requests_speculate():
    learner, tree = timed({1: 0.1}), TokenTree.chain([5], [0.9])
    learner.budget(Load(1))
    learner.note_prefill(100, 60)
    assert not learner.prefill_pays(100, tokens_left=500)
    for _ in range(1000):
        is_plain = not learner.budget(Load(1)).nodes
        outcome = (
            RoundOutcome(1, 0, 0.1) if is_plain else RoundOutcome(2, 0.01, 0.1, [(tree, [5, 6])])
        )
        learner.note_round(Load(1), outcome)
    assert learner.prefill_pays(100, tokens_left=500)


def test_a_long_run_without_prefills_leaves_their_limits_as_they_were():
    learner, tree = timed({1: 0.1}), TokenTree.chain([5], [0.9])
    learner.budget(Load(1))
    learner.note_prefill(100, 0.1)
    limits = learner.prefill_rows(), learner.prompt_tokens(500)
    assert limits == (250, pytest.approx(1305, abs=1))
    for _ in range(2000):
        learner.note_round(Load(1), RoundOutcome(2, 0.01, 0.1, [(tree, [5, 6])]))
    assert (learner.prefill_rows(), learner.prompt_tokens(500)) == limits


@pytest.mark.parametrize(
    ("seconds", "least", "most"), [(0.0005, 1, 1), (0.01, 0.05, 0.15), (60, 0.01, 0.03)]
)
def test_searches_that_find_nothing_get_a_hundredth_of_the_time(seconds, least, most):
    learner, load, searches = timed({1: 0.1}), Load(1, has_drafter=False), 0
    for _ in range(400):
        if learner.budget(load).merged_nodes:
            learner.note_search(load, [TokenTree()], seconds)
            searches += 1
        learner.note_round(load, RoundOutcome(1, 0, 0.1))
    assert least <= searches / 400 <= most


def test_a_drafter_as_slow_as_its_target_is_tried_only_after_a_backoff():
    target = TargetServiceInfoResponse(max_pass_rows=144, step_seconds=0.01, pass_bytes=100)
    small, learner = (
        policy_for(target, None, DraftInfo(step_seconds=0.012, pass_bytes=n)) for n in (10, 130)
    )
    small.note_round(Load(1), RoundOutcome(1, 0, 0.01))
    assert small.budget(Load(1)).nodes  # Only other load can have made it so slow.
    learner.note_round(Load(1), RoundOutcome(1, 0, 0.01))
    budget = learner.budget(Load(1))
    assert (budget.nodes, budget.fallback, budget.merged_nodes) == (0, "does_not_pay", 62)
    learner.note_idle(121)
    learner.note_round(Load(1), RoundOutcome(1, 0, 0.01))
    assert learner.budget(Load(1)).nodes


def test_drawn_trees_and_sure_copies_together_fit_the_pass():
    learner = timed({16: 0.1, 144: 0.1})
    nodes = learner.budget(Load(16)).nodes
    draws = tuple(Draw(node, (1,), (0,)) for node in range(nodes))
    drawn = replace(TokenTree.chain([1] * nodes, [0.1] * nodes), draws=draws)
    pruned = learner.prune(Load(16), [TokenTree.chain([1] * 32, [0.99] * 32), drawn] * 8)
    assert 16 + sum(map(len, pruned)) == 144


def test_rows_go_to_the_request_that_can_use_them():
    learner = timed({7: 0.2, 6: 0.1, 2: 0.1})
    sure, unsure = TokenTree.chain([1] * 4, [0.9, 0.8, 0.7, 0.6]), TokenTree.chain([1], [0.1])
    assert learner.budget(Load(2)).nodes
    assert learner.prune(Load(2), [unsure, sure]) == [TokenTree(), sure]


def test_a_drawn_tree_is_cut_whatever_it_drew():
    def kept(prob):
        learner = timed({1: 0.1, 16: 0.5})
        learner.budget(Load(1))
        draws = tuple(Draw(node, (1,), (0,)) for node in range(12))
        tree = replace(TokenTree.chain([1] * 12, [prob] * 12), draws=draws)
        return len(learner.prune(Load(1), [tree])[0])

    assert 0 < kept(0.99) == kept(0.01) < 12


def test_a_long_prompt_is_not_prefilled_for_a_short_answer():
    learner = trained(ZEN_5).policy
    assert learner.budget(Load(1)).nodes
    assert learner.prefill_pays(4000, tokens_left=200)
    assert not learner.prefill_pays(4000, tokens_left=5)
    assert not learner.prefill_pays(4000, tokens_left=200, other_seconds=20)


def test_drift_and_stalls_do_not_change_how_sizes_compare():
    times, rng = PassTimes(), random.Random(0)
    for step in range(400):
        rows = rng.choice([4, 5]) if step < 200 else 4
        times.note(rows, rows * 1.005**step * (30 if step % 50 == 7 else 1))
    four, five = times.seconds([4, 5])
    assert four == pytest.approx(4 * 1.005**400, rel=0.1)
    assert five / four == pytest.approx(1.25, rel=0.05)


def test_an_unsure_copy_gets_no_rows_that_a_prefill_showed_to_be_slow():
    learner = timed({1: 0.175, 5: 0.19, 144: 4.9})
    learner.budget(Load(1))
    copy = TokenTree.chain(range(62), [0.9**depth for depth in range(1, 63)])
    [tree] = learner.prune(Load(1), [copy])
    assert 4 <= len(tree) < 16


def test_calibration_learns_from_nodes_that_were_never_verified():
    calibration, tree = Calibration(), TokenTree((7, 8), (0, 1), (0.9, 0.81))
    for index in range(900):
        calibration.note(tree, [7 if index % 3 == 0 else 9])
    assert calibration.probs(tree) == pytest.approx([1 / 3, 1 / 9], abs=0.04)


@pytest.mark.parametrize("prob", [math.nan, math.inf, -1, 0, 7])
def test_probs_that_make_no_sense_still_give_a_tree(prob):
    learner = timed({1: 0.1, 3: 0.11, 4: 0.5})
    tree = TokenTree((1, 2, 3), (0, 1, 2), (prob, 0.5, prob))
    for _ in range(3):
        budget = learner.budget(Load(1))
        [kept] = learner.prune(Load(1), [learner.calibrated(tree)])
        learner.note_round(Load(1), RoundOutcome(3, 0.001, 0.11, [(tree, [1, 2, 3, 4])]))
    assert kept.token_ids == tree.token_ids[: len(kept)]
    assert 0 < budget.tokens_per_second < math.inf
    assert 0 <= budget.min_prob <= 1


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
    learner = timed({requests: 0.1, 128: 0.1}, fixed)
    assert learner.budget(Load(requests, 0, graphs))[:2] == expected


def test_a_simulation_gets_trees_deep_enough_for_its_length():
    assert policy(simulated_acceptance=8.5).budget(Load(1))[:2] == (9, None)
