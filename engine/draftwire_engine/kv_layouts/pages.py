"""What each kind of layer keeps in a page of the cache, and the tensors that hold it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.parallel.shards import Shard

PAGE_TOKENS = 32
# In the window group, it stands for every page that a sequence does not hold. It stays all zeros,
# since a kernel may read past a window and multiply what it finds by zero.
NULL_PAGE = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PageTable(list[int]):
    """A sequence's pages, for a cache that has a window group."""

    def __init__(self, pages: Iterable[int], windowed: list[int]) -> None:
        super().__init__(pages)
        self.windowed = windowed  # It has a page of the window group for each of the others.


def window_pages(pages: Sequence[int]) -> Sequence[int]:
    """Returns the table that layers with a window read."""
    return pages.windowed if isinstance(pages, PageTable) else pages


class CacheOps(Protocol):
    """The part of a kernel backend that allocates pages and moves their entries."""

    kv_dtype: torch.dtype  # The cache rounds a token's values to this type.

    def kv_bytes_per_token(self, shape: "KvShape") -> int: ...

    def new_kv(self, pages: int, layers: int, shape: "KvShape") -> "KvStack": ...

    def new_pages(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocates contiguous zeros, for a layer that caches something other than KV."""

    def keep_paths(self, batch: Batch, paths: Tensor, cache: "KvStack") -> None:
        """Moves the KV of each segment's accepted nodes to the entries of their positions."""

    def keep_delta_paths(self, batch: Batch, paths: Tensor, stack: Any) -> None:
        """Moves the entries of a `DeltaPages` likewise, and writes each new page's state."""


class Stack(Protocol):
    """The pages of all layers of one layout, which a kernel can move together."""

    @property
    def tensors(self) -> Sequence[Tensor]:
        """Returns everything that a page holds. Each tensor is [layers, pages, ...]."""

    def layer(self, index: int) -> object:
        """Returns what that layer's kernels take."""

    def keep_paths(self, ops: CacheOps, batch: Batch, paths: Tensor) -> None:
        """Moves each segment's accepted nodes to the entries of their positions."""


class PageLayout(Protocol):
    """What one layer keeps for PAGE_TOKENS positions. Equal layouts share a stack.

    A pass may write only to the pages of its rows' slots. A page that is full of committed tokens
    must depend on the sequence up to its end alone, since sequences share it.
    """

    @property
    def window(self) -> int:
        """A row at position p reads no page before that of position p + 1 - window.

        Zero means that it reads them all. A layer with a window runs on `Batch.windowed`.
        """

    @property
    def is_recurrent(self) -> bool:
        """If true, a pass's committed rows read one another without the cache. The middle of a
        prefill chunk then gets no pages."""

    def sharded(self, shard: Shard) -> "PageLayout":
        """Returns the part that one rank holds."""

    def page_bytes(self, ops: CacheOps) -> int: ...

    def new_stack(self, ops: CacheOps, pages: int, layers: int) -> Stack: ...


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor  # [pages, kv_heads, PAGE_TOKENS, head_dim]
    values: Tensor  # It has the same shape. The backend chooses the strides of both.


@dataclass(frozen=True)
class KvStack:
    keys: Tensor  # [layers, pages, kv_heads, PAGE_TOKENS, head_dim]
    values: Tensor

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.keys, self.values

    def layer(self, index: int) -> LayerCache:
        return LayerCache(self.keys[index], self.values[index])

    def keep_paths(self, ops: CacheOps, batch: Batch, paths: Tensor) -> None:
        ops.keep_paths(batch, paths, self)


class KvShape(NamedTuple):
    """The shape of a token's keys or values, and the page layout of full attention."""

    heads: int
    head_dim: int

    @property
    def window(self) -> int:
        return 0

    @property
    def is_recurrent(self) -> bool:
        return False

    def sharded(self, shard: Shard) -> "KvShape":
        return KvShape(shard.width(self.heads), self.head_dim)

    def page_bytes(self, ops: CacheOps) -> int:
        return ops.kv_bytes_per_token(self) * PAGE_TOKENS

    def new_stack(self, ops: CacheOps, pages: int, layers: int) -> KvStack:
        return ops.new_kv(pages, layers, self)


@dataclass(frozen=True)
class Sliding:
    """The layout of a layer with sliding-window attention."""

    kv: KvShape
    window: int
    is_recurrent = False

    def sharded(self, shard: Shard) -> "Sliding":
        return Sliding(self.kv.sharded(shard), self.window)

    def page_bytes(self, ops: CacheOps) -> int:
        return self.kv.page_bytes(ops)

    def new_stack(self, ops: CacheOps, pages: int, layers: int) -> KvStack:
        return self.kv.new_stack(ops, pages, layers)


class KvCache:
    def __init__(
        self, layouts: Sequence[PageLayout], ops: CacheOps, pages: int, window_pages: int = 0
    ) -> None:
        """With no `window_pages` there is one group, and every layer keeps all its pages."""
        self._ops, counts = ops, Counter(layouts)
        self.has_window_group = window_pages > 0
        self._full: list[Stack] = []
        self._windowed: list[Stack] = []
        supply = {}
        for layout, count in counts.items():
            is_windowed = window_pages and layout.window
            stack = layout.new_stack(ops, window_pages if is_windowed else pages, count)
            (self._windowed if is_windowed else self._full).append(stack)
            supply[layout] = map(stack.layer, range(count))
        # Each is of the type that its layout's stack gives.
        self.layers: list[Any] = [next(supply[each]) for each in layouts]
        self.stacks = self._full + self._windowed
        for stored in self.tensors(windowed=True):
            stored[:, NULL_PAGE] = 0

    def tensors(self, *, windowed: bool) -> list[Tensor]:
        """Returns the tensors of one group."""
        stacks = self._windowed if windowed else self._full
        return [stored for stack in stacks for stored in stack.tensors]

    def copy_page(self, source: int, destination: int, *, windowed: bool = False) -> None:
        for stored in self.tensors(windowed=windowed) if source != destination else ():
            stored[:, destination] = stored[:, source]

    def clear_pages(self, pages: Sequence[int]) -> None:
        for windowed, table in ((False, pages), (True, window_pages(pages))):
            for stored, page in product(self.tensors(windowed=windowed), table):
                stored[:, page] = 0

    def keep_paths(self, batch: Batch, paths: Tensor) -> None:
        for stack in self._full:
            stack.keep_paths(self._ops, batch, paths)
        for stack in self._windowed:
            stack.keep_paths(self._ops, batch.windowed, paths)
