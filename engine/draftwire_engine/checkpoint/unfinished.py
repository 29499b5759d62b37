"""Signs that the writer of a file of weights has not finished. The files carry no checksum."""

import re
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
# Pruning zeroes whole experts, and a layer that is added to a model starts with a zero output.
_MAY_BE_ZERO = re.compile(r"\.experts\.\d+\.|\.(o|out|down)_proj\.")
_LEAST_GAP_BYTES = 512  # A gap is at least a disk's sector, unless it leaves the tensor.
# A gap's edge has this many zeros on one side, and this many values with no zero on the other.
# If its row has fewer of the zeros, they may be chance, so it needs more values.
_ZEROS, _VALUES, _MORE_VALUES = 16, 32, 2048
# A large tensor is sampled twice in each block of a filesystem.
_LARGE_BYTES, _STRIDE_BYTES = 1 << 20, 2048
_MAX_RUNS = 32  # A pruned tensor has very many runs of zeros, so only the first are examined.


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


def find_gap(name: str, tensor: Tensor, *, ends_file: bool = False) -> str | None:
    """Describes zeros that look like the unwritten part of a file that was given its size first.

    Padding, pruning and initialization zero whole rows, columns, blocks or biases, so those do not
    count.
    """
    if tensor.numel() < _ZEROS or (
        tensor.dim() < 2 and ("bias" in name or not tensor.is_floating_point())
    ):
        return None
    bits = tensor.view(-1).view(torch.uint8).numpy().view(f"u{tensor.itemsize}")
    # Multiplying by a mask leaves negative zeros, so a float's sign is ignored.
    mask = bits.dtype.type(np.iinfo(bits.dtype).max >> tensor.is_floating_point())
    stride = _STRIDE_BYTES // bits.itemsize if bits.nbytes > _LARGE_BYTES else _ZEROS
    if not len(samples := _zero_samples(bits, stride)):
        return None
    if len(samples) > (len(bits) - _ZEROS) // stride and not bits.any():
        return f"{name} has only zeros" if ends_file or not _MAY_BE_ZERO.search(name) else None
    rows = bits.reshape(-1, tensor.shape[-1])
    for place, step in _ends_of_runs(samples, stride):
        edge = place + step * int((bits[place::step][: stride + _ZEROS] & mask != 0).argmax())
        # Reversing both axes turns the start of a run into an end.
        view = (rows, edge) if step > 0 else (rows[::-1, ::-1], len(bits) - 1 - edge)
        if _ends_gap(*view, mask):
            return f"{name} has a run of zeros that cuts through a row"
    return None


def _ends_gap(rows: NDArray[Any], edge: int, mask: Any) -> bool:
    """Whether a long run of zeros gives way to dense values at `edge`, in that row alone."""
    row, column = divmod(edge, rows.shape[1])
    zeros = rows.flat[max(edge - _LEAST_GAP_BYTES // rows.itemsize, 0) : edge] & mask
    values = rows.flat[edge : edge + (_VALUES if column >= _ZEROS else _MORE_VALUES)] & mask
    if not column or zeros.any() or len(values) < _VALUES or not values.all():
        return False
    before, after = (rows[:, column - 1 : column + 1] & mask != 0).T
    is_block = (after & ~before)[max(row - 1, 0) : row + 2].sum() > 1
    return len(rows) == 1 or bool(before.any() and not is_block)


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
