"""Reads ggml's block types into the one packed form. ggml-common.h defines their layouts."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from draftwire_engine.checkpoint.gguf import grids
from draftwire_engine.checkpoint.gguf.fields import Bytes, as_rows, factor, split, subscaled, unpack
from draftwire_engine.checkpoint.gguf.types import SIZES, Kind, NewerType, Type
from draftwire_engine.quantization.weight import Code, Factor, QuantizedWeight, Weight

FLOATS: dict[Kind, torch.dtype] = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
}


def decode(kind: Kind, rows: Bytes) -> Weight:
    """`rows` is [outputs, bytes]."""
    if kind in FLOATS:
        return torch.from_numpy(rows).view(FLOATS[kind])
    return _DECODERS[kind](rows.reshape(len(rows), -1, SIZES[kind][1]))


def empty(kind: Kind, outputs: int, inputs: int, device: str) -> QuantizedWeight:
    """Returns an unfilled weight of the form that `decode` gives."""

    def sized(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
        return tuple(
            Factor(torch.empty(outputs, inputs // group, dtype=values.dtype, device=device), group)
            for values, group in factors
        )

    block = _one_block(kind)
    codes = torch.empty(outputs, inputs, dtype=torch.uint8, device=device)
    return replace(block, codes=codes, scales=sized(block.scales), offsets=sized(block.offsets))


@cache
def _one_block(kind: Kind) -> QuantizedWeight:
    return _DECODERS[kind](np.zeros((1, 1, SIZES[kind][1]), np.uint8))


def _five_bits(low: Bytes, high: Bytes) -> Tensor:
    return as_rows(unpack(low, 4, 16) | unpack(high, 1, 1) * 16)


def _q4_0(blocks: Bytes) -> QuantizedWeight:
    scale, codes = split(blocks, 2, 16)
    return QuantizedWeight(Code.UINT4, as_rows(unpack(codes, 4, 16)), (factor(scale, 32),), zero=8)


def _q4_1(blocks: Bytes) -> QuantizedWeight:
    scale, offset, codes = split(blocks, 2, 2, 16)
    return QuantizedWeight(
        Code.UINT4, as_rows(unpack(codes, 4, 16)), (factor(scale, 32),), (factor(offset, 32),)
    )


def _q5_0(blocks: Bytes) -> QuantizedWeight:
    scale, high, low = split(blocks, 2, 4, 16)
    return QuantizedWeight(Code.UINT5, _five_bits(low, high), (factor(scale, 32),), zero=16)


def _q5_1(blocks: Bytes) -> QuantizedWeight:
    scale, offset, high, low = split(blocks, 2, 2, 4, 16)
    return QuantizedWeight(
        Code.UINT5, _five_bits(low, high), (factor(scale, 32),), (factor(offset, 32),)
    )


def _q8_0(blocks: Bytes) -> QuantizedWeight:
    scale, signed = split(blocks, 2, 32)
    return QuantizedWeight(
        Code.UINT8, as_rows(np.bitwise_xor(signed, 128)), (factor(scale, 32),), zero=128
    )


def _k_factors(field: Bytes) -> tuple[tuple[Factor, ...], tuple[Factor, ...]]:
    """Eight scales and eight minimums of 6 bits. The last four of each have their top two bits
    above the first four."""
    scale, minimum, scales, minimums, rest = split(field, 2, 2, 4, 4, 4)
    scales = np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], axis=-1)
    minimums = np.concatenate([minimums & 63, rest >> 4 | minimums >> 6 << 4], axis=-1)
    return subscaled(scales, 32, scale), subscaled(-minimums, 32, minimum)


def _q2_k(blocks: Bytes) -> QuantizedWeight:
    both, codes, scale, minimum = split(blocks, 16, 64, 2, 2)
    scales, minimums = both & np.uint8(15), both >> np.uint8(4)
    factors = subscaled(scales, 16, scale), subscaled(-minimums, 16, minimum)
    return QuantizedWeight(Code.UINT2, as_rows(unpack(codes, 2, 32)), *factors)


def _q3_k(blocks: Bytes) -> QuantizedWeight:
    high, low, scales_low, scales_high, scale = split(blocks, 32, 64, 8, 4, 2)
    codes = unpack(low, 2, 32) | unpack(high, 1, 32) * 4
    scales = (unpack(scales_low, 4, 8) | unpack(scales_high, 2, 4) * 16) - 32
    return QuantizedWeight(Code.UINT3, as_rows(codes), subscaled(scales, 16, scale), zero=4)


def _q4_k(blocks: Bytes) -> QuantizedWeight:
    factors, codes = split(blocks, 16, 128)
    return QuantizedWeight(Code.UINT4, as_rows(unpack(codes, 4, 32)), *_k_factors(factors))


def _q5_k(blocks: Bytes) -> QuantizedWeight:
    factors, high, low = split(blocks, 16, 32, 128)
    codes = unpack(low, 4, 32) | unpack(high, 1, 32) * 16
    return QuantizedWeight(Code.UINT5, as_rows(codes), *_k_factors(factors))


def _q6_k(blocks: Bytes) -> QuantizedWeight:
    low, high, scales, scale = split(blocks, 128, 64, 16, 2)
    codes = unpack(low, 4, 64) | unpack(high, 2, 32) * 16
    return QuantizedWeight(Code.UINT6, as_rows(codes), subscaled(scales, 16, scale), zero=32)


def _iq4_nl(blocks: Bytes) -> QuantizedWeight:
    return replace(_q4_0(blocks), code=Code.IQ4, zero=0)


def _iq4_xs(blocks: Bytes) -> QuantizedWeight:
    scale, high, low, codes = split(blocks, 2, 2, 4, 128)
    scales = (unpack(low, 4, 1) | unpack(high, 2, 1) * 16) - 32
    return QuantizedWeight(Code.IQ4, as_rows(unpack(codes, 4, 16)), subscaled(scales, 32, scale))


def _q1_0(blocks: Bytes) -> QuantizedWeight:
    scale, signs = split(blocks, 2, 16)
    return QuantizedWeight(Code.SIGN, as_rows(unpack(signs, 1, 1)), (factor(scale, 128),))


def _q2_0(blocks: Bytes) -> QuantizedWeight:
    scale, codes = split(blocks, 2, 16)
    return QuantizedWeight(Code.UINT2, as_rows(unpack(codes, 2, 1)), (factor(scale, 64),), zero=1)


def _tq1_0(blocks: Bytes) -> QuantizedWeight:
    """A byte is a fraction of 256, whose first digits in base 3 are codes."""
    *fields, scale = split(blocks, 32, 16, 4, 2)
    fractions = np.concatenate(
        [
            field * np.uint8(3**digit)
            for field, digits in zip(fields, (5, 5, 4), strict=True)
            for digit in range(digits)
        ],
        axis=-1,
    )
    codes = (fractions > 256 // 3).view(np.uint8) + (fractions > 512 // 3)
    return QuantizedWeight(Code.UINT2, as_rows(codes), (factor(scale, 256),), zero=1)


def _tq2_0(blocks: Bytes) -> QuantizedWeight:
    codes, scale = split(blocks, 64, 2)
    return QuantizedWeight(Code.UINT2, as_rows(unpack(codes, 2, 32)), (factor(scale, 256),), zero=1)


def _mxfp4(blocks: Bytes) -> QuantizedWeight:
    exponent, codes = split(blocks, 1, 16)
    scale = factor(exponent, 32, torch.float8_e8m0fnu)
    return QuantizedWeight(Code.E2M1, as_rows(unpack(codes, 4, 16)), (scale,))


_DECODERS: dict[Kind, Callable[[Bytes], QuantizedWeight]] = {
    Type.Q8_0: _q8_0,
    Type.Q4_0: _q4_0,
    Type.Q4_1: _q4_1,
    Type.Q5_0: _q5_0,
    Type.Q5_1: _q5_1,
    Type.Q1_0: _q1_0,
    NewerType.Q2_0: _q2_0,
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.IQ1_S: grids.iq1_s,
    Type.IQ1_M: grids.iq1_m,
    Type.IQ2_XXS: grids.iq2_xxs,
    Type.IQ2_XS: grids.iq2_xs,
    Type.IQ2_S: grids.iq2_s,
    Type.IQ3_XXS: grids.iq3_xxs,
    Type.IQ3_S: grids.iq3_s,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ4_XS: _iq4_xs,
    Type.TQ1_0: _tq1_0,
    Type.TQ2_0: _tq2_0,
    Type.MXFP4: _mxfp4,
}
