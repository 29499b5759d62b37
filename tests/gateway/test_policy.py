import pytest

from draftwire.v1.common_pb2 import GraphShape
from draftwire.v1.target_pb2 import TargetServiceInfoResponse
from draftwire_gateway.policy import Policy


def policy(fixed, **target):
    return Policy.for_target(
        TargetServiceInfoResponse(cheap_rows=6, max_pass_rows=64, **target), fixed
    )


@pytest.mark.parametrize(
    ("fixed", "requests", "prompt_rows", "expected"),
    [
        (None, 1, 0, (5, None)),
        (None, 2, 0, (2, None)),
        (None, 4, 0, (0, "batch_full")),
        (None, 1, 40, (0, "batch_full")),
        (8, 4, 0, (8, None)),
        (8, 20, 0, (2, None)),
    ],
)
def test_cheap_rows_are_shared_out_unless_the_budget_is_fixed(
    fixed, requests, prompt_rows, expected
):
    assert policy(fixed).budget(requests, prompt_rows, []) == expected


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        (2, (7, None)),
        (3, (4, "graph_smaller_trees")),
        (5, (0, "graph_capture_failed")),
        (17, (0, "graph_batch_too_large")),
    ],
)
def test_the_ladder(requests, expected):
    graphs = [GraphShape(rows=16, sequences=4, captured=True), GraphShape(rows=32, sequences=32)]
    assert policy(7).budget(requests, 0, graphs) == expected


def test_beside_graphs_a_prompt_crowds_out_no_tree():
    assert policy(None).budget(1, 40, [GraphShape(rows=8, sequences=8, captured=True)]) == (5, None)


def test_a_simulation_gets_trees_deep_enough_for_its_length():
    assert policy(None, simulated_acceptance=8.5).budget(1, 0, []) == (9, None)
