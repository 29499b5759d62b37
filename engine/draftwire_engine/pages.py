"""What each kind of layer keeps in a page of the cache, and the tensors that hold it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

from draftwire_engine.parallel.shards import Shard

if TYPE_CHECKING:
    from draftwire_engine.batch import Batch
    from draftwire_engine.kernels.interface import Ops

PAGE_TOKENS = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Stack(Protocol):
    """The pages of all layers of one layout, which a kernel can move together."""

    @property
    def tensors(self) -> Sequence[Tensor]:
        """Everything that a page holds. Each is [layers, pages, ...]."""

    def layer(self, index: int) -> object:
        """What that layer's kernels take."""

    def keep_paths(self, ops: "Ops", batch: "Batch", paths: Tensor) -> None:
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

    def sharded(self, shard: Shard) -> "PageLayout":
        """The part that one rank holds."""

    def page_bytes(self, ops: "Ops") -> int: ...

    def new_stack(self, ops: "Ops", pages: int, layers: int) -> Stack: ...


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor  # [pages, kv_heads, PAGE_TOKENS, head_dim]
    values: Tensor  # The same. The strides of both are the backend's choice.


@dataclass(frozen=True)
class KvStack:
    keys: Tensor  # [layers, pages, kv_heads, PAGE_TOKENS, head_dim]
    values: Tensor

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.keys, self.values

    def layer(self, index: int) -> LayerCache:
        return LayerCache(self.keys[index], self.values[index])

    def keep_paths(self, ops: "Ops", batch: "Batch", paths: Tensor) -> None:
        ops.keep_paths(batch, paths, self)


class KvShape(NamedTuple):
    """Also the layout of a layer with full attention."""

    heads: int
    head_dim: int

    @property
    def window(self) -> int:
        return 0

    def sharded(self, shard: Shard) -> "KvShape":
        return KvShape(shard.width(self.heads), self.head_dim)

    def page_bytes(self, ops: "Ops") -> int:
        return ops.kv_bytes_per_token(self) * PAGE_TOKENS

    def new_stack(self, ops: "Ops", pages: int, layers: int) -> KvStack:
        return ops.new_kv(pages, layers, self)


@dataclass(frozen=True)
class Sliding:
    """The layout of a layer with sliding-window attention."""

    kv: KvShape
    window: int

    def sharded(self, shard: Shard) -> "Sliding":
        return Sliding(self.kv.sharded(shard), self.window)

    def page_bytes(self, ops: "Ops") -> int:
        return self.kv.page_bytes(ops)

    def new_stack(self, ops: "Ops", pages: int, layers: int) -> KvStack:
        return self.kv.new_stack(ops, pages, layers)


class KvCache:
    def __init__(self, layouts: Sequence[PageLayout], ops: "Ops", pages: int) -> None:
        counts = Counter(layouts)
        stacks = {each: each.new_stack(ops, pages, count) for each, count in counts.items()}
        self._ops, self._layouts, self.stacks = ops, list(stacks), list(stacks.values())
        supply = {each: map(stacks[each].layer, range(count)) for each, count in counts.items()}
        # Each is of the type that its layout's stack gives.
        self.layers: list[Any] = [next(supply[each]) for each in layouts]

    def copy_page(self, source: int, destination: int) -> None:
        for stack in self.stacks if source != destination else ():
            for stored in stack.tensors:
                stored[:, destination] = stored[:, source]

    def keep_paths(self, batch: "Batch", paths: Tensor) -> None:
        for layout, stack in zip(self._layouts, self.stacks, strict=True):
            stack.keep_paths(self._ops, batch.windowed if layout.window else batch, paths)
