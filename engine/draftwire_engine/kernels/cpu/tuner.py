"""Chooses how the C matmul tiles and prefetches, by timing it on the model's own matrices."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire_engine.kernels import tuning
from draftwire_engine.kernels.cpu import _native
from draftwire_engine.kernels.cpu.packing import PackedMatrix, Part, struct_array

_PREFETCH_BYTES = (2048, 1024, 4096, 8192)
_TILE_PERCENTS = (100, 67, 50)
# A small tree and a prefill are timed, and each run reads at least this many bytes of weights.
_FEW_ROWS, _FEW_ROWS_BYTES = 6, 192 << 20
_MANY_TILES, _MANY_ROWS_BYTES = 4, 32 << 20
# The prefetch distance matters most to a full tile, so that is timed if it has at most this many
# rows. A taller one is compute-bound at any distance, so _FEW_ROWS are timed in its place.
_MEMORY_BOUND_ROWS = 12
_CHECKED_PANELS = 2


class Tiling(NamedTuple):
    # A tile has this share of the most rows that the kernel allows.
    percent: int = _TILE_PERCENTS[0]
    prefetch_bytes: int = _PREFETCH_BYTES[0]


def fastest_tiling(isa: int, key: str, matrices: Sequence[PackedMatrix]) -> Tiling:
    matrices = [each for each in matrices if each.experts == 1]
    if sum(each.nbytes for each in matrices) < _MANY_ROWS_BYTES:
        return Tiling()  # The weights fit in the CPU's cache, so tuning gains nothing.
    tile_rows = _native.tile_rows(isa, matrices[-1].struct[0])
    few_rows = tile_rows if tile_rows <= _MEMORY_BOUND_ROWS else _FEW_ROWS
    many_rows = _MANY_TILES * tile_rows
    x = torch.randn(many_rows * max(each.inputs for each in matrices), generator=_seeded())
    # The vocabulary's matrices are left out, since their outputs would take much memory.
    matrices = [each for each in matrices if each.outputs <= 16 * each.inputs] or matrices
    out = torch.zeros(many_rows * max(each.outputs for each in matrices))
    by_shape: defaultdict[tuple[int, ...], list[PackedMatrix]] = defaultdict(list)
    for each in matrices:
        by_shape[each.outputs, *each.parts[0].format].append(each)
    key = f"{key} {sorted(by_shape)}"
    # Shapes differ in speed by more than tilings do, so every run times a matrix of each shape.
    # Runs move through the layers, so that weights come from memory and not from cache.
    layers = zip(*map(cycle, by_shape.values()), strict=True)

    def seconds(rows: int, size: int, tiling: Tiling) -> float:
        """Returns the time for each byte of weights."""
        started, done = time.perf_counter(), 0
        while done < size:
            for matrix in next(layers):
                operands = out.data_ptr(), x.data_ptr(), rows, matrix.inputs, matrix.struct
                _native.linear(isa, *operands, tiling)
                done += matrix.nbytes
        return (time.perf_counter() - started) / done

    distances = [Tiling(prefetch_bytes=distance) for distance in _PREFETCH_BYTES]
    best = tuning.fastest(key, distances, partial(seconds, few_rows, _FEW_ROWS_BYTES))
    heights = [best._replace(percent=percent) for percent in _TILE_PERCENTS]
    return tuning.fastest(key, heights, partial(seconds, many_rows, _MANY_ROWS_BYTES))


def is_batch_invariant(isa: int, part: Part, panel_columns: int) -> bool:
    """Tells whether a row gives bitwise equal results alone and in a tile of any height."""
    columns, depth = min(part.columns, _CHECKED_PANELS * panel_columns), part.format[0]
    struct = struct_array([part._replace(columns=columns)])
    most, fused = _native.tile_rows(isa, struct.data_ptr()), (struct.data_ptr(), 1)
    x = torch.randn(most, depth, generator=_seeded())

    def bits(height: int) -> Tensor:
        out = torch.empty(most, columns)
        for rows, results in zip(x.split(height), out.split(height), strict=True):
            operands = results.data_ptr(), rows.data_ptr(), len(rows), depth, fused
            _native.linear(isa, *operands, Tiling())
        return out.view(torch.int32)

    alone = bits(1)
    return all(torch.equal(bits(height), alone) for height in range(2, most + 1))


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)
