"""The definition of what adapters add to a linear layer."""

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
