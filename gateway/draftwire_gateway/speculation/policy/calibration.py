"""Corrects the drafter's probabilities by how often its tokens turn out to be right."""

from collections.abc import Sequence

from draftwire.tree import TokenTree

_DECAY = 0.98  # A tree is remembered for about 50 more.
_PRIOR = 2.0  # The drafter's own word counts for this many accepted tokens.


class Calibration:
    def __init__(self) -> None:
        self._claimed = self._accepted = _PRIOR

    @property
    def factor(self) -> float:
        return self._accepted / self._claimed

    def probs(self, tree: TokenTree) -> list[float]:
        """Returns the probability that each node is accepted. None is above its parent's."""
        probs, factor = [1.0], self.factor
        for parent, share in zip(tree.parents, tree.shares(), strict=True):
            probs.append(probs[parent] * min(share * factor, 1))
        return probs[1:]

    def note(self, tree: TokenTree, token_ids: Sequence[int]) -> None:
        """The tokens settle every child of the accepted path, even one that was pruned."""
        self._claimed, self._accepted = (
            _PRIOR + (x - _PRIOR) * _DECAY for x in (self._claimed, self._accepted)
        )
        accepted_depths = {0: 0}
        nodes = zip(tree.parents, tree.token_ids, tree.shares(), strict=True)
        for node, (parent, token, share) in enumerate(nodes, start=1):
            if (depth := accepted_depths.get(parent, len(token_ids))) < len(token_ids):
                self._claimed += share
                if token == token_ids[depth]:
                    accepted_depths[node] = depth + 1
                    self._accepted += 1
