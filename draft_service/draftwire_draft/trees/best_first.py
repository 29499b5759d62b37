"""Grows a batch's trees best first, with no host sync, so that it can be a CUDA graph.

Each pass runs the likeliest candidates that have not run yet, at any depth, and adds their best
children as candidates. The likeliest candidates at the end form a tree, because a child is never
likelier than its parent.
"""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire_draft.passes import Passes
from draftwire_draft.trees.interface import Roots
from draftwire_draft.trees.probs import CHILDREN, probs_from

MAX_PASSES = 8
_BLOCK_WIDTH = 2


@dataclass(frozen=True)
class BestFirst:
    """The number and width of the passes are fixed, as a graph needs."""

    nodes: int  # At most. A smaller budget takes a prefix of the tree.
    passes: int  # The first runs the root.
    width: int  # Candidates that each later pass runs.
    children: int = CHILDREN  # Candidates that each node adds when it runs.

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
        """For a head that scores a whole block at once, where depth costs little."""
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
        """The part that a graph captures. `read_trees` decodes its result."""
        one = torch.ones_like(passes.roots.output_rows)[:, None]
        found = _children(passes, self.children, probs=one.float(), parents=-one, depths=one)
        for _ in range(self.passes - 1):
            chosen = found.unexplored.topk(self.width).indices
            found.unexplored.scatter_(1, chosen, -1.0)
            probs, depths = found.probs.gather(1, chosen), found.depths.gather(1, chosen)
            above = found.ancestors.gather(1, chosen)
            passes.advance(found.token_ids.gather(1, chosen), depths, above)
            found = found.joined(_children(passes, self.children, probs, chosen, depths + 1))
        # Stable, so that a parent stays ahead of an equally likely child.
        best = found.probs.argsort(dim=1, descending=True, stable=True)[:, : self.nodes]
        columns = [each.gather(1, best) for each in (found.token_ids, found.parents, found.probs)]
        return torch.stack([each.double() for each in (best, *columns)], dim=1)


@dataclass(frozen=True)
class _Candidates:
    """All [sequences, candidates], in the order found, so that parents come first."""

    token_ids: Tensor
    probs: Tensor
    unexplored: Tensor  # `probs`, or -1 once the candidate has run.
    parents: Tensor  # Index of a candidate, or -1 for the root.
    depths: Tensor
    ancestors: Tensor  # The cache entries of the candidates above, as in Batch.ancestors.

    def joined(self, other: Self) -> "_Candidates":
        pairs = ((getattr(self, each.name), getattr(other, each.name)) for each in fields(self))
        return _Candidates(*(torch.cat(pair, dim=1) for pair in pairs))


def _children(
    passes: Passes, count: int, probs: Tensor, parents: Tensor, depths: Tensor
) -> _Candidates:
    """Runs the next pass. The other arguments describe its outputs, as [sequences, width]."""
    batch = passes.batch
    token_ids, scores = passes.ops.top_tokens(passes.logits(), batch.sampling, CHILDREN)
    shares = probs_from(scores, passes.confidences)[:, :count]
    token_ids = token_ids[:, :count]

    def per_child(per_output: Tensor) -> Tensor:
        return per_output.view_as(parents).repeat_interleave(count, dim=1)

    probs = per_child(probs) * shares.reshape(len(parents), -1)
    return _Candidates(
        token_ids=token_ids.reshape(len(parents), -1),
        probs=probs,
        unexplored=probs.clone(),
        parents=per_child(parents),
        depths=per_child(depths),
        ancestors=per_child(batch.ancestors[batch.output_rows]),
    )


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
