"""Expert parallelism under data-parallel attention, where each rank has rows of its own."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from draftwire_engine.parallel.collectives import Collectives


def exchange_rows(
    collectives: Collectives,
    counts: Sequence[int],
    experts: Callable[..., Tensor],
    inputs: Sequence[Tensor],
) -> Tensor:
    """Runs an all-gather, this rank's `experts` on all ranks' rows, and a reduce-scatter.

    Each rank has its count of rows, and any more are padding. A row's sum is in rank order,
    whichever rank owns it.
    """
    rows, own = len(inputs[0]), counts[collectives.rank]
    from_each = [own] * len(counts)
    pieces = [each[:own].view(torch.uint8) for each in inputs]  # As bytes, all fit one collective.
    packed = collectives.all_to_all(torch.cat(pieces, 1).repeat(len(counts), 1), from_each, counts)
    gathered = (
        piece.clone(memory_format=torch.contiguous_format).view(each.dtype)
        for piece, each in zip(packed.split([p.shape[1] for p in pieces], 1), inputs, strict=True)
    )
    parts = collectives.all_to_all(experts(*gathered), counts, from_each)
    total = collectives.add(parts.unflatten(0, (len(counts), own)))
    return total if own == rows else functional.pad(total, (0, 0, 0, rows - own))
