"""Guesses how the target will decide a tree: which path it accepts, and its bonus token."""

import heapq
from collections.abc import Sequence

from draftwire.tree import TokenTree


def likeliest_outcomes(
    tree: TokenTree, children: Sequence[dict[int, float]], count: int
) -> list[tuple[int, ...]]:
    """`children` has the chance of each next token, for the root and for each node."""
    paths: list[tuple[int, ...]] = [()]
    reached = [1.0]
    for token, parent in zip(tree.token_ids, tree.parents, strict=True):
        paths.append((*paths[parent], token))
        reached.append(reached[parent] * children[parent].get(token, 0))
    chances = {
        (*path, token): chance * share
        for path, chance, shares in zip(paths, reached, children, strict=True)
        for token, share in shares.items()
    }
    # A token that has a node would be accepted, and the walk would go on.
    endings = [path for path in chances.keys() - paths if chances[path]]
    return heapq.nlargest(count, sorted(endings), key=chances.__getitem__)
