"""Grows token trees best first, for a whole batch at once.

Each pass runs the likeliest candidates that have not run yet, wherever they are in the tree, and
their best continuations become candidates. The tree is the likeliest candidates at the end. A
child is never likelier than its parent, so those always form a tree.
"""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from draftwire.tree import TokenTree
from draftwire_engine.batch import Batch, Sampling
from draftwire_engine.engine import Engine
from draftwire_engine.pages import PAGE_TOKENS

_CHILDREN = 8
_MAX_PASSES = 8
_MAX_WIDTH = 8
# Scores become chances by a softmax at this temperature.
_CHANCE_TEMPERATURE = 0.7
# No guess is sure, however sure the draft model is.
_BEST_CHANCE = 0.95
# Another pass must promise this many more accepted tokens for each sequence.
_MIN_GAIN = 0.4


@dataclass(frozen=True)
class Growth:
    nodes: int
    passes: int  # At most. The first runs the root.
    width: int  # Candidates that each later pass runs.

    @classmethod
    def for_budget(cls, nodes: int) -> Self:
        return cls(nodes, min(nodes, _MAX_PASSES), min(1 + nodes // 4, _MAX_WIDTH))

    @property
    def cache_entries(self) -> int:
        """Needed past the root, for the candidates that run."""
        return max(self.passes - 1, 0) * self.width


@dataclass(frozen=True)
class _Candidates:
    """All [sequences, candidates], in the order found, so that parents come first."""

    token_ids: Tensor
    chances: Tensor
    unexplored: Tensor  # `chances`, or -1 once the candidate has run.
    parents: Tensor  # Index of a candidate, or -1 for the root.
    depths: Tensor
    ancestors: Tensor  # The cache entries of the candidates above, as in Batch.ancestors.

    def joined(self, other: Self) -> "_Candidates":
        pairs = ((getattr(self, each.name), getattr(other, each.name)) for each in fields(self))
        return _Candidates(*(torch.cat(pair, dim=1) for pair in pairs))


def grow_trees(engine: Engine, roots: Batch, growth: Growth) -> list[TokenTree]:
    """`roots` has one output for each segment, whose pages have room for `growth.cache_entries`."""
    one = torch.ones_like(roots.output_rows)[:, None]
    found = _children(engine, roots, chances=one.float(), parents=-one, depths=one)
    for step in range(growth.passes - 1):
        if not _worth_another_pass(found, growth):
            break
        chosen = found.unexplored.topk(growth.width).indices
        found.unexplored.scatter_(1, chosen, -1.0)
        batch = _candidate_batch(roots, found, chosen, first_node=1 + step * growth.width)
        chances, depths = found.chances.gather(1, chosen), found.depths.gather(1, chosen)
        found = found.joined(_children(engine, batch, chances, chosen, depths + 1))
    return _best_trees(found, growth.nodes)


def chances_from(scores: Tensor) -> Tensor:
    """The chance that the target picks each of a node's best-scoring children."""
    return (scores / _CHANCE_TEMPERATURE).softmax(1).nan_to_num(0) * _BEST_CHANCE


def _children(
    engine: Engine, batch: Batch, chances: Tensor, parents: Tensor, depths: Tensor
) -> _Candidates:
    """Runs the batch. The other arguments describe its outputs, as [sequences, width]."""
    token_ids, scores = engine.ops.top_tokens(engine.logits(batch), batch.sampling, _CHILDREN)
    shares = chances_from(scores)

    def per_child(per_output: Tensor) -> Tensor:
        return per_output.view_as(parents).repeat_interleave(_CHILDREN, dim=1)

    chances = per_child(chances) * shares.view(len(parents), -1)
    return _Candidates(
        token_ids=token_ids.reshape(len(parents), -1),
        chances=chances,
        unexplored=chances.clone(),
        parents=per_child(parents),
        depths=per_child(depths),
        ancestors=per_child(batch.ancestors[batch.output_rows]),
    )


def _worth_another_pass(found: _Candidates, growth: Growth) -> bool:
    """A child gains its chance less that of the node that it pushes out of the tree."""
    ranked = found.chances.topk(min(growth.nodes, found.chances.shape[1])).values
    weakest = ranked[:, -1:] if ranked.shape[1] == growth.nodes else 0
    gains = (found.unexplored.topk(growth.width).values - weakest).clamp(min=0)
    return bool(gains.sum(1).mean() >= _MIN_GAIN)


def _candidate_batch(roots: Batch, found: _Candidates, chosen: Tensor, first_node: int) -> Batch:
    """A pass over the `chosen` [sequences, width], which take the next free cache entries."""
    width = chosen.shape[1]
    rows = torch.arange(chosen.numel(), device=chosen.device)
    nodes = first_node + rows[:width]
    root_positions = roots.positions[roots.output_rows, None]
    entries = root_positions + nodes
    pages = roots.pages[roots.page_starts[:, None] + entries // PAGE_TOKENS]
    positions = (root_positions + found.depths.gather(1, chosen)).flatten()
    starts, counts = rows[::width].contiguous(), torch.full_like(roots.row_counts, width)
    options = roots.sampling
    return Batch(
        token_ids=found.token_ids.gather(1, chosen).flatten(),
        positions=positions,
        slots=(pages * PAGE_TOKENS + entries % PAGE_TOKENS).flatten(),
        tree_starts=root_positions.repeat_interleave(width),
        ancestors=(found.ancestors.gather(1, chosen) | 1 << nodes).flatten(),
        row_starts=starts,
        row_counts=counts,
        output_starts=starts,
        output_counts=counts,
        page_starts=roots.page_starts,
        pages=roots.pages,
        output_rows=rows,
        sampling=Sampling(
            temperatures=options.temperatures.repeat_interleave(width),
            top_ks=options.top_ks.repeat_interleave(width),
            top_ps=options.top_ps.repeat_interleave(width),
            seeds=options.seeds.repeat_interleave(width),
            positions=positions + 1,
        ),
    )


def _best_trees(found: _Candidates, nodes: int) -> list[TokenTree]:
    # Stable, so that a parent stays ahead of a child as likely as itself.
    best = found.chances.argsort(dim=1, descending=True, stable=True)[:, :nodes]
    columns = (each.gather(1, best) for each in (found.token_ids, found.parents, found.chances))
    trees = []
    for order, token_ids, parents, chances in zip(
        best.tolist(), *(column.tolist() for column in columns), strict=True
    ):
        node_of = {-1: 0} | {candidate: node for node, candidate in enumerate(order, start=1)}
        tree = TokenTree(tuple(token_ids), tuple(map(node_of.__getitem__, parents)), tuple(chances))
        trees.append(tree.prefix(sum(chance > 0 for chance in chances)))
    return trees
