"""Grows trees on a CPU, where the host can decide after each pass what the next should run.

It also uses prompt lookup. Where the sequence repeats itself, one pass runs the whole copied
continuation, which saves a pass for each of its tokens that the model agrees with.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from torch import Tensor

from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire_draft.history import TokenHistory
from draftwire_draft.interface import DraftJob, Thresholds
from draftwire_draft.trees.interface import Roots
from draftwire_draft.trees.probs import CHILDREN, probs_from
from draftwire_engine.batch import Sampling, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.engine import Engine
from draftwire_engine.logits_processor import LogitsProcessor

_MAX_PASSES = 12
_MAX_WIDTH = 8
_ENTRIES_PER_NODE = 3
# Below this probability, a copied token's row costs more than the pass that it may save.
_MIN_COPY_PROB = 0.2
# A node's best child typically has this share of the node's probability.
_BEST_SHARE = 0.85
# If the gateway sends no threshold, another pass must add this many expected tokens per sequence.
_MIN_GAIN = 0.3

Due = tuple[DraftJob, tuple[int, ...]]  # A pass runs the node at this path from the root.
Shares = dict[int, float]  # The probabilities of the likeliest next tokens.


@dataclass(frozen=True)
class AdaptiveBestFirst:
    engine: Engine
    nodes: int
    thresholds: Thresholds

    @property
    def width(self) -> int:
        return min(1 + self.nodes // 4, _MAX_WIDTH)

    @property
    def cache_entries(self) -> int:
        return min(max(self.nodes - 1, 0) * _ENTRIES_PER_NODE, MAX_DRAFT_NODES)

    def grow(self, roots: Roots) -> list[TokenTree]:
        each_root = zip(roots.jobs, roots.segments, roots.histories, strict=True)
        trees = [_Tree(self, *each) for each in each_root]
        cheap = self.engine.ops.cheap_rows
        for _ in range(_MAX_PASSES):
            started, segments = time.perf_counter(), [tree.segment() for tree in trees]
            due = [(tree, node) for tree in trees for node in tree.due]
            children = self.run_pass(segments, roots.processor, [(t.job, n.path) for t, n in due])
            for (tree, node), shares in zip(due, children, strict=True):
                tree.add_children(node, shares)
            gain = sum(tree.choose_next() for tree in trees)
            # Estimates the next pass's time from this one alone, since the machine's load changes.
            rows, next_rows = sum(each.rows for each in segments), sum(len(t.due) for t in trees)
            seconds = (time.perf_counter() - started) * (cheap + next_rows) / (cheap + rows)
            if gain <= (seconds * self.thresholds.tokens_per_second or _MIN_GAIN * len(trees)):
                break
        return [tree.best() for tree in trees]

    def run_pass(
        self, segments: Sequence[Segment], processor: LogitsProcessor, due: Sequence[Due]
    ) -> list[Shares]:
        batch = build_batch(segments, self.engine.device)
        return self.children(processor.apply(self.engine.logits(batch), batch), batch.sampling, due)

    def children(self, logits: Tensor, sampling: Sampling, due: Sequence[Due]) -> list[Shares]:
        """Returns the likeliest children of each of a pass's outputs."""
        token_ids, scores = self.engine.ops.top_tokens(logits, sampling, CHILDREN)
        return [
            {token: share for token, share in zip(*row, strict=True) if share}
            for row in zip(token_ids.tolist(), probs_from(scores).tolist(), strict=True)
        ]


@dataclass(eq=False, slots=True)
class _Node:
    path: tuple[int, ...]
    prob: float = 0.0
    children: dict[int, "_Node"] = field(default_factory=dict)


class _Tree:
    """One sequence's candidates. Parents come first in both lists."""

    def __init__(
        self, builder: AdaptiveBestFirst, job: DraftJob, root: Segment, history: TokenHistory
    ) -> None:
        self._builder, self.job, self._root, self._history = builder, job, root, history
        self._vocab_size = builder.engine.config.vocab_size
        self._candidates: list[_Node] = []
        self._run = [_Node((), 1.0)]  # They are in the order of their cache entries.
        self._finished = 0  # This many of `_run` have been through a pass.
        if job.healed_token is not None:  # It is nearly always kept, so the first pass runs it.
            self._run.append(self._child(self._run[0], job.healed_token))
            self._run[-1].prob = 1.0
        self._copy_after(self._run[-1], builder.thresholds.min_prob)

    @property
    def due(self) -> list[_Node]:
        return self._run[self._finished :]

    def segment(self) -> Segment:
        tree = TokenTree.of_paths({node.path: node.prob for node in self._run[1:]})
        skipped = self._finished and len(self._root.token_ids) - 1 + self._finished
        return replace(self._root, tree=tree, skipped_rows=skipped)

    def add_children(self, node: _Node, shares: Shares) -> None:
        for token, share in shares.items():
            self._child(node, token).prob = node.prob * share

    def choose_next(self) -> float:
        """Picks the next pass's nodes, and returns the accepted tokens that it should add.

        A new child adds its probability, less that of the node that it pushes out of the tree.
        """
        self._finished, ranked, run = len(self._run), self._ranked(), set(self._run)
        builder = self._builder
        # A node below `min_prob` is worth no pass, but it may still fill a free row.
        last = ranked[builder.nodes - 1].prob if len(ranked) >= builder.nodes else 0
        weakest = max(last, builder.thresholds.min_prob)
        worthy = [node for node in ranked if node.prob * _BEST_SHARE > weakest]
        chosen = [node for node in worthy if node not in run][: min(builder.width, self._room)]
        self._run += chosen
        gain = sum(node.prob * _BEST_SHARE - weakest for node in chosen)
        return gain + self._copy_after(chosen[0], weakest) if chosen else 0

    def best(self) -> TokenTree:
        probs = {node.path: node.prob for node in self._candidates}
        return TokenTree.likeliest(probs, self._builder.nodes)

    @property
    def _room(self) -> int:
        return self._builder.cache_entries + 1 - len(self._run)

    def _copy_after(self, node: _Node, weakest: float) -> float:
        """Adds lookup's continuation of `node` to the next pass. Returns the expected gain."""
        most = min(self._builder.nodes - 1 - len(node.path), self._room)
        start, gain = node.prob, 0.0
        for token, prob in islice(self._history.copy(node.path), max(most, 0)):
            surplus = start * prob * _BEST_SHARE - weakest
            if prob < _MIN_COPY_PROB or surplus <= 0 or token >= self._vocab_size:
                break
            self._run.append(node := self._child(node, token))
            gain += surplus
        return gain

    def _ranked(self) -> list[_Node]:
        # The sort is stable, so that a parent stays ahead of an equally likely child.
        return sorted((n for n in self._candidates if n.prob), key=lambda node: -node.prob)

    def _child(self, parent: _Node, token: int) -> _Node:
        if token not in parent.children:
            parent.children[token] = _Node((*parent.path, token))
            self._candidates.append(parent.children[token])
        return parent.children[token]
