"""Cuts ggml's blocks into their fields, and the fields into values."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwire_engine.quantization.weight import Factor

Bytes = NDArray[np.uint8]
Words = NDArray[np.integer[Any]]


def split(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """Splits [outputs, blocks, bytes] into the fields of a block."""
    return np.split(blocks, np.cumsum(sizes[:-1]), axis=-1)


def unpack(field: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` bytes hold `run` values in their lowest bits, the next `run` above those, and so
    on. Returns [outputs, values]."""
    packed = np.ascontiguousarray(field).reshape(-1, run)
    if run == 1:
        return _values_of_bytes(bits).take(packed).view(np.uint8).reshape(len(field), -1)
    # Working on up to eight bytes at a time is several times as quick.
    word = np.dtype(f"u{min(run, 8)}")
    mask = int.from_bytes(bytes([(1 << bits) - 1]) * word.itemsize)
    words, whole_run = packed.view(word), np.dtype((np.void, run))
    parts = [((words >> shift) & mask).view(whole_run) for shift in range(0, 8, bits)]
    return np.concatenate(parts, axis=1).view(np.uint8).reshape(len(field), -1)


@cache
def _values_of_bytes(bits: int) -> Words:
    """Maps each byte to a word that has one of the byte's values in each of its bytes."""
    values = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return values.astype(np.uint8).view(f"u{8 // bits}").ravel()


def as_rows(values: Bytes) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values).reshape(len(values), -1))


def factor(field: Bytes, group: int, dtype: torch.dtype = torch.float16) -> Factor:
    return Factor(as_rows(field).view(dtype), group)


def subscaled(subscales: Bytes, group: int, scale: Bytes) -> tuple[Factor, Factor]:
    """The scale is an int8 for each group, times an f16 for each block of 256."""
    return factor(subscales, group, torch.int8), factor(scale, 256)
