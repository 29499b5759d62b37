"""The linear layer, which every projection goes through. It may fuse several modules."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from draftwire_engine.config import Activation
from draftwire_engine.kernels.interface import Routing
from draftwire_engine.kernels.lora import Lora
from draftwire_engine.layers.loader import Loader
from draftwire_engine.parallel.shards import Extent, Span, length, locate
from draftwire_engine.quantization.weight import Weight


class ModuleSlice(NamedTuple):
    """Names the part of a checkpoint's linear module that a layer holds."""

    module: str
    inputs: Extent  # These two are the part that this rank reads.
    outputs: Extent
    rows: Tensor | slice  # The layer keeps these of `outputs`, in this order.


@dataclass(frozen=True, eq=False)
class ModuleWeight:
    """Weights that are not yet packed. Indexing selects or reorders their outputs."""

    source: ModuleSlice
    weight: Weight

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, rows: slice | Tensor) -> "ModuleWeight":
        kept = torch.arange(length(self.source.outputs))[self.source.rows]
        source = self.source._replace(rows=kept[rows])
        return replace(self, source=source, weight=self.weight[rows])


def read_module(loader: Loader, name: str, inputs: Extent, outputs: Extent) -> ModuleWeight:
    source = ModuleSlice(name, inputs, outputs, slice(None))
    return ModuleWeight(source, loader.weight(f"{name}.weight", outputs, inputs))


def read_fused_module(
    loader: Loader, name: str, inputs: Extent, *outputs: Extent
) -> list[ModuleWeight]:
    """Reads a module that stores several projections end to end, each sharded by itself."""
    wholes, parts = locate(outputs)
    return [
        read_module(loader, name, inputs, Span(first + own.start, first + own.stop, sum(wholes)))
        for first, own in zip(accumulate(wholes, initial=0), parts, strict=False)
    ]


class Linear:
    """Its outputs are those of its parts, one after another. The parts share their input."""

    def __init__(
        self,
        loader: Loader,
        *parts: ModuleWeight,
        has_bias: bool = False,
        is_adaptable: bool = True,
    ) -> None:
        self._ops, self._matrix = loader.ops, loader.pack([each.weight for each in parts])
        sources, bounds = [each.source for each in parts], accumulate(map(len, parts), initial=0)
        # Each module is listed with the columns of the result that it makes.
        self.slices = list(zip(sources, (slice(*each) for each in pairwise(bounds)), strict=True))
        self._bias = None
        if has_bias:
            biases = [loader.floats(f"{s.module}.bias", s.outputs)[s.rows] for s in sources]
            self._bias = torch.cat(biases)
        self._row_slots = loader.row_slots
        self.lora: Lora | None = None  # An engine with --enable-lora sets it.
        if is_adaptable:
            loader.adaptable.append(self)

    def __call__(self, x: Tensor) -> Tensor:
        if self.lora:
            return self._biased(self._adapted(x))
        return self._biased(self._ops.linear(x, self._matrix))

    def narrow(self, x: Tensor) -> Tensor:
        """Like calling the layer, but a backend may return 16-bit values."""
        if self.lora:
            return self._biased(self._adapted(x, is_narrow=True))
        return self._biased(self._ops.narrow_linear(x, self._matrix))

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        """Multiplies the activation of the first half of the outputs by the second half.

        An activation with no gate applies to all of them.
        """
        assert self._bias is None, "the fused kernel takes no bias"
        if self.lora:
            return self._ops.gated(self._adapted(x), activation)
        return self._ops.gated_linear(x, self._matrix, activation)

    def route(self, x: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Treats the outputs as router logits, and returns the chosen experts and their weights."""
        return self._ops.route_linear(x, self._matrix, self._bias, routing)

    def rows(self, indices: Tensor) -> Tensor:
        """Looks rows of the weight up, as an embedding does."""
        return self._ops.embed(self._matrix, indices)

    def _adapted(self, x: Tensor, is_narrow: bool = False) -> Tensor:
        assert self.lora
        assert self._row_slots.current is not None
        return self._ops.lora_linear(x, self._matrix, self.lora, self._row_slots.current, is_narrow)

    def _biased(self, out: Tensor) -> Tensor:
        if self._bias is not None:
            self._ops.add(out, self._bias)
        return out


def load_linear(
    loader: Loader, name: str, inputs: Extent, outputs: Extent, *, has_bias: bool = False
) -> Linear:
    return Linear(loader, read_module(loader, name, inputs, outputs), has_bias=has_bias)


class _SplitVocabulary(Linear):
    """Each rank holds some tokens' rows, and all get the whole result."""

    def __init__(self, loader: Loader, name: str, inputs: int, tokens: Span) -> None:
        super().__init__(loader, read_module(loader, name, inputs, tokens), is_adaptable=False)
        self._ranks, self._tokens = loader.ranks, tokens
        self._padding = loader.ranks.shard.width(tokens.whole) - length(tokens)

    def __call__(self, x: Tensor) -> Tensor:
        own = super().__call__(x)
        *others, last = self._ranks.stack(functional.pad(own, (0, self._padding)))
        rest = self._tokens.whole - len(others) * last.shape[1]
        return torch.cat([*others, last[:, :rest]], dim=1)

    def rows(self, indices: Tensor) -> Tensor:
        nearest = indices.clamp(self._tokens.start, self._tokens.stop - 1)
        rows = super().rows(nearest - self._tokens.start)
        return self._ranks.sum(rows.masked_fill_((nearest != indices)[:, None], 0))


def vocabulary_table(loader: Loader, name: str, width: int, vocab_size: int) -> Linear:
    """Loads an embedding or an lm_head, which has a row for each token."""
    tokens = loader.ranks.shard.part(vocab_size)
    if isinstance(tokens, Span):
        return _SplitVocabulary(loader, name, width, tokens)
    return Linear(loader, read_module(loader, name, width, tokens), is_adaptable=False)
