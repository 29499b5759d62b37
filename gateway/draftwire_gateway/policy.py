"""How many draft nodes a round can afford. Pure."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from draftwire.tree import MAX_DRAFT_NODES
from draftwire.v1 import common_pb2, target_pb2
from draftwire_gateway.fallback import Fallback

# Past this, a node is so seldom accepted that drafting it costs more than it gains.
_MAX_CHOSEN_NODES = 15


class Budget(NamedTuple):
    nodes: int  # For each request.
    fallback: Fallback | None = None


@dataclass(frozen=True)
class Policy:
    most_nodes: int
    affordable_rows: int  # What a pass may grow to for the sake of draft nodes.
    max_rows: int

    @classmethod
    def for_target(
        cls, target: target_pb2.TargetServiceInfoResponse, fixed_nodes: int | None
    ) -> Self:
        if fixed_nodes is None and target.simulated_acceptance:
            # The longer of the two simulated paths, and a node to reject, as real rounds have.
            fixed_nodes = min(math.ceil(target.simulated_acceptance), MAX_DRAFT_NODES)
        if fixed_nodes is None:
            return cls(_MAX_CHOSEN_NODES, target.cheap_rows, target.max_pass_rows)
        return cls(fixed_nodes, target.max_pass_rows, target.max_pass_rows)

    def budget(
        self, requests: int, prompt_rows: int, graphs: Sequence[common_pb2.GraphShape]
    ) -> Budget:
        """The first rung of the ladder that holds, for the `requests` that are decoding."""
        # Beside graphs, prompt chunks can take a pass of their own and crowd out no tree.
        affordable = self.affordable_rows - (0 if graphs else prompt_rows)
        rows = min(affordable, self.max_rows - prompt_rows)
        wanted = min(_nodes_each(rows, requests), self.most_nodes)
        if not wanted:
            return Budget(0, Fallback.BATCH_FULL)
        if not graphs:
            return Budget(wanted)

        fitting = _most_nodes_on((each for each in graphs if each.captured), requests)
        if fitting >= wanted:
            return Budget(wanted)
        if fitting:
            return Budget(fitting, Fallback.GRAPH_SMALLER_TREES)
        if _most_nodes_on(graphs, requests):
            return Budget(0, Fallback.GRAPH_CAPTURE_FAILED)
        return Budget(0, Fallback.GRAPH_BATCH_TOO_LARGE)


def _nodes_each(rows: int, requests: int) -> int:
    return max(0, rows // max(requests, 1) - 1)


def _most_nodes_on(graphs: Iterable[common_pb2.GraphShape], requests: int) -> int:
    rows = max((each.rows for each in graphs if each.sequences >= requests), default=0)
    return _nodes_each(rows, requests)
