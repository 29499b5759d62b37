"""Simulated drafters. Each guess is as likely to be right as its drafter's honesty makes it."""

import random
from dataclasses import dataclass
from functools import cache

from draftwire.tree import TokenTree
from draftwire_draft.trees.best_first import BestFirst
from draftwire_gateway.speculation.policy.fixed import Budget

POSITIONS = 127
_CHILDREN, _MAX_PASSES = 4, 12
Path = tuple[int, ...]


@dataclass(frozen=True)
class Drafter:
    honesty: float = 1.0  # The drafter is right this share of the times that it claims to be.
    slowness: float = 1.0  # It takes this many times as long as the machine's usual drafter.


DRAFTERS = {
    "good": Drafter(),
    "weak": Drafter(honesty=0.6),
    "useless": Drafter(honesty=0),
    "oversized": Drafter(slowness=16),
}


@cache
def _shares(position: int, path: Path) -> list[float]:
    """Token t is the drafter's choice number t. The first is right 66% of the time, as
    SmolLM2-135M's is, and it is much surer in some places than in others."""
    best = 0.2 + 0.79 * random.Random(f"{position} {path}").betavariate(0.7, 0.5)
    return [best, *(min((1 - best) * 0.42**rank, best) for rank in range(1, _CHILDREN))]


def accepted_tokens(tree: TokenTree, position: int, honesty: float, rng: random.Random) -> Path:
    """The accepted path and the bonus token."""
    children = {pair: n for n, pair in enumerate(zip(tree.parents, tree.token_ids, strict=True), 1)}
    node: int | None = 0
    path: Path = ()
    while node is not None:
        weights = [share * honesty for share in _shares(position, path)]
        path += tuple(rng.choices(range(_CHILDREN + 1), [*weights, 1 - sum(weights)]))
        node = children.get((node, path[-1]))
    return path


@cache
def expected_tokens(token_ids: Path, parents: Path, position: int, honesty: float) -> float:
    """The mean length of `accepted_tokens`, for the tree of these nodes."""
    nodes: list[tuple[Path, float]] = [((), 1.0)]
    for token, parent in zip(token_ids, parents, strict=True):
        path, prob = nodes[parent]
        nodes.append(((*path, token), prob * honesty * _shares(position, path)[token]))
    return sum(prob for _, prob in nodes)


@cache
def _growth(
    position: int, nodes: int, width: int, least: float, children: int = _CHILDREN
) -> list[tuple[TokenTree, float]]:
    """After each pass: the best tree so far, and the tokens that another pass promises."""
    found: dict[Path, float] = {(): 1.0}
    run: set[Path] = set()
    due: list[Path] = [()]
    steps = []
    for _ in range(_MAX_PASSES):
        run.update(due)
        for path in due:
            shares = enumerate(_shares(position, path)[:children])
            found |= {(*path, token): found[path] * share for token, share in shares}
        ranked = sorted(found, key=lambda p: -found[p])
        best = ranked[1 : 1 + nodes]
        weakest = max(found[best[-1]] if len(best) == nodes else 0, least)
        due = [path for path in best if path not in run and found[path] > least][:width]
        tree = TokenTree(
            tuple(path[-1] for path in best),
            tuple(ranked.index(path[:-1]) for path in best),
            tuple(found[path] for path in best),
        )
        steps.append((tree, sum(max(found[path] * 0.85 - weakest, 0) for path in due)))
    return steps


def draft(
    positions: list[int], budget: Budget, pass_seconds: float, *, on_graphs: bool
) -> tuple[list[TokenTree], int]:
    """The trees and their passes. As in the draft service, a graph's passes are set by the budget,
    and a CPU takes another only if that promises more than it costs."""
    nodes = budget.nodes
    if on_graphs:
        shape = BestFirst.fixed(nodes)
        growths = [_growth(each, nodes, shape.width, 0, shape.children) for each in positions]
        passes = shape.passes
    else:
        least = min(round(budget.min_prob, 2), 0.99)
        growths = [_growth(each, nodes, tree_width(nodes), least) for each in positions]
        cost = pass_seconds * budget.tokens_per_second or 0.3 * len(positions)
        gains = (sum(gain for _, gain in step) for step in zip(*growths, strict=True))
        passes = next((n for n, gain in enumerate(gains, 1) if gain <= cost), _MAX_PASSES)
    return [each[passes - 1][0] for each in growths], passes


def tree_width(nodes: int, *, on_graphs: bool = False) -> int:
    return BestFirst.fixed(nodes).width if on_graphs else min(1 + nodes // 4, 8)
