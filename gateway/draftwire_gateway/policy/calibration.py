"""Learns how often nodes are accepted, by the confidence that the drafter had in them."""

from bisect import bisect
from collections.abc import Sequence

from draftwire.tree import TokenTree

_BIN_EDGES = (0.03, 0.07, 0.15, 0.3, 0.5, 0.7, 0.85)
# In claimed acceptances: the weight of the drafter's word, and how much a bin remembers.
_TRUST, _MEMORY = 2.0, 60.0


class Calibration:
    """It judges a node's share: its chance once its parent is accepted.

    The emitted tokens settle that for every child of the accepted path, verified or not. So a kind
    of node that has stopped being verified can still prove itself.
    """

    def __init__(self) -> None:
        self._claimed = [0.0] * (len(_BIN_EDGES) + 1)
        self._accepted = self._claimed.copy()

    def chances(self, tree: TokenTree) -> list[float]:
        """None is above its parent's."""
        # A bin with little to go on follows the others.
        overall = min((sum(self._accepted) + _TRUST) / (sum(self._claimed) + _TRUST), 1)
        factors = [
            (accepted + _TRUST * overall) / (claimed + _TRUST)
            for accepted, claimed in zip(self._accepted, self._claimed, strict=True)
        ]
        chances = [1.0]
        for parent, share in zip(tree.parents, _shares(tree), strict=True):
            chances.append(chances[parent] * min(share * factors[bisect(_BIN_EDGES, share)], 1))
        return chances[1:]

    def note(self, tree: TokenTree, token_ids: Sequence[int]) -> None:
        depths = {0: 0}  # Of the accepted nodes.
        nodes = zip(tree.parents, tree.token_ids, _shares(tree), strict=True)
        for node, (parent, token, share) in enumerate(nodes, start=1):
            if (depth := depths.get(parent, len(token_ids))) < len(token_ids):
                if is_right := token == token_ids[depth]:
                    depths[node] = depth + 1
                index, kept = bisect(_BIN_EDGES, share), 1 - share / _MEMORY
                self._claimed[index] = self._claimed[index] * kept + share
                self._accepted[index] = self._accepted[index] * kept + is_right


def _shares(tree: TokenTree) -> list[float]:
    """In [0, 1], whatever the drafter sent."""
    chances = (1.0, *tree.chances)
    shares = (
        chance / chances[parent] if chances[parent] else 0.0
        for chance, parent in zip(tree.chances, tree.parents, strict=True)
    )
    return [min(share, 1.0) if share > 0 else 0.0 for share in shares]
