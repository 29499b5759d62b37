"""An engine's interface to its tensor-parallel group."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from draftwire_engine.parallel.shards import Shard

Value = TypeVar("Value")


class Ranks:
    """A group of one rank. lockstep.py has the subclasses for larger groups.

    Every rank must make the same calls in the same order.
    """

    shard = Shard()

    def connect(self, device: torch.device) -> None:
        """Creates the process group. Call it before `stack` or `sum`."""

    def share(self, value: Value) -> list[Value]:
        """All-gather of a Python value. Only for use at start."""
        return [value]

    def stack(self, x: Tensor) -> Tensor:
        """All-gather: [ranks, *x.shape]."""
        return x[None]

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce, adding in rank order."""
        return x

    def replay(self, graph: Callable[[], Value]) -> Value:
        """Replays a CUDA graph that may hold collectives."""
        return graph()

    def together(self, method: str, *arguments: object) -> AbstractContextManager[None]:
        """On rank 0, has the other ranks call `method` while the block does the same here."""
        return nullcontext()


ALONE = Ranks()
