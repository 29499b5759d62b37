"""A fixed number of draft nodes, within the limits of the target's pass and its graphs."""

from collections.abc import Sequence
from typing import NamedTuple

from draftwire.tree import TokenTree
from draftwire.v1.common_pb2 import GraphShape
from draftwire_gateway.fallback import Fallback

# Each tree before pruning, and the tokens that followed its root.
VerifiedTrees = Sequence[tuple[TokenTree, Sequence[int]]]


class Load(NamedTuple):
    """A round before any tree is added."""

    requests: int  # That take a single step.
    prompt_rows: int = 0
    graphs: Sequence[GraphShape] = ()


class Budget(NamedTuple):
    nodes: int  # For each request.
    fallback: Fallback | None = None
    tokens_per_second: float = 0.0  # As in ProposeRequest.
    min_prob: float = 0.0  # ProposeRequest.least_chance.


class Outcome(NamedTuple):
    """What a round did. Its two times include the gateway's own."""

    rows: int
    draft_seconds: float
    verify_seconds: float
    trees: VerifiedTrees = ()


class FixedPolicy:
    def __init__(self, max_rows: int, nodes: int) -> None:
        self._max_rows, self._nodes = max_rows, nodes

    def budget(self, load: Load) -> Budget:
        def nodes_within(*rows: int) -> int:
            return max(max(rows, default=0) // load.requests - 1, 0)

        nodes = min(self._nodes, nodes_within(self._max_rows - load.prompt_rows))
        if not nodes:
            return Budget(0, Fallback.BATCH_FULL)
        graphs = [each for each in load.graphs if each.sequences >= load.requests]
        fitting = nodes_within(*(each.rows for each in graphs if each.captured))
        if fitting >= nodes or not load.graphs:
            return Budget(nodes)
        if fitting:
            return Budget(fitting, Fallback.GRAPH_SMALLER_TREES)
        if nodes_within(*(each.rows for each in graphs)):
            return Budget(0, Fallback.GRAPH_CAPTURE_FAILED)
        return Budget(0, Fallback.GRAPH_BATCH_TOO_LARGE)

    def prefill_pays(self, tokens: float, tokens_left: int, other_seconds: float = 0) -> bool:
        """Whether the rest of an answer will repay the drafter's prefill of these tokens."""
        return True

    def prune(self, load: Load, trees: Sequence[TokenTree]) -> list[TokenTree]:
        return list(trees)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        """Takes the time of a draft prefill."""

    def note_idle(self, seconds: float) -> None:
        """Takes the time between two rounds."""

    def note_round(self, load: Load, outcome: Outcome) -> None:
        """Takes every round, plain ones and prefills too."""

    def note_trees(self, trees: VerifiedTrees) -> None:
        """The slow part of learning from a round. The next budget does not wait for it."""
