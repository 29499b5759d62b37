"""Reads the IQ1, IQ2 and IQ3 types, which store four or eight weights as an index of a grid.

The grids have few distinct values, so each weight becomes a small code. That takes more memory than
the index did, but the kernels then need no gather.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from gguf import quants

from draftwire_engine.checkpoint.gguf.fields import (
    Bytes,
    Words,
    as_rows,
    factor,
    split,
    subscaled,
    unpack,
)
from draftwire_engine.quantization.weight import Code, Factor, QuantizedWeight

# The eighth sign makes the number of minus signs even.
_EIGHT_SIGNS = np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8)


@cache
def _grid(kind: Any) -> Words:
    """Returns a word for each point. Its bytes are the ranks of the point's values in the grid."""
    kind.init_grid()
    ranks: Bytes = np.searchsorted(kind.grid_map, kind.grid).astype(np.uint8)
    return ranks.view(f"u{kind.grid_shape[1]}").ravel()


def _look_up(kind: Any, indices: Words) -> Bytes:
    return _grid(kind).take(indices).view(np.uint8).reshape(len(indices), -1)


def _words(field: Bytes, size: int) -> Words:
    return np.ascontiguousarray(field).reshape(len(field), -1).view(f"<u{size}")


def _four_values(words: Words, bits: int) -> Words:
    """Unpacks four values from the low bits of each word."""
    values = [words >> index * bits & (1 << bits) - 1 for index in range(4)]
    return np.stack(values, axis=-1).reshape(len(words), -1)


def _odd(subscales: Words) -> Bytes:
    return subscales.astype(np.uint8) * np.uint8(2) + np.uint8(1)


def _signed(code: Code, ranks: Bytes, signs: Bytes, scales: tuple[Factor, ...]) -> QuantizedWeight:
    """`signs` has a bit for each weight, which becomes its code's top bit."""
    codes = ranks | unpack(signs, 1, 1) * (1 << code.bits - 1)
    return QuantizedWeight(code, as_rows(codes), scales)


def _xxs(code: Code, ranks: Bytes, words: Words, scale: Bytes) -> QuantizedWeight:
    """Each word has 32 weights' signs, as four times 7 bits, and then their sub-scale."""
    signs = _EIGHT_SIGNS.take(_four_values(words, 7))
    return _signed(code, ranks, signs, subscaled(_odd(words >> 28), 32, scale))


def iq2_xxs(blocks: Bytes) -> QuantizedWeight:
    scale, pairs = split(blocks, 2, 64)
    indices, words = split(pairs.reshape(len(blocks), -1, 8), 4, 4)
    return _xxs(Code.IQ2, _look_up(quants.IQ2_XXS, indices), _words(words, 4), scale)


def iq2_xs(blocks: Bytes) -> QuantizedWeight:
    scale, points, subscales = split(blocks, 2, 64, 8)
    words, scales = _words(points, 2), subscaled(_odd(unpack(subscales, 4, 1)), 16, scale)
    ranks = _look_up(quants.IQ2_XS, words & 511)
    return _signed(Code.IQ2, ranks, _EIGHT_SIGNS.take(words >> 9), scales)


def iq2_s(blocks: Bytes) -> QuantizedWeight:
    scale, low, signs, high, subscales = split(blocks, 2, 32, 32, 8, 8)
    ranks = _look_up(quants.IQ2_S, _words(low, 1) | unpack(high, 2, 1).astype(np.uint16) << 8)
    return _signed(Code.IQ2, ranks, signs, subscaled(_odd(unpack(subscales, 4, 1)), 16, scale))


def iq3_xxs(blocks: Bytes) -> QuantizedWeight:
    scale, indices, words = split(blocks, 2, 64, 32)
    return _xxs(Code.IQ3_XXS, _look_up(quants.IQ3_XXS, indices), _words(words, 4), scale)


def iq3_s(blocks: Bytes) -> QuantizedWeight:
    scale, low, high, signs, subscales = split(blocks, 2, 64, 8, 32, 4)
    ranks = _look_up(quants.IQ3_S, _words(low, 1) | unpack(high, 1, 1).astype(np.uint16) << 8)
    return _signed(Code.IQ3_S, ranks, signs, subscaled(_odd(unpack(subscales, 4, 1)), 32, scale))


def iq1_s(blocks: Bytes) -> QuantizedWeight:
    """A weight is -1, 0 or 1, plus a delta whose sign is shared by 32 weights."""
    scale, low, high = split(blocks, 2, 32, 16)
    words = _words(high, 2)
    ranks = _look_up(quants.IQ1_S, _words(low, 1) | _four_values(words, 3) << 8)
    subscales = _odd(words >> 12 & 7)
    scales = subscaled(subscales, 32, scale)
    offsets = (
        factor(np.where(words >> 15, -subscales, subscales), 32, torch.int8),
        # It is f32, since an eighth of a small f16 would be rounded.
        Factor(scales[1].values.float() * float(quants.IQ1_S.delta), 256),
    )
    return QuantizedWeight(Code.UINT2, as_rows(ranks), scales, offsets, zero=1)


def iq1_m(blocks: Bytes) -> QuantizedWeight:
    """Here a delta's sign is for 8 weights, too few for an offset, so it goes into their codes."""
    low, high, scales = split(blocks, 32, 16, 8)
    nibbles, words = unpack(high, 4, 1), _words(scales, 2)
    indices = _words(low, 1) | (nibbles & 7).astype(np.uint16) << 8
    ranks, is_negative = _look_up(quants.IQ1_M, indices), (nibbles >> 3).repeat(8, axis=1)
    # A value minus the delta is the negative of the opposite value plus the delta.
    codes = ranks + is_negative * (6 - 2 * ranks)
    # The top nibbles of a block's four words are its f16 scale.
    tops = (words >> 12).astype(np.uint8)
    scale = tops[:, ::2] | tops[:, 1::2] * 16
    factors = subscaled(_odd(_four_values(words, 3)), 16, scale)
    return QuantizedWeight(Code.IQ1, as_rows(codes), factors)
