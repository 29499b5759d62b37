"""Sorts jobs into the batches, and trees into the graphs, in which they grow."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire_draft.drafters.interface import DraftJob
from draftwire_draft.growth import MAX_PASSES, Growth
from draftwire_engine.graphs import Bucket

Shape = TypeVar("Shape", bound=Hashable)

_GRAPH_SEQUENCES = (1, 2, 4, 8, 16, 32, 64)


def grow_in_groups(
    jobs: Sequence[DraftJob],
    shape_of: Callable[[DraftJob], Shape],
    grow: Callable[[Shape, list[int]], list[TokenTree]],
) -> list[TokenTree]:
    """`grow` gets the indices of the jobs of one shape.

    That is nearly always all of them: budgets differ only where a request is about to end.
    """
    groups: dict[Shape, list[int]] = {}
    for index, job in enumerate(jobs):
        if job.node_budget:
            groups.setdefault(shape_of(job), []).append(index)
    trees = [TokenTree()] * len(jobs)
    for shape, group in groups.items():
        for index, tree in zip(group, grow(shape, group), strict=True):
            trees[index] = tree.prefix(jobs[index].node_budget)
    return trees


def graph_buckets(
    most_rows: int, for_budget: Callable[[int], Growth], depth: int = MAX_PASSES
) -> list[Bucket[Growth]]:
    """The first pass has room for a whole accepted path and its bonus token."""
    chains = [Growth.chain(nodes) for nodes in range(1, min(depth, MAX_PASSES) + 1)]
    growths = dict.fromkeys(chains + [for_budget(n) for n in range(1, MAX_DRAFT_NODES + 1)])
    return [
        Bucket(growth, sequences * (growth.passes + 1), sequences, sequences)
        for growth in growths
        for sequences in _GRAPH_SEQUENCES
        # Left out if its smallest batch of its smallest trees is more rows than that already.
        if (sequences // 2 + 1) * (growth.nodes // 2 + 2) <= most_rows
    ]
