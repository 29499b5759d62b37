"""Grows token trees best first, for a whole batch at once, without the host, so that a graph can.

Each pass runs the likeliest candidates that have not run yet, wherever they are in the tree, and
their best continuations become candidates. The tree is the likeliest candidates at the end. A
child is never likelier than its parent, so those always form a tree.
"""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire_draft.passes import Passes
from draftwire_draft.probs import CHILDREN, probs_from

MAX_PASSES = 8
_BLOCK_WIDTH = 2


@dataclass(frozen=True)
class Growth:
    """Fixed before the first pass, so that a graph can hold all of them."""

    nodes: int  # At most. A smaller budget takes a prefix of the tree.
    passes: int  # The first runs the root.
    width: int  # Candidates that each later pass runs.
    children: int = CHILDREN  # Candidates that each of those adds.

    @classmethod
    def chain(cls, nodes: int) -> Self:
        return cls(nodes, passes=nodes, width=1, children=1)

    @classmethod
    def fixed(cls, nodes: int) -> Self:
        """For graphs, which always run every pass, and of which there can be only a few."""
        if nodes < 4:
            return cls.chain(nodes)
        bits = nodes.bit_length()
        return cls(min(2**bits - 1, MAX_DRAFT_NODES), passes=max(4, bits), width=2 * bits - 4)

    @classmethod
    def of_block(cls, nodes: int, depth: int) -> Self:
        """Where one pass has scored a whole block, each level costs little."""
        most = cls.fixed(nodes).nodes
        return cls(
            most,
            passes=min(most, depth, MAX_DRAFT_NODES // _BLOCK_WIDTH),
            width=min(most, _BLOCK_WIDTH),
        )

    @property
    def cache_entries(self) -> int:
        """Needed past the root, for the candidates that run."""
        return max(self.passes - 1, 0) * self.width


@dataclass(frozen=True)
class _Candidates:
    """All [sequences, candidates], in the order found, so that parents come first."""

    token_ids: Tensor
    probs: Tensor
    unexplored: Tensor  # `probabilities`, or -1 once the candidate has run.
    parents: Tensor  # Index of a candidate, or -1 for the root.
    depths: Tensor
    ancestors: Tensor  # The cache entries of the candidates above, as in Batch.ancestors.

    def joined(self, other: Self) -> "_Candidates":
        pairs = ((getattr(self, each.name), getattr(other, each.name)) for each in fields(self))
        return _Candidates(*(torch.cat(pair, dim=1) for pair in pairs))


def grow_trees(passes: Passes, growth: Growth) -> Tensor:
    """Each root's pages have room for `growth.cache_entries`."""
    one = torch.ones_like(passes.roots.output_rows)[:, None]
    found = _children(passes, growth, probs=one.float(), parents=-one, depths=one)
    for _ in range(growth.passes - 1):
        chosen = found.unexplored.topk(growth.width).indices
        found.unexplored.scatter_(1, chosen, -1.0)
        probs, depths = found.probs.gather(1, chosen), found.depths.gather(1, chosen)
        passes.advance(found.token_ids.gather(1, chosen), depths, found.ancestors.gather(1, chosen))
        found = found.joined(_children(passes, growth, probs, chosen, depths + 1))
    return _best_candidates(found, growth.nodes)


def _children(
    passes: Passes, growth: Growth, probs: Tensor, parents: Tensor, depths: Tensor
) -> _Candidates:
    """Runs the next pass. The other arguments describe its outputs, as [sequences, width]."""
    batch = passes.batch
    token_ids, scores = passes.ops.top_tokens(passes.logits(), batch.sampling, CHILDREN)
    shares = probs_from(scores, passes.confidences)[:, : growth.children]
    token_ids = token_ids[:, : growth.children]

    def per_child(per_output: Tensor) -> Tensor:
        return per_output.view_as(parents).repeat_interleave(growth.children, dim=1)

    probs = per_child(probs) * shares.reshape(len(parents), -1)
    return _Candidates(
        token_ids=token_ids.reshape(len(parents), -1),
        probs=probs,
        unexplored=probs.clone(),
        parents=per_child(parents),
        depths=per_child(depths),
        ancestors=per_child(batch.ancestors[batch.output_rows]),
    )


def _best_candidates(found: _Candidates, nodes: int) -> Tensor:
    # Stable, so that a parent stays ahead of a child as likely as itself.
    best = found.probs.argsort(dim=1, descending=True, stable=True)[:, :nodes]
    columns = [each.gather(1, best) for each in (found.token_ids, found.parents, found.probs)]
    return torch.stack([each.double() for each in (best, *columns)], dim=1)


def read_trees(grown: Tensor) -> list[TokenTree]:
    """Copies what `grow_trees` returned to the host, in one go."""
    trees = []
    for order, token_ids, parents, probs in grown.tolist():
        node_of = {-1: 0} | {candidate: node for node, candidate in enumerate(order, start=1)}
        tree = TokenTree(
            tuple(map(int, token_ids)), tuple(node_of[each] for each in parents), tuple(probs)
        )
        trees.append(tree.prefix(sum(prob > 0 for prob in probs)))
    return trees
