"""Which part of a model each rank holds."""

from dataclasses import dataclass
from typing import TypeAlias

from draftwire.errors import StartupError


@dataclass(frozen=True)
class Span:
    """A part of one dimension of a tensor."""

    start: int
    stop: int
    whole: int


# A number stands for the whole of a dimension of that length.
Extent: TypeAlias = int | Span


def length(extent: Extent) -> int:
    return extent.stop - extent.start if isinstance(extent, Span) else extent


def locate(shape: tuple[Extent, ...]) -> tuple[tuple[int, ...], tuple[slice, ...]]:
    """Returns the whole tensor's shape, and the index of this part in it."""
    spans = [each if isinstance(each, Span) else Span(0, each, each) for each in shape]
    return tuple(s.whole for s in spans), tuple(slice(s.start, s.stop) for s in spans)


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def width(self, count: int) -> int:
        """Divides `count` among the ranks, rounding up. The last rank's `part` may be shorter."""
        return -(-count // self.size)

    def part(self, count: int) -> Extent:
        width = self.width(count)
        if width * (self.size - 1) >= count:
            raise StartupError(
                f"--tensor-parallel-size {self.size} is too large for a layer {count} wide"
            )
        return self._extent(self.rank * width, min((self.rank + 1) * width, count), count)

    def heads(self, count: int, head_dim: int) -> Extent:
        """With fewer heads than ranks, each is replicated on neighbouring ranks."""
        first = self.rank * count // self.size
        return self._extent(
            first * head_dim, (first + self.width(count)) * head_dim, count * head_dim
        )

    def _extent(self, start: int, stop: int, whole: int) -> Extent:
        return whole if self.size == 1 else Span(start, stop, whole)


def check_heads(size: int, query_heads: int, kv_heads: set[int]) -> None:
    """Every rank needs the same number of query heads, and the whole KV heads that they read."""
    fitting = [
        each
        for each in range(1, query_heads + 1)
        if query_heads % each == 0 and all(kv % each == 0 or each % kv == 0 for kv in kv_heads)
    ]
    if size not in fitting:
        raise StartupError(
            f"--tensor-parallel-size {size} does not fit {query_heads} query heads over "
            f"{' and '.join(map(str, sorted(kv_heads)))} KV heads; "
            f"these sizes do: {', '.join(map(str, fitting))}"
        )
