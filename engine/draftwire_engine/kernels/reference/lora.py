"""The definition of what adapters add to a linear layer and to an embedding."""

from itertools import pairwise

from torch import Tensor

from draftwire_engine.batch import NO_SLOT
from draftwire_engine.kernels.lora import Lora


def add_lora(out: Tensor, x: Tensor, lora: Lora, slots: Tensor) -> Tensor:
    """Adds in place, and returns `out`."""
    for slot in set(slots.tolist()) - {NO_SLOT}:
        rows = slots == slot
        for part, (first, end) in enumerate(pairwise(lora.columns)):
            if rank := int(lora.ranks[slot, part]):
                a, b = lora.matrices(slot, part, rank)
                out[rows, first:end] += x[rows] @ a.float() * lora.scales[slot, part] @ b.float()
    return out


def add_lora_rows(out: Tensor, token_ids: Tensor, lora: Lora, slots: Tensor) -> None:
    """Each sum runs over the rank in order, so a row's bits do not depend on the others."""
    for slot, [rank] in enumerate(lora.ranks.tolist()):
        if rank and (rows := slots == slot).any():
            a, b = lora.matrices(slot, 0, rank)
            shrunk = a[token_ids[rows]].float() * lora.scales[slot, 0]
            out[rows] += sum(x[:, None] * y for x, y in zip(shrunk.T, b.float(), strict=True))
