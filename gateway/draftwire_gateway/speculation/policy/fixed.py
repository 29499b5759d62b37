"""A fixed number of draft nodes, within the limits of the target's pass and its graphs."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from draftwire.tree import TokenTree
from draftwire.v1.common_pb2 import GraphShape
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.speculation.policy.calibration import Calibration

# Each entry is a tree as the drafter sent it, and the tokens that followed its root.
VerifiedTrees = Sequence[tuple[TokenTree, Sequence[int]]]

# This is about eight of a CPU's chunks. A limit in seconds would make the trees depend on a time.
_PREFILL_ROWS = 1024


class Load(NamedTuple):
    """A round before any tree is added."""

    requests: int  # This counts the requests that take a single step.
    prompt_rows: int = 0
    graphs: Sequence[GraphShape] = ()
    has_drafter: bool = True


class Budget(NamedTuple):
    """The nodes that each request may have in one round."""

    nodes: int  # The drafter is asked for this many.
    fallback: Fallback | None = None
    # These two are sent in the ProposeRequest.
    tokens_per_second: float = 0.0
    min_prob: float = 0.0
    merged_nodes: int = 0  # All sources together may give this many. At zero, only the drafter.
    merged_min_prob: float = 0.0
    even_nodes: int = 0  # The pass has room for this many in every request.


class RoundOutcome(NamedTuple):
    """What a round did. Its two times include the gateway's own."""

    rows: int
    draft_seconds: float
    verify_seconds: float
    trees: VerifiedTrees = ()
    other_accepted: int = 0  # This counts tokens of requests that the drafter was not asked for.


class FixedPolicy:
    def __init__(self, max_rows: int, nodes: int) -> None:
        self._max_rows, self._nodes = max_rows, nodes
        self._calibration = Calibration()

    def budget(self, load: Load) -> Budget:
        nodes, fallback = self._room(load)
        return Budget(nodes * load.has_drafter, fallback, merged_nodes=nodes, even_nodes=nodes)

    def _room(self, load: Load) -> tuple[int, Fallback | None]:
        def nodes_within(*rows: int) -> int:
            return max(max(rows, default=0) // load.requests - 1, 0)

        nodes = min(self._nodes, nodes_within(self._max_rows - load.prompt_rows))
        if not nodes:
            return 0, Fallback.BATCH_FULL
        graphs = [each for each in load.graphs if each.sequences >= load.requests]
        fitting = nodes_within(*(each.rows for each in graphs if each.captured))
        if fitting >= nodes or not load.graphs:
            return nodes, None
        if fitting:
            return fitting, Fallback.GRAPH_SMALLER_TREES
        if nodes_within(*(each.rows for each in graphs)):
            return 0, Fallback.GRAPH_CAPTURE_FAILED
        return 0, Fallback.GRAPH_BATCH_TOO_LARGE

    def needs_drafter(self, tree: TokenTree, tokens_left: int) -> bool:
        """Whether to ask the drafter for a request that has this tree from the other sources."""
        return True

    def prefill_pays(self, tokens: float, tokens_left: int, other_seconds: float = 0) -> bool:
        """Whether the rest of an answer will repay the drafter's prefill of these tokens."""
        return True

    def prompt_tokens(self, tokens_left: int) -> int:
        """How much of a prompt a draft model should prefill, for an answer this long."""
        return sys.maxsize

    def prefill_rows(self) -> int:
        """How much draft prefill one round may wait for."""
        return _PREFILL_ROWS

    def calibrated(self, tree: TokenTree) -> TokenTree:
        """The drafter's tree, with the probabilities that experience gives its nodes."""
        return replace(tree, probs=tuple(self._calibration.probs(tree)))

    def prune(
        self, load: Load, trees: Sequence[TokenTree], drafted: Sequence[TokenTree | None] = ()
    ) -> list[TokenTree]:
        """`drafted` has the drafter's own part of each tree, where it was asked."""
        return list(trees)

    def note_search(self, load: Load, trees: Sequence[TokenTree], seconds: float) -> None:
        """Takes the trees of the sources that need no model, and what finding them took."""

    def note_prefill(self, tokens: int, seconds: float) -> None:
        """Takes the time of a draft prefill."""

    def note_idle(self, seconds: float) -> None:
        """Takes the time between two rounds."""

    def note_round(self, load: Load, outcome: RoundOutcome) -> None:
        """Takes every round, plain ones and prefills too."""

    def note_trees(self, trees: VerifiedTrees) -> None:
        """Does the slow part of learning from a round. The next budget does not wait for it."""
        for tree, token_ids in trees:
            self._calibration.note(tree, token_ids)
