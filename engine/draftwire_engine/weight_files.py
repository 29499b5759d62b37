"""The two formats of a file of weights."""

import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

_DTYPE_NAMES = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "I32": "int32",
    "I64": "int64",
}


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class WeightFile(Protocol):
    headers: dict[str, Header]

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor: ...


def open_weights(path: Path) -> WeightFile:
    return _Safetensors(path) if path.suffix == ".safetensors" else _Pickle(path)


class _Safetensors:
    def __init__(self, path: Path) -> None:
        self._path, self.headers = path, {}
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                stored = file.get_slice(name)
                dtype = _DTYPE_NAMES.get(stored.get_dtype(), stored.get_dtype())
                self.headers[name] = Header(tuple(stored.get_shape()), dtype)

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        # Opened anew each time: a mapping kept open would hold every page that was read.
        with safe_open(self._path, "pt") as file:
            tensor: Tensor = file.get_slice(name)[part]
        return tensor


class _Pickle:
    """What `torch.save` wrote. `weights_only` builds tensors and runs none of the file's code."""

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
            name: Header(tuple(x.shape), str(x.dtype).removeprefix("torch."))
            for name, x in self._tensors.items()
        }

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        return self._tensors[name][part].clone()
