"""What the next trees will be worth, going by the latest ones."""

from collections.abc import Sequence

import numpy as np

from draftwire.tree import MAX_DRAFT_NODES
from draftwire_gateway.policy.cost_curve import Floats

_TREES = 32
# Until trees are seen, the best node has this chance, the second half of it, and so on.
_FIRST_CHANCE = 0.7
_RANKS = np.arange(1, MAX_DRAFT_NODES + 1)


class Outlook:
    def __init__(self) -> None:
        self._trees = np.zeros((_TREES, MAX_DRAFT_NODES))
        self._trees[0] = _FIRST_CHANCE / _RANKS
        self._seen = 1

    def note(self, chances: Sequence[float], *, was_cut: bool) -> None:
        """A tree that its budget cut would have gone on. Otherwise budgets could never grow."""
        tree, size = self._trees[self._seen % _TREES], len(chances)
        tree[:size] = sorted(chances, reverse=True)
        tree[size:] = tree[size - 1] * size / _RANKS[size:] if was_cut and size else 0
        self._seen += 1

    def accepted_tokens(self, requests: int, most_nodes: int) -> Floats:
        """Entry k is for the likeliest k nodes in the trees of that many requests."""
        trees = self._trees[: self._seen, :most_nodes]
        sums = np.concatenate(([0], np.sort(trees, axis=None)[::-1].cumsum()))
        scale = len(trees) / requests
        nodes = np.arange(requests * most_nodes + 1)
        return np.asarray(np.interp(nodes * scale, np.arange(len(sums)), sums / scale))
