"""Chooses the matmul's tile for each matrix shape and range of rows.

The first tile is the reference. All add in the same order, but Hopper runs the larger ones on other
tensor-core instructions, and nothing promises that those round alike. So each is checked on the
device, and only those whose results are bitwise equal to the first's are timed.
"""

import logging
from bisect import bisect_left
from collections import Counter
from functools import partial

import torch
import triton
from torch import Tensor

from draftwire_engine.device import cold_seconds
from draftwire_engine.kernels import tuning
from draftwire_engine.kernels.triton import matmul
from draftwire_engine.kernels.triton.matmul import Epilogue, Tile

logger = logging.getLogger(__name__)

# Keyed by a range's most rows, default tile first. The last range also takes all larger batches.
# Each tile fits the 99 KB of shared memory that the smallest sm_8x chips have.
CANDIDATES = {
    16: (Tile(16, 64, 128, 4, 4, True), Tile(16, 32, 128, 2, 6, True)),
    32: (Tile(32, 64, 128, 4, 4, True), Tile(32, 32, 128, 4, 5, True)),
    64: (Tile(64, 64, 128, 4, 3, True), Tile(64, 32, 128, 4, 4, False)),
    128: (Tile(128, 64, 64, 4, 4, True), Tile(64, 64, 128, 4, 3, False)),
    256: (Tile(64, 64, 128, 4, 3, False), Tile(128, 128, 64, 8, 3, False)),
    512: (Tile(128, 128, 64, 8, 3, False), Tile(128, 64, 64, 4, 4, False)),
}
RANGES = tuple(CANDIDATES)
FIRST = CANDIDATES[RANGES[0]][0]
# The fewest rows in each range.
TILE_ROWS = (1, *(rows + 1 for rows in RANGES[:-1]))
# Moves each row to another place in every tile.
_SHIFT = 5


def is_batch_invariant(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the first tile gives a row bitwise equal results at any place in it."""
    x, weight = _probe(FIRST.rows + FIRST.columns, 1024, device, dtype).split(
        [FIRST.rows, FIRST.columns]
    )
    return bool(_agreeing([FIRST], x, weight, Epilogue(), matmul.new_arrivals(device)))


class TunedMatmul:
    """Tunes at a shape's first use: in warm-up, or in the eager run before a graph capture."""

    def __init__(self, device: torch.device, numerics: str) -> None:
        self._device, self._numerics = device, numerics
        self._arrivals = matmul.new_arrivals(device)
        self._chosen: dict[tuple[torch.Size, Epilogue, int], Tile] = {}

    def __call__(self, x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        tile = self.tile(weight, epilogue, x.shape[0])
        return matmul.matmul(x, weight, tile, epilogue, self._arrivals)

    def tile(self, weight: Tensor, epilogue: Epilogue, rows: int) -> Tile:
        index = min(bisect_left(RANGES, rows), len(RANGES) - 1)
        if (key := (weight.shape, epilogue, index)) not in self._chosen:
            if _is_capturing(self._device):
                raise RuntimeError("a matmul must run eagerly before it is captured")
            self._chosen[key] = self._choose(weight, epilogue, index)
            logger.debug("matmul %s: %s", key, self._chosen[key])
        return self._chosen[key]

    def describe(self) -> str:
        if not (_can_time(self._device) and self._chosen):
            return ""
        uses = Counter(f"{tile.rows}x{tile.columns}" for tile in sorted(self._chosen.values()))
        listed = ", ".join(f"{name} for {count}" for name, count in uses.items())
        return f"matmul tiles for {len(self._chosen)} pairs of shape and row range: {listed}"

    def _choose(self, weight: Tensor, epilogue: Epilogue, index: int) -> Tile:
        rows = RANGES[index]
        tiles = list(CANDIDATES[rows] if _can_time(self._device) else CANDIDATES[rows][:1])
        if tiles == [FIRST]:
            return FIRST
        x = _probe(rows, weight.shape[1], self._device, weight.dtype)
        one_tile = x[: max(tile.rows for tile in tiles)]
        # Rounding to 16 bits would hide most differences, so the f32 sums are compared too.
        for each in dict.fromkeys([Epilogue(), epilogue]):
            tiles = _agreeing(tiles, one_tile, weight, each, self._arrivals)
        if not tiles:
            return self.tile(weight, epilogue, RANGES[index - 1]) if index else FIRST

        def seconds(tile: Tile) -> float:
            run = partial(matmul.matmul, x, weight, tile, epilogue, self._arrivals)
            return cold_seconds(run, self._device)

        job = f"matmul {rows} {tuple(weight.shape)} {weight.dtype} {epilogue}"
        return tuning.fastest(f"{_chip(self._device)} {self._numerics} {job}", tiles, seconds)


def _agreeing(
    tiles: list[Tile], x: Tensor, weight: Tensor, epilogue: Epilogue, arrivals: Tensor
) -> list[Tile]:
    expected = matmul.matmul(x, weight, FIRST, epilogue, arrivals).roll(_SHIFT, 0)

    def agrees(tile: Tile) -> bool:
        try:
            result = matmul.matmul(x.roll(_SHIFT, 0), weight, tile, epilogue, arrivals)
        except triton.OutOfResources:
            return False
        return torch.equal(result, expected)

    return list(filter(agrees, tiles))


def _probe(rows: int, inputs: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Values of widely different magnitudes, so that a different summation order shows."""
    values = torch.randn(rows, inputs, generator=torch.Generator().manual_seed(0))
    return (values * torch.logspace(-2, 1, inputs)).to(device, dtype)


def _can_time(device: torch.device) -> bool:
    return device.type == "cuda"  # The interpreter's times mean nothing.


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _chip(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
