"""Grows trees on a CPU, where the host can decide after each pass what the next should run.

Lookup and the draft model make one tree. Where the sequence repeats itself, the first pass runs the
whole copy, which saves a pass for each of its tokens that the model agrees with.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from draftwire.tree import TokenTree
from draftwire_draft.growth import CHILDREN, MAX_PASSES, chances_from
from draftwire_draft.lookup import History
from draftwire_engine.adjuster import Adjuster
from draftwire_engine.batch import Segment, build_batch
from draftwire_engine.engine import Engine

_MAX_WIDTH = 8
_MAX_COPIED = 6
_MIN_MATCH_TO_COPY = 2
# Another pass must promise this many more accepted tokens for each sequence.
_MIN_GAIN = 0.4


@dataclass(frozen=True)
class Search:
    nodes: int

    @property
    def passes(self) -> int:
        """At most. The first runs the root."""
        return min(self.nodes, MAX_PASSES)

    @property
    def width(self) -> int:
        return min(1 + self.nodes // 4, _MAX_WIDTH)

    @property
    def most_copied(self) -> int:
        return min(self.nodes - 1, _MAX_COPIED)

    @property
    def cache_entries(self) -> int:
        return (self.passes - 1) * self.width + self.most_copied if self.nodes else 0


@dataclass(eq=False, slots=True)
class _Node:
    token: int
    parent: "_Node | None"
    chance: float = 0.0
    children: dict[int, "_Node"] = field(default_factory=dict)


class _Tree:
    """One sequence's candidates. Parents come first in both lists."""

    def __init__(self, search: Search, root: Segment, history: History, vocab_size: int) -> None:
        self._search, self._root = search, root
        self._candidates: list[_Node] = []
        self._run = [_Node(root.token_ids[-1], None, 1.0)]  # In the order of their cache entries.
        self._finished = 0  # How many of those earlier passes have run.
        if (match := history.match()) and match.length >= _MIN_MATCH_TO_COPY:
            for token in history.copy_from(match.follower, search.most_copied):
                if token >= vocab_size:
                    break
                self._run.append(self._child(self._run[-1], token))

    @property
    def due(self) -> list[_Node]:
        return self._run[self._finished :]

    def segment(self) -> Segment:
        tree = _as_tree(self._run[1:])
        skipped = self._finished and len(self._root.token_ids) - 1 + self._finished
        return replace(self._root, tree=tree, skipped_rows=skipped)

    def add_children(self, node: _Node, token_ids: list[int], shares: list[float]) -> None:
        for token, share in zip(token_ids, shares, strict=True):
            if share:
                self._child(node, token).chance = node.chance * share

    def choose_next(self) -> float:
        """Picks the next pass's nodes. A child gains its chance less that of the node that it
        pushes out of the tree, and this returns the sum of those gains."""
        self._finished, ranked, run = len(self._run), self._ranked(), set(self._run)
        nodes = self._search.nodes
        weakest = ranked[nodes - 1].chance if len(ranked) >= nodes else 0
        chosen = [node for node in ranked if node not in run][: self._search.width]
        self._run += [node for node in chosen if node.chance > weakest]
        return sum(node.chance - weakest for node in self.due)

    def best(self) -> TokenTree:
        return _as_tree(self._ranked()[: self._search.nodes])

    def _ranked(self) -> list[_Node]:
        # Stable, so that a parent stays ahead of a child as likely as itself.
        return sorted((n for n in self._candidates if n.chance), key=lambda node: -node.chance)

    def _child(self, parent: _Node, token: int) -> _Node:
        if token not in parent.children:
            parent.children[token] = _Node(token, parent)
            self._candidates.append(parent.children[token])
        return parent.children[token]


def _as_tree(nodes: Sequence[_Node]) -> TokenTree:
    numbers: dict[_Node | None, int] = {node: number for number, node in enumerate(nodes, start=1)}
    return TokenTree(
        tuple(node.token for node in nodes),
        tuple(numbers.get(node.parent, 0) for node in nodes),
        tuple(node.chance for node in nodes),
    )


def search_trees(
    engine: Engine,
    search: Search,
    roots: Sequence[Segment],
    histories: Sequence[History],
    adjuster: Adjuster | None,
) -> list[TokenTree]:
    """The roots' pages have room for `search.cache_entries`."""
    vocab_size = engine.config.vocab_size
    trees = [_Tree(search, *each, vocab_size) for each in zip(roots, histories, strict=True)]
    for _ in range(search.passes):
        _run_pass(engine, trees, adjuster)
        if sum(tree.choose_next() for tree in trees) < _MIN_GAIN * len(trees):
            break
    return [tree.best() for tree in trees]


def _run_pass(engine: Engine, trees: Sequence[_Tree], adjuster: Adjuster | None) -> None:
    segments = [tree.segment() for tree in trees]
    batch = build_batch([each for each in segments if each.rows], engine.device)
    logits = engine.logits(batch)
    if adjuster:
        logits = adjuster.apply_to_segments(logits, batch, segments)
    due = [(tree, node) for tree in trees for node in tree.due]
    token_ids, scores = engine.ops.top_tokens(logits, batch.sampling, CHILDREN)
    rows = zip(due, token_ids.tolist(), chances_from(scores).tolist(), strict=True)
    for (tree, node), children, shares in rows:
        tree.add_children(node, children, shares)
