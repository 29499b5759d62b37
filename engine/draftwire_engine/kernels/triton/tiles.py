"""Chooses the matmul's tile for each matrix shape, format and range of rows.

The first tile is the reference. All add in the same order, but Hopper runs the larger ones on other
tensor-core instructions, and nothing promises that those round alike. So each is checked on the
device, and only those whose results are bitwise equal to the first's are timed.
"""

import logging
from bisect import bisect_left
from collections import Counter
from functools import partial
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from draftwire_engine.kernels import tuning
from draftwire_engine.kernels.triton import grouping, matmul, quantized
from draftwire_engine.kernels.triton.grouping import Groups
from draftwire_engine.kernels.triton.matmul import Epilogue, Tile
from draftwire_engine.kernels.triton.packing import Format, PackedWeight, Part, format_of
from draftwire_engine.platform.device import cold_seconds

logger = logging.getLogger(__name__)

# Keyed by a range's most rows, default tile first. The last range also takes all larger batches.
# Each tile fits the 99 KB of shared memory that the smallest sm_8x chips have.
CANDIDATES: dict[int, tuple[Tile, ...]] = {
    16: (Tile(16, 64, 128, 4, 4, True), Tile(16, 32, 128, 2, 6, True)),
    32: (Tile(32, 64, 128, 4, 4, True), Tile(32, 32, 128, 4, 5, True)),
    64: (Tile(64, 64, 128, 4, 3, True), Tile(64, 32, 128, 4, 4, False)),
    128: (Tile(128, 64, 64, 4, 4, True), Tile(64, 64, 128, 4, 3, False)),
    256: (Tile(64, 64, 128, 4, 3, False), Tile(128, 128, 64, 8, 3, False)),
    512: (Tile(128, 128, 64, 8, 3, False), Tile(128, 64, 64, 4, 4, False)),
}
# A group's products and its inputs' sums need registers too, so these have fewer outputs a thread.
# A warp group takes 64 columns, so on Hopper those with one run on the same instructions. Two warps
# run on `mma`, which keeps the codes in registers where sm_100 would move them to tensor memory.
QUANTIZED_CANDIDATES = {
    16: (
        Tile(16, 64, 128, 4, 4, True),
        Tile(16, 64, 128, 4, 6, True),
        Tile(16, 64, 128, 2, 6, True),
    ),
    32: (
        Tile(32, 64, 128, 4, 4, True),
        Tile(32, 128, 128, 8, 4, True),
        Tile(32, 64, 128, 2, 4, True),
    ),
    64: (Tile(64, 64, 128, 4, 3, True), Tile(64, 128, 128, 8, 3, True)),
    128: (Tile(64, 64, 128, 4, 3, True), Tile(64, 64, 128, 4, 3, False)),
    256: (Tile(64, 64, 128, 4, 3, False), Tile(64, 128, 128, 8, 3, False)),
    512: (Tile(64, 128, 128, 8, 3, False), Tile(64, 64, 128, 4, 3, False)),
}
RANGES = tuple(CANDIDATES)
FIRST = CANDIDATES[RANGES[0]][0]
# These are the fewest rows in each range.
TILE_ROWS = (1, *(rows + 1 for rows in RANGES[:-1]))
# A shift by this moves each row to another place in every tile.
_SHIFT = 5
# Experts in the last range are tuned for a whole prefill chunk, since each gets few of its rows.
_PREFILL_ROWS = 2048


def is_batch_invariant(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the first tile gives a row bitwise equal results at any place in it."""
    x, weight = _probe(FIRST.rows + FIRST.columns, 1024, device, dtype).split(
        [FIRST.rows, FIRST.columns]
    )
    return bool(_agreeing([FIRST], x, weight, Epilogue(), matmul.new_arrivals(device)))


class _Job(NamedTuple):
    shape: tuple[int, ...]
    format: Format | None
    epilogue: Epilogue
    rows: int  # It is the most in its range.
    top_k: int  # It is zero without experts.


class TunedMatmul:
    """Tunes at a shape's first use: in warm-up, or in the eager run before a graph capture."""

    def __init__(self, device: torch.device, dtype: torch.dtype, numerics: str) -> None:
        self._device, self._dtype, self._numerics = device, dtype, numerics
        self._arrivals = matmul.new_arrivals(device)
        self._chosen: dict[_Job, Tile] = {}

    def __call__(
        self,
        x: Tensor,
        weight: Part,
        epilogue: Epilogue,
        groups: Groups | None = None,
        bias: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        rows, top_k = (len(x), 0) if groups is None else (groups.rows, groups.top_k)
        tile = self.tile(weight, epilogue, rows, top_k)
        if isinstance(weight, PackedWeight) and weight.order is not None:
            x = quantized.reorder(x, weight.order, groups)
        return matmul.matmul(x, weight, tile, epilogue, self._arrivals, groups, bias, out)

    def tile(self, weight: Part, epilogue: Epilogue, rows: int, top_k: int = 0) -> Tile:
        job = _Job(tuple(weight.shape), format_of(weight), epilogue, _range_of(rows), top_k)
        if job not in self._chosen:
            if _is_capturing(self._device):
                raise RuntimeError("a matmul must run eagerly before it is captured")
            self._chosen[job] = self._choose(weight, job)
            logger.debug("matmul %s: %s", job, self._chosen[job])
        return self._chosen[job]

    def describe(self) -> str:
        if not (_can_time(self._device) and self._chosen):
            return ""
        uses = Counter(f"{tile.rows}x{tile.columns}" for tile in sorted(self._chosen.values()))
        listed = ", ".join(f"{name} for {count}" for name, count in uses.items())
        return f"matmul tiles for {len(self._chosen)} pairs of shape and row range: {listed}"

    def _choose(self, weight: Part, job: _Job) -> Tile:
        rows = rows_per_matrix = job.rows
        if job.top_k:
            rows = job.top_k * (_PREFILL_ROWS if job.rows == RANGES[-1] else job.rows)
            rows_per_matrix = triton.cdiv(rows, job.shape[0])
        candidates = (QUANTIZED_CANDIDATES if job.format else CANDIDATES)[
            _range_of(rows_per_matrix)
        ]
        if job.top_k and job.rows > RANGES[0]:
            # The experts fill the GPU, and a prefill chunk's partial sums could take gigabytes.
            candidates = tuple(dict.fromkeys(each._replace(parallel=False) for each in candidates))
        tiles = list(candidates if _can_time(self._device) else candidates[:1])
        if tiles == [FIRST]:
            return FIRST
        one_tile = _probe(
            max(tile.rows for tile in tiles), job.shape[-1], self._device, self._dtype
        )
        # Rounding to 16 bits would hide most differences, so the f32 sums are compared too.
        for each in dict.fromkeys([Epilogue(), job.epilogue]):
            tiles = _agreeing(tiles, one_tile, weight, each, self._arrivals)
        if not tiles:
            index = RANGES.index(job.rows)
            return self.tile(weight, job.epilogue, RANGES[index - 1], job.top_k) if index else FIRST

        x = one_tile.repeat(triton.cdiv(rows, len(one_tile)), 1)[:rows]
        groups = _spread(rows, job.shape[0], weight, self._device)

        def seconds(tile: Tile) -> float:
            run = partial(matmul.matmul, x, weight, tile, job.epilogue, self._arrivals, groups)
            return cold_seconds(run, self._device)

        key = f"{_chip(self._device)} {self._numerics} matmul {self._dtype} {job}"
        return tuning.fastest(key, tiles, seconds)


def _range_of(rows: int) -> int:
    return RANGES[min(bisect_left(RANGES, rows), len(RANGES) - 1)]


def _spread(rows: int, count: int, weight: Part, device: torch.device) -> Groups | None:
    """If the weights are experts', deals the rows out to the first `count`."""
    if len(weight.shape) == 2:
        return None
    return grouping.group(torch.arange(rows, device=device)[:, None] % count, 0, weight.shape[0])


def _agreeing(
    tiles: list[Tile], x: Tensor, weight: Part, epilogue: Epilogue, arrivals: Tensor
) -> list[Tile]:
    groups = _spread(len(x), 1, weight, x.device)
    expected = matmul.matmul(x, weight, FIRST, epilogue, arrivals, groups).roll(_SHIFT, 0)

    def agrees(tile: Tile) -> bool:
        try:
            result = matmul.matmul(x.roll(_SHIFT, 0), weight, tile, epilogue, arrivals, groups)
        except triton.OutOfResources:
            return False
        # Bytes are compared, since an overflow gives NaN, which would not equal itself.
        return torch.equal(result.view(torch.uint8), expected.view(torch.uint8))

    return list(filter(agrees, tiles))


def _probe(rows: int, inputs: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Makes values of widely different magnitudes, so that a change of summation order shows."""
    values = torch.randn(rows, inputs, generator=torch.Generator().manual_seed(0))
    return (values * torch.logspace(-2, 1, inputs)).to(device, dtype)


def _can_time(device: torch.device) -> bool:
    return device.type == "cuda"  # The interpreter's times mean nothing.


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _chip(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
