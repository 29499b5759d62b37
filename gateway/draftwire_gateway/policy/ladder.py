"""The limits that the target's pass and its graphs put on trees."""

from collections.abc import Iterable

from draftwire.v1 import common_pb2
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.policy.interface import Budget, Load


def first_rung(wanted: int, load: Load, max_rows: int) -> Budget:
    """As many of the `wanted` nodes for each request as fit, and why if that is fewer."""
    wanted = min(wanted, _nodes_each(max_rows - load.prompt_rows, load.requests))
    if not wanted:
        return Budget(0, Fallback.BATCH_FULL)
    if not load.graphs:
        return Budget(wanted)

    fitting = _most_nodes_on((each for each in load.graphs if each.captured), load.requests)
    if fitting >= wanted:
        return Budget(wanted)
    if fitting:
        return Budget(fitting, Fallback.GRAPH_SMALLER_TREES)
    if _most_nodes_on(load.graphs, load.requests):
        return Budget(0, Fallback.GRAPH_CAPTURE_FAILED)
    return Budget(0, Fallback.GRAPH_BATCH_TOO_LARGE)


def _nodes_each(rows: int, requests: int) -> int:
    return max(0, rows // max(requests, 1) - 1)


def _most_nodes_on(graphs: Iterable[common_pb2.GraphShape], requests: int) -> int:
    rows = max((each.rows for each in graphs if each.sequences >= requests), default=0)
    return _nodes_each(rows, requests)
