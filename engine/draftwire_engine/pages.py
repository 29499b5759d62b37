"""The tensors of paged KV."""

from dataclasses import dataclass
from functools import cached_property

import torch

PAGE_TOKENS = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class LayerCache:
    keys: torch.Tensor  # [pages, kv_heads, PAGE_TOKENS, head_dim]
    values: torch.Tensor  # The same. The strides of both are the backend's choice.


@dataclass(frozen=True)
class KvCache:
    keys: torch.Tensor  # [layers, pages, kv_heads, PAGE_TOKENS, head_dim]
    values: torch.Tensor

    @cached_property
    def layers(self) -> list[LayerCache]:
        return [LayerCache(*pair) for pair in zip(self.keys, self.values, strict=True)]

    def copy_page(self, source: int, goal: int) -> None:
        if source != goal:
            for stored in (self.keys, self.values):
                stored[:, goal] = stored[:, source]
