"""The tensors of paged KV."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

PAGE_TOKENS = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class LayerCache:
    keys: torch.Tensor  # [pages, kv_heads, PAGE_TOKENS, head_dim]
    values: torch.Tensor  # The same. The strides of both are the backend's choice.


class KvShape(NamedTuple):
    heads: int
    head_dim: int


@dataclass(frozen=True)
class KvStack:
    """Layers of one shape, which a kernel can move together."""

    keys: torch.Tensor  # [layers, pages, kv_heads, PAGE_TOKENS, head_dim]
    values: torch.Tensor


class KvCache:
    def __init__(self, shapes: Sequence[KvShape], new: Callable[[int, KvShape], KvStack]) -> None:
        """`new` allocates a stack, given its number of layers and their shape."""
        stacks = {shape: new(count, shape) for shape, count in Counter(shapes).items()}
        self.stacks = list(stacks.values())
        supply = {shape: map(LayerCache, each.keys, each.values) for shape, each in stacks.items()}
        self.layers = [next(supply[shape]) for shape in shapes]

    def copy_page(self, source: int, destination: int) -> None:
        for stack in self.stacks if source != destination else ():
            for stored in (stack.keys, stack.values):
                stored[:, destination] = stored[:, source]
