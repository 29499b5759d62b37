"""The tensors that hold one quantized matrix, and the part of it that a rank needs."""

import math
from collections.abc import Collection
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from draftwire.errors import StartupError
from draftwire_engine.parallel.shards import Extent, Span, length
from draftwire_engine.quantization.weight import MIN_GROUP, Factor

FLOATS = ("float16", "bfloat16", "float32", "float64")
# uint8 is how most files hold e8m0, a power of two.
_SCALE_TYPES = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e8m0fnu", "uint8")


class TensorHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Tensors(Protocol):
    def header(self, name: str) -> TensorHeader | None: ...

    def read(self, name: str, shape: tuple[Extent, ...], dtypes: Collection[str]) -> Tensor:
        """Refuses a tensor of another shape or type. The result may be a view of the file."""


class MatrixPart:
    """Some outputs and inputs of a matrix."""

    def __init__(self, name: str, shape: tuple[Extent, ...]) -> None:
        self.name, self.module = name, name.removesuffix(".weight")
        spans = (each if isinstance(each, Span) else Span(0, each, each) for each in shape)
        *self.expert, self.outputs, self.inputs = spans

    def group_count(self, group: int) -> int:
        return -(-self.inputs.whole // group) if group else 1

    def groups(self, group: int) -> tuple[Tensor, int]:
        """Maps this part's groups to the whole matrix's groups, and returns their size too."""
        start, stop = self.inputs.start, self.inputs.stop
        group = group or self.inputs.whole
        size = math.gcd(group, start)
        if start // group == (stop - 1) // group:
            size = max(group, stop - start) if group % MIN_GROUP == 0 else stop - start
        elif size % MIN_GROUP:
            raise StartupError(
                f"this --tensor-parallel-size cuts the {self.inputs.whole} inputs of {self.module} "
                f"at {start}, but its quantized groups can be cut only at a multiple of {MIN_GROUP}"
            )
        return torch.arange(start, stop, size) // group, size

    def factor(self, values: Tensor, group: int) -> Factor:
        """Selects this part's groups from `values`, which has all of the matrix's."""
        columns, size = self.groups(group)
        return Factor(values.index_select(1, columns.to(values.device)), size)


class StoredMatrix(MatrixPart):
    def __init__(
        self, tensors: Tensors, name: str, shape: tuple[Extent, ...], transposed: bool
    ) -> None:
        super().__init__(name, shape)
        self.tensors = tensors
        # transformers takes a stack of experts either way round.
        header, plain = tensors.header(name), (self.outputs.whole, self.inputs.whole)
        is_plain = header and header.shape[-2:] == plain != plain[::-1]
        self.transposed = transposed and not is_plain

    def dtype_of(self, name: str) -> str | None:
        header = self.tensors.header(name)
        return header.dtype if header else None

    def read(self, name: str, rows: Extent, columns: Extent, *dtypes: str) -> Tensor:
        shape = (columns, rows) if self.transposed else (rows, columns)
        stored = self.tensors.read(name, (*self.expert, *shape), dtypes).flatten(0, -2)
        return stored.T if self.transposed else stored

    def codes(self, name: str, bits: int, dtype: str) -> Tensor:
        """Unpacks [outputs, inputs] from a tensor whose elements each pack a run of inputs."""
        words, wanted = covering(self.inputs, getattr(torch, dtype).itemsize * 8 // bits)
        return unpack(self.read(name, self.outputs, words, dtype), bits)[:, wanted].contiguous()

    def scales(self, name: str, group: int, block_rows: int = 1) -> Tensor:
        values = self.grid(name, group, block_rows, _SCALE_TYPES)
        return values.view(torch.float8_e8m0fnu) if values.dtype == torch.uint8 else values

    def grid(self, name: str, group: int, block_rows: int, dtypes: Collection[str]) -> Tensor:
        """Reads a value for each of this part's outputs and each of the whole matrix's groups.

        The file has one for each block, or one for all, with any number of dimensions of size 1.
        """
        blocks = -(-self.outputs.whole // block_rows), self.group_count(group)
        shape: tuple[int, ...] = blocks[::-1] if self.transposed else blocks
        if header := self.tensors.header(name):
            stored = header.shape[len(self.expert) :]
            if _squeezed(stored) in ([], _squeezed(shape)):
                shape = stored
        values = self.tensors.read(name, (*self.expert, *shape), dtypes)
        if values.numel() == 1:
            values = values.reshape(1, 1).expand(blocks)
        else:
            values = values.reshape(blocks[::-1]).T if self.transposed else values.reshape(blocks)
        rows = torch.arange(self.outputs.start, self.outputs.stop) // block_rows
        return values.index_select(0, rows)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def covering(span: Span, per_word: int) -> tuple[Span, slice]:
    """Returns the words that hold a span of packed codes, and its place once they are unpacked."""
    words = Span(span.start // per_word, -(-span.stop // per_word), -(-span.whole // per_word))
    first = span.start % per_word
    return words, slice(first, first + length(span))


def unpack(words: Tensor, bits: int) -> Tensor:
    """Copies each code of 4 or 8 bits into a byte of its own. A word's low bits come first."""
    packed = words.contiguous().flatten().view(torch.uint8)
    if bits == 8:
        return packed.clone().view(len(words), -1)
    pairs = packed.to(torch.int16)
    pairs |= pairs << 4
    return pairs.bitwise_and_(0x0F0F).view(torch.uint8).view(len(words), -1)
