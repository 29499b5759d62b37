"""Corrects the drafter's probabilities by how often its tokens turn out to be right."""

from collections.abc import Sequence

from draftwire.tree import TokenTree

_DECAY, _PRIOR = 0.98, 2.0  # The prior counts for this many accepted tokens.


class Calibration:
    def __init__(self) -> None:
        self._claimed = self._accepted = _PRIOR

    @property
    def factor(self) -> float:
        return self._accepted / self._claimed

    def probs(self, tree: TokenTree) -> list[float]:
        """That each node is accepted. None is above its parent's."""
        probs, factor = [1.0], self.factor
        for parent, share in zip(tree.parents, _given_parent(tree), strict=True):
            probs.append(probs[parent] * min(share * factor, 1))
        return probs[1:]

    def note(self, tree: TokenTree, token_ids: Sequence[int]) -> None:
        """The tokens settle every child of the accepted path, even one that was pruned."""
        self._claimed, self._accepted = (
            _PRIOR + (x - _PRIOR) * _DECAY for x in (self._claimed, self._accepted)
        )
        depths = {0: 0}  # Of the accepted nodes.
        nodes = zip(tree.parents, tree.token_ids, _given_parent(tree), strict=True)
        for node, (parent, token, share) in enumerate(nodes, start=1):
            if (depth := depths.get(parent, len(token_ids))) < len(token_ids):
                self._claimed += share
                if token == token_ids[depth]:
                    depths[node] = depth + 1
                    self._accepted += 1


def _given_parent(tree: TokenTree) -> list[float]:
    """In [0, 1], whatever the drafter sent."""
    probs = (1.0, *tree.probs)
    pairs = zip(tree.probs, tree.parents, strict=True)
    return [min(1.0, own / probs[up]) if own > 0 < probs[up] else 0.0 for own, up in pairs]
