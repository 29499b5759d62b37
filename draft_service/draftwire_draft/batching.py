"""Sorts jobs into the batches in which their trees grow."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from draftwire.tree import TokenTree
from draftwire_draft.drafters.interface import DraftJob

Shape = TypeVar("Shape", bound=Hashable)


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
