"""Grows a batch's trees best first, with no host sync, so that it can be a CUDA graph.

Each pass runs the likeliest candidates that have not run yet, at any depth, and adds their best
children as candidates. The likeliest candidates at the end form a tree, because a child is never
likelier than its parent.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire_draft.passes import Passes
from draftwire_draft.trees.interface import Roots
from draftwire_draft.trees.probs import CHILDREN, FIT
from draftwire_engine.kernels.interface import Candidates, Children

MAX_PASSES = 8
_BLOCK_WIDTH = 2


@dataclass(frozen=True)
class BestFirst:
    """The number and width of the passes are fixed, as a graph needs."""

    nodes: int  # A smaller budget takes a prefix of the tree.
    passes: int  # The first runs the root.
    width: int  # Each later pass runs this many candidates.
    children: int = CHILDREN  # A node adds this many candidates when it runs.

    @classmethod
    def chain(cls, nodes: int) -> Self:
        return cls(nodes, passes=nodes, width=1, children=1)

    @classmethod
    def fixed(cls, nodes: int) -> Self:
        """Rounds the budget up to one of a few sizes, since each size needs graphs of its own."""
        if nodes < 4:
            return cls.chain(nodes)
        bits = nodes.bit_length()
        return cls(min(2**bits - 1, MAX_DRAFT_NODES), passes=max(4, bits), width=2 * bits - 4)

    @classmethod
    def of_block(cls, nodes: int, depth: int) -> Self:
        """Goes deep, which costs little for a head that scores a whole block at once."""
        most = cls.fixed(nodes).nodes
        return cls(
            most,
            passes=min(most, depth, MAX_DRAFT_NODES // _BLOCK_WIDTH),
            width=min(most, _BLOCK_WIDTH),
        )

    @property
    def cache_entries(self) -> int:
        return max(self.passes - 1, 0) * self.width

    def grow(self, roots: Roots) -> list[TokenTree]:
        return read_trees(self.run(roots.start_passes()))

    def run(self, passes: Passes) -> Tensor:
        """A graph captures this. `read_trees` decodes its result."""
        ops, sequences = passes.ops, len(passes.roots.output_rows)
        found = Candidates.empty(sequences, (1 + self.cache_entries) * self.children, ops.device)
        ran = 0  # Each sequence has run this many nodes, the root included.
        chosen: Tensor | None = None
        for number in range(self.passes):
            filled = ran * self.children
            if number:
                chosen, due = ops.best_candidates(found, filled, found.unexplored, self.width)
                passes.advance(due.token_ids, due.depths, due.above, due.parent_outputs)
            top = ops.top_tokens(passes.logits(), passes.batch.sampling, CHILDREN)
            children = Children(*top, passes.confidences, FIT, self.children, ran * sequences)
            ops.add_children(found, filled, chosen, children, passes.batch)
            ran += self.width if number else 1
        # Ties go to the first, so a parent stays ahead of an equally likely child.
        order, best = ops.best_candidates(found, ran * self.children, found.probs, self.nodes)
        columns = order, best.token_ids, best.parents, best.probs
        return torch.stack([each.double() for each in columns], dim=1)


def read_trees(grown: Tensor) -> list[TokenTree]:
    """Copies the result of `BestFirst.run` to the host, in one transfer."""
    trees = []
    for order, token_ids, parents, probs in grown.tolist():
        node_of = {-1: 0} | {candidate: node for node, candidate in enumerate(order, start=1)}
        tree = TokenTree(
            tuple(map(int, token_ids)), tuple(node_of[each] for each in parents), tuple(probs)
        )
        trees.append(tree.prefix(sum(prob > 0 for prob in probs)))
    return trees
