"""Signs that the writer of a file of weights has not finished. The files carry no checksum."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwire.errors import StartupError

_FILES = ("*.safetensors", "*.index.json", "*model*.bin", "config.json", "adapter_config.json")
# A gap ends a row's dense values with this many zeros. Chance does that in fewer than one of 10^13
# places, however sparse the weights are. With fewer zeros in that row, more values must be dense.
_ZEROS, _VALUES, _MORE_VALUES = 16, 32, 2048
# A large tensor is sampled twice in each block of a filesystem.
_LARGE_BYTES, _STRIDE_BYTES = 1 << 20, 2048
_MAX_RUNS = 32  # A tensor with more runs of zeros is pruned, and would take long to search.


class Stamp(NamedTuple):
    inode: int
    size: int
    written_ns: int


def stamps(folder: Path) -> dict[Path, Stamp]:
    """Describes a folder's weights and configs. Each write changes its file's stamp."""
    found, folder = {}, folder.resolve()
    for path in (path for pattern in _FILES for path in folder.glob(pattern)):
        with suppress(OSError):
            status = path.stat()
            found[path] = Stamp(status.st_ino, status.st_size, status.st_mtime_ns)
    return found


@contextmanager
def unchanged(folder: Path) -> Iterator[dict[Path, Stamp]]:
    """Refuses files that were written while the block read them."""
    before = stamps(folder)
    yield before
    if changed := before.items() - stamps(folder).items():
        raise StartupError(f"{min(changed)[0].name} changed while it was being read")


def find_gap(name: str, tensor: Tensor) -> str | None:
    """Describes zeros that look like the unwritten part of a file that was given its size first.

    Padding, pruning and initialization zero whole rows, columns or biases, so those do not count.
    """
    is_vector = tensor.dim() < 2
    if tensor.numel() < _ZEROS or (
        is_vector and ("bias" in name or not tensor.is_floating_point())
    ):
        return None
    size = tensor.itemsize
    bits = tensor.view(-1).view(torch.uint8).numpy().view(f"u{size}")
    # Multiplying by a mask leaves negative zeros, so a float's sign is ignored.
    mask = bits.dtype.type(np.iinfo(bits.dtype).max >> tensor.is_floating_point())
    stride = _STRIDE_BYTES // size if bits.nbytes > _LARGE_BYTES else _ZEROS
    if not len(samples := _zero_samples(bits, stride)):
        return None
    if len(samples) > (len(bits) - _ZEROS) // stride and not bits.any():
        return f"{name} has only zeros"
    width = tensor.shape[-1]
    for place, step in _ends_of_runs(samples, stride):
        is_value = bits[place::step][: stride + _ZEROS + _MORE_VALUES] & mask != 0
        distance = int(is_value.argmax())
        column = (place + step * distance) % width
        zeros_in_row = column if step > 0 else width - 1 - column
        values = is_value[distance:][: _VALUES if zeros_in_row >= _ZEROS else _MORE_VALUES]
        is_edge = zeros_in_row and len(values) >= _VALUES and values.all()
        if is_edge and (is_vector or (bits[column - step :: width] & mask).any()):
            return f"{name} has a run of zeros that cuts through a row"
    return None


def _zero_samples(bits: NDArray[Any], stride: int) -> Any:
    """Returns the sampled places where a run of zeros goes on. The tensor's end is sampled too."""
    last = len(bits) - _ZEROS
    places = np.append(np.flatnonzero(bits[:last:stride] == 0) * stride, last)
    return places[~bits[places[:, None] + np.arange(_ZEROS)].any(1)]


def _ends_of_runs(samples: NDArray[np.intp], stride: int) -> Iterator[tuple[int, int]]:
    """Yields the first and the last sample of each run, with the direction that leads out of it."""
    is_apart = np.diff(samples) > stride
    firsts, lasts = samples[np.append(True, is_apart)], samples[np.append(is_apart, True)]
    for step, places in ((-1, firsts), (1, lasts)):
        yield from ((place, step) for place in places[:_MAX_RUNS].tolist())
