"""Reads the metadata and the list of tensors at the start of a GGUF file.

`gguf.GGUFReader` needs the whole file on disk, and makes several arrays for each token of the
vocabulary. This reads a stream, so a file on the hub can be judged before it is downloaded.
"""

import math
import os
import struct
from typing import IO, Any, NamedTuple

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType, Keys

from draftwire_engine.checkpoint.gguf.types import SIZES, TYPES, Kind

_VERSIONS = (2, 3)
_LFS_POINTER = b"vers"


class StoredTensor(NamedTuple):
    file: str
    type: Kind
    shape: tuple[int, ...]  # In torch's order, which is the reverse of ggml's.
    offset: int

    @property
    def row_bytes(self) -> int:
        """One index of the first dimension takes this many bytes."""
        return self.nbytes // self.shape[0]

    @property
    def nbytes(self) -> int:
        weights, size = SIZES[self.type]
        return math.prod(self.shape) // weights * size

    def narrow(self, start: int, count: int) -> "StoredTensor":
        if start + count > self.shape[0]:
            raise ValueError(f"it has {self.shape[0]} rows; the metadata says {start + count}")
        offset = self.offset + start * self.row_bytes
        return self._replace(shape=(count, *self.shape[1:]), offset=offset)

    def select(self, index: int) -> "StoredTensor":
        return self.narrow(index, 1)._replace(shape=self.shape[1:])


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(filename: str, stream: IO[bytes]) -> Header:
    reader = _Reader(stream)
    if (magic := reader.take(4)) == _LFS_POINTER:
        raise ValueError(
            "it is a Git LFS pointer, not the file itself: "
            "install git-lfs and run `git lfs pull` there"
        )
    if magic != b"GGUF":
        raise ValueError("it is not a GGUF file; any other checkpoint is named by its folder")
    if (version := reader.integer(4)) not in _VERSIONS:
        kind = f"GGUF version {version}" if version & 0xFFFF else "big-endian"
        raise ValueError(f"it is {kind}, which draftwire does not support")
    tensor_count, key_count = reader.integer(8), reader.integer(8)
    metadata = {}
    for _ in range(key_count):
        if (key := reader.string()) in metadata:
            raise ValueError(f"it has the key {key} twice")
        metadata[key] = reader.value()
    listed = [reader.tensor() for _ in range(tensor_count)]

    alignment = metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
    start = stream.tell() + -stream.tell() % alignment
    tensors = {
        name: StoredTensor(filename, _type_of(name, kind, shape), shape, start + offset)
        for name, shape, kind, offset in listed
    }
    if len(tensors) < len(listed):
        raise ValueError("two of its tensors have the same name")
    if (end := max((x.offset + x.nbytes for x in tensors.values()), default=0)) > reader.size:
        raise ValueError(f"it is cut off, at {reader.size:,} of {end:,} bytes")
    return Header(metadata, tensors)


def _type_of(name: str, number: int, shape: tuple[int, ...]) -> Kind:
    if number not in TYPES:
        names = {each.value: each.name for each in GGMLQuantizationType}
        raise ValueError(
            f"{name} has the type {names.get(number, number)}; "
            f"draftwire reads {', '.join(each.name for each in TYPES)}"
        )
    kind = TYPES[TYPES.index(number)]
    if not min(shape, default=0) or shape[-1] % SIZES[kind][0]:
        raise ValueError(f"{name} has the shape {shape}, which is not whole blocks of {kind.name}")
    return kind


class _Reader:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.size = stream, stream.seek(0, os.SEEK_END)
        self._left = self.size
        stream.seek(0)

    def take(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0:
            raise ValueError(f"it is cut off within its header, at {self.size:,} bytes")
        return self._stream.read(count)

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self) -> Any:
        kind = GGUFValueType(self.integer(4))
        if kind is GGUFValueType.ARRAY:
            return self._values(GGUFValueType(self.integer(4)), self.integer(8))
        [value] = self._values(kind, 1)
        # The shortest decimal that gives this f32 is what the model's config said.
        return float(str(np.float32(value))) if kind is GGUFValueType.FLOAT32 else value

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name, dims = self.string(), self.integer(4)
        *shape, kind, offset = struct.unpack(f"<{dims}QIQ", self.take(8 * dims + 12))
        return name, tuple(reversed(shape)), kind, offset

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind is GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind is GGUFValueType.ARRAY:
            raise ValueError("its metadata has an array of arrays")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())
