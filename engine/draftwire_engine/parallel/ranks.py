"""What an engine asks of the other ranks."""

from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from draftwire_engine.parallel.shards import Shard

Value = TypeVar("Value")


class Ranks:
    """A rank that is alone. lockstep.py has those that are not.

    Every rank must make the same calls in the same order.
    """

    shard = Shard()

    def connect(self, device: torch.device) -> None:
        """Comes before any exchange of tensors."""

    def share(self, value: Value) -> list[Value]:
        """Every rank's value. Only for use at start."""
        return [value]

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's tensor: [ranks, *x.shape]."""
        return x[None]

    def sum(self, x: Tensor) -> Tensor:
        """Of every rank's tensor, in rank order."""
        return x

    def together(self, order: str, *arguments: object) -> AbstractContextManager[None]:
        """Rank 0 has the others carry out this order, while it does the same in the block."""
        return nullcontext()


ALONE = Ranks()
