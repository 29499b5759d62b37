"""The two formats of a file of weights."""

import math
import pickle
import zipfile
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftwire_engine.checkpoint.files import read_safetensors_header
from draftwire_engine.platform.mapping import map_zeros
from draftwire_engine.quantization.stored import TensorHeader

_MAPPED_BYTES = 128 << 10  # A process has only so many mappings, so small tensors get none.
_DTYPE_NAMES = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "U8": "uint8",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}


class WeightFile(Protocol):
    headers: dict[str, TensorHeader]  # They are in the order of their data.

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor: ...


def open_weights(path: Path) -> WeightFile:
    return _Safetensors(path) if path.suffix == ".safetensors" else _Pickle(path)


class _Safetensors:
    """The library only checks the file. It would map it, and a mapping holds every page that was
    read, and kills the process if a trainer truncates the file meanwhile."""

    def __init__(self, path: Path) -> None:
        self._path, size = path, path.stat().st_size
        try:
            with safe_open(path, "pt"), path.open("rb") as file:
                self._start, self._entries = read_safetensors_header(file)
        except SafetensorError:
            if size < (needed := _promised_bytes(path)):
                raise ValueError(
                    f"it is cut off after {size:,} bytes, of {needed:,} or more; download it again"
                ) from None
            raise
        self.headers = {
            name: TensorHeader(tuple(each["shape"]), _DTYPE_NAMES.get(each["dtype"], each["dtype"]))
            for name, each in sorted(self._entries.items(), key=lambda x: x[1]["data_offsets"])
        }

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        shape, dtype = self.headers[name].shape, getattr(torch, self.headers[name].dtype)
        first = self._start + self._entries[name]["data_offsets"][0]
        if part:  # Only the rows that are wanted are read.
            rows = range(shape[0])[part[0]]
            first += rows.start * math.prod(shape[1:]) * dtype.itemsize
            shape, part = (len(rows), *shape[1:]), (slice(None), *part[1:])
        # On the heap, the freed tensors of a model would leave hundreds of megabytes resident.
        size = math.prod(shape) * dtype.itemsize
        stored = map_zeros(size) if size >= _MAPPED_BYTES else torch.empty(size, dtype=torch.uint8)
        with self._path.open("rb") as file:
            file.seek(first)
            if file.readinto(stored.numpy().data) < size:
                raise ValueError("its file was cut off while it was being read")
        return stored.view(dtype).view(shape)[part]


def _promised_bytes(path: Path) -> int:
    with path.open("rb") as file:
        start, entries = read_safetensors_header(file)
    return start + max((int(each["data_offsets"][1]) for each in entries.values()), default=0)


class _Pickle:
    """Reads what `torch.save` wrote. With `weights_only`, none of the file's code runs."""

    def __init__(self, path: Path) -> None:
        try:
            # Files from before torch 1.6 are not zip archives, and cannot be mapped.
            stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            raise ValueError("only tensors are loaded, and never a pickle's code") from error
        if not isinstance(stored, dict) or not all(isinstance(x, Tensor) for x in stored.values()):
            raise ValueError("it is not a state dict of tensors")
        self._tensors: dict[str, Tensor] = {str(name): x.detach() for name, x in stored.items()}
        self.headers = {
            name: TensorHeader(tuple(x.shape), str(x.dtype).removeprefix("torch."))
            for name, x in self._tensors.items()
        }

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        return self._tensors[name][part].clone()
