"""An engine's interface to its group of ranks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from draftwire_engine.parallel.shards import Shard

Value = TypeVar("Value")
Adder = Callable[[Tensor], Tensor]  # A kernel that sums [ranks, ...] in rank order.


class Ranks:
    """A group of one rank. lockstep.py has the subclasses for larger groups.

    Every rank must make the same calls in the same order.
    """

    group = Shard()  # This places the rank among all, and gives its share of the routed experts.
    dp_attention = False  # If true, each rank has sequences of its own, and not a part of each.

    @property
    def shard(self) -> Shard:
        """Returns this rank's part of all but the routed experts, which `stack` and `sum` join."""
        return Shard() if self.dp_attention else self.group

    def holds(self, rank: int) -> bool:
        """Tells whether this rank has KV of the sequences that were placed on `rank`."""
        return not self.dp_attention or rank == self.group.rank

    def connect(self, device: torch.device, add: Adder) -> None:
        """Creates the process group. Call it before `stack` or `sum`."""

    def share(self, value: Value) -> list[Value]:
        """All-gathers a Python value. Use it only at start."""
        return [value]

    def stack(self, x: Tensor) -> Tensor:
        """All-gather: [ranks, *x.shape]."""
        return x[None]

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce, adding in rank order."""
        return x

    def exchange_rows(self, experts: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Calls `experts`, which runs this rank's share. `sum` completes the result."""
        return experts(*inputs)

    def with_rows(self, counts: Sequence[int]) -> AbstractContextManager[None]:
        """Declares each rank's number of rows, for a pass of data-parallel attention.

        In any other pass all must have the same number, as they do in a graph.
        """
        return nullcontext()

    def gather(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        """Each rank has its count of rows. Rank 0 alone gets them all, in rank order."""
        return x

    def replay(self, graph: Callable[[], Value]) -> Value:
        """Replays a CUDA graph that may hold collectives."""
        return graph()

    def together(self, method: str, *arguments: object) -> AbstractContextManager[None]:
        """On rank 0, has the other ranks call `method` while the block does the same here."""
        return nullcontext()


ALONE = Ranks()
