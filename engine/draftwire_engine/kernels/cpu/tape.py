"""The CPU's counterpart of a CUDA graph: a pass's kernel calls, recorded for replay.

Allocating tensors and reading their addresses takes a quarter of a small model's pass. The calls
and their order are the same either way, so the results are bitwise equal.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftwire_engine.batch import Batch

# A layer's kernels read these columns of a batch, apart from the pages.
_COLUMNS = (
    "token_ids",
    "positions",
    "slots",
    "tree_starts",
    "ancestors",
    "page_starts",
    "row_starts",
    "row_counts",
)


class Buffers:
    """Memory for activations. Tapes share it, since only one runs at a time."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The memory is reused once the tensor is dropped. It is never freed."""
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size.bit_length()]
        buffer = free.pop() if free else torch.empty(1 << size.bit_length(), dtype=torch.uint8)
        tensor = buffer[:size].view(dtype).view(shape)
        weakref.finalize(tensor, free.append, buffer)
        return tensor


class Tape:
    """The recorded calls read the tape's own copy of the batch, and write to `outputs`."""

    def __init__(self, first: Batch) -> None:
        self._columns, self._tables = [*_COLUMNS], ["pages"]
        if first.lora_slots is not None:
            self._columns.append("lora_slots")
        if first.windowed is not first:
            self._columns.append("window_slots")
            self._tables.append("window_pages")
        own: dict[str, Any] = {name: getattr(first, name).clone() for name in self._columns}
        for name in self._tables:
            own[name] = first.pages.new_empty(1 << len(first.pages).bit_length())
            own[name][: len(first.pages)] = getattr(first, name)
        self.batch = replace(first, **own)
        self.calls: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self.outputs: list[Tensor] = []

    @staticmethod
    def size_of(batch: Batch) -> tuple[int, ...]:
        sizes = len(batch.positions), len(batch.row_starts), len(batch.pages).bit_length()
        return *sizes, batch.lora_slots is None

    def replay(self, batch: Batch) -> list[Tensor]:
        for name in self._columns:
            getattr(self.batch, name).copy_(getattr(batch, name))
        for name in self._tables:
            getattr(self.batch, name)[: len(batch.pages)] = getattr(batch, name)
        for kernel, arguments in self.calls:
            kernel(*arguments)
        return self.outputs
