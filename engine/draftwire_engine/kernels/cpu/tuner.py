"""Chooses how the C matmul tiles and prefetches, by timing it on the model's own matrices."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire_engine.kernels import tuning
from draftwire_engine.kernels.cpu import _native

_PREFETCH_BYTES = (2048, 1024, 4096, 8192)
# The two timed workloads, a small tree and a prefill, and the weight bytes that each run reads.
_FEW_ROWS, _FEW_ROWS_BYTES = 6, 192 << 20
_MANY_TILES, _MANY_ROWS_BYTES = 4, 32 << 20
_CHECKED_PANELS = 2


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    storage: Tensor
    outputs: int
    padded_outputs: int
    inputs: int
    struct: tuple[int, ...]  # As in csrc/kernels.h.


class Tiling(NamedTuple):
    rows: int = 32
    prefetch_bytes: int = _PREFETCH_BYTES[0]


def fastest_tiling(isa: int, key: str, matrices: Sequence[PackedMatrix]) -> Tiling:
    most = _native.tile_rows(isa, matrices[0].struct)
    if sum(each.storage.nbytes for each in matrices) < _MANY_ROWS_BYTES:
        return Tiling(most)  # The weights fit in the CPU's cache, so tuning gains nothing.
    key = f"{key} {sorted({each.struct[1:] for each in matrices})}"
    many_rows = max(_MANY_TILES * most, _FEW_ROWS)
    x = torch.randn(many_rows * max(each.inputs for each in matrices), generator=_seeded())
    out = torch.zeros(many_rows * max(each.padded_outputs for each in matrices))
    supply = cycle(matrices)  # So that weights come from memory and not cache, as in a pass.

    def seconds(rows: int, size: int, tiling: Tiling) -> float:
        """Per byte of weights."""
        started, done = time.perf_counter(), 0
        while done < size:
            matrix = next(supply)
            _native.linear(isa, out.data_ptr(), x.data_ptr(), rows, matrix.struct, tiling)
            done += matrix.storage.nbytes
        return (time.perf_counter() - started) / done

    distances = [Tiling(most, distance) for distance in _PREFETCH_BYTES]
    best = tuning.fastest(key, distances, partial(seconds, _FEW_ROWS, _FEW_ROWS_BYTES))
    heights = [best._replace(rows=rows) for rows in (most, most * 2 // 3, most // 2)]
    return tuning.fastest(key, heights, partial(seconds, many_rows, _MANY_ROWS_BYTES))


def is_batch_invariant(isa: int, matrix: PackedMatrix, panel_columns: int) -> bool:
    """Whether a row gives bitwise equal results alone and in a tile of any height."""
    address, _, inputs, dtype = matrix.struct
    columns = min(matrix.padded_outputs, _CHECKED_PANELS * panel_columns)
    most = _native.tile_rows(isa, matrix.struct)
    x = torch.randn(most, inputs, generator=_seeded())

    def bits(height: int) -> Tensor:
        out, struct = torch.empty(most, columns), (address, columns, inputs, dtype)
        for rows, results in zip(x.split(height), out.split(height), strict=True):
            _native.linear(isa, results.data_ptr(), rows.data_ptr(), len(rows), struct, Tiling())
        return out.view(torch.int32)

    alone = bits(1)
    return all(torch.equal(bits(height), alone) for height in range(2, most + 1))


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)
