"""Paged KV: the tensors, and who holds which pages."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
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


class PagePool:
    def __init__(self, pages: int) -> None:
        self.total_tokens = pages * PAGE_TOKENS
        # A stack: reusing the latest pages leaves the rest untouched, and so not resident.
        self._free = list(reversed(range(pages)))
        self._owned: dict[Hashable, list[int]] = {}

    @property
    def free_tokens(self) -> int:
        return len(self._free) * PAGE_TOKENS

    def reserve(self, owner: Hashable, tokens: int) -> bool:
        """Grows or shrinks the owner's pages to hold `tokens`, or changes nothing and says no."""
        needed = pages_for(tokens)
        if needed - len(self._owned.get(owner, ())) > len(self._free):
            return False
        pages = self._owned.setdefault(owner, [])
        while len(pages) < needed:
            pages.append(self._free.pop())
        while len(pages) > needed:
            self._free.append(pages.pop())
        return True

    def pages_of(self, owner: Hashable) -> list[int]:
        return self._owned[owner]

    @contextmanager
    def borrowed(self, tokens: int) -> Iterator[list[int]]:
        """Pages for a pass at start, when all are free."""
        self.reserve(self, tokens)
        try:
            yield self.pages_of(self)
        finally:
            self.release(self)

    def release(self, owner: Hashable) -> None:
        self._free.extend(reversed(self._owned.pop(owner, [])))
