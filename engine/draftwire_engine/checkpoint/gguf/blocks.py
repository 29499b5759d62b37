"""Reads ggml's block types into the one packed form. ggml-common.h defines their layouts."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray
from torch import Tensor

from draftwire_engine.quantization.weight import Code, Factor, QuantizedWeight, Weight

Bytes = NDArray[np.uint8]
Type = GGMLQuantizationType

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


def decode(kind: Type, rows: Bytes) -> Weight:
    """`rows` is [outputs, bytes]."""
    if kind in FLOATS:
        return torch.from_numpy(rows).view(FLOATS[kind])
    return _DECODERS[kind](rows.reshape(len(rows), -1, GGML_QUANT_SIZES[kind][1]))


def empty(kind: Type, outputs: int, inputs: int, device: str) -> QuantizedWeight:
    """Has the form that `decode` gives."""

    def sized(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
        return tuple(
            Factor(torch.empty(outputs, inputs // group, dtype=values.dtype, device=device), group)
            for values, group in factors
        )

    block = _one_block(kind)
    codes = torch.empty(outputs, inputs, dtype=torch.uint8, device=device)
    return replace(block, codes=codes, scales=sized(block.scales), offsets=sized(block.offsets))


@cache
def _one_block(kind: Type) -> QuantizedWeight:
    return _DECODERS[kind](np.zeros((1, 1, GGML_QUANT_SIZES[kind][1]), np.uint8))


def _fields(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """Splits [outputs, blocks, bytes] into the fields of a block."""
    return np.split(blocks, np.cumsum(sizes[:-1]), axis=-1)


def _unpack(field: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` bytes hold `run` values in their lowest bits, the next `run` above those, and so
    on. Returns [outputs, values]."""
    # Eight bytes at a time, which is several times as quick.
    word = np.dtype(np.uint64 if run % 8 == 0 else np.uint8)
    mask = int.from_bytes(bytes([(1 << bits) - 1]) * word.itemsize)
    packed = np.ascontiguousarray(field).reshape(-1, run)
    words, whole_run = packed.view(word), np.dtype((np.void, run))
    parts = [((words >> shift) & mask).view(whole_run) for shift in range(0, 8, bits)]
    return np.concatenate(parts, axis=1).view(np.uint8).reshape(len(field), -1)


def _rows(values: Bytes) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values).reshape(len(values), -1))


def _factor(field: Bytes, group: int, dtype: torch.dtype = torch.float16) -> Factor:
    return Factor(_rows(field).view(dtype), group)


def _five_bits(low: Bytes, high: Bytes) -> Tensor:
    fifth = np.unpackbits(high, axis=-1, bitorder="little").reshape(len(high), -1)
    return _rows(_unpack(low, 4, 16) | fifth * 16)


def _q4_0(blocks: Bytes) -> QuantizedWeight:
    scale, codes = _fields(blocks, 2, 16)
    return QuantizedWeight(Code.UINT4, _rows(_unpack(codes, 4, 16)), (_factor(scale, 32),), zero=8)


def _q4_1(blocks: Bytes) -> QuantizedWeight:
    scale, offset, codes = _fields(blocks, 2, 2, 16)
    return QuantizedWeight(
        Code.UINT4, _rows(_unpack(codes, 4, 16)), (_factor(scale, 32),), (_factor(offset, 32),)
    )


def _q5_0(blocks: Bytes) -> QuantizedWeight:
    scale, high, low = _fields(blocks, 2, 4, 16)
    return QuantizedWeight(Code.UINT5, _five_bits(low, high), (_factor(scale, 32),), zero=16)


def _q5_1(blocks: Bytes) -> QuantizedWeight:
    scale, offset, high, low = _fields(blocks, 2, 2, 4, 16)
    return QuantizedWeight(
        Code.UINT5, _five_bits(low, high), (_factor(scale, 32),), (_factor(offset, 32),)
    )


def _q8_0(blocks: Bytes) -> QuantizedWeight:
    scale, signed = _fields(blocks, 2, 32)
    return QuantizedWeight(
        Code.UINT8, _rows(np.bitwise_xor(signed, 128)), (_factor(scale, 32),), zero=128
    )


def _k_factors(field: Bytes) -> tuple[tuple[Factor, ...], tuple[Factor, ...]]:
    """Eight scales and eight minimums of 6 bits. The last four of each have their top two bits
    above the first four."""
    scale, minimum, scales, minimums, rest = _fields(field, 2, 2, 4, 4, 4)
    scales = np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], axis=-1)
    minimums = np.concatenate([minimums & 63, rest >> 4 | minimums >> 6 << 4], axis=-1)
    return (
        (_factor(scales, 32, torch.int8), _factor(scale, 256)),
        (_factor(-minimums, 32, torch.int8), _factor(minimum, 256)),
    )


def _q4_k(blocks: Bytes) -> QuantizedWeight:
    factors, codes = _fields(blocks, 16, 128)
    return QuantizedWeight(Code.UINT4, _rows(_unpack(codes, 4, 32)), *_k_factors(factors))


def _q5_k(blocks: Bytes) -> QuantizedWeight:
    factors, high, low = _fields(blocks, 16, 32, 128)
    codes = _unpack(low, 4, 32) | _unpack(high, 1, 32) * 16
    return QuantizedWeight(Code.UINT5, _rows(codes), *_k_factors(factors))


def _q6_k(blocks: Bytes) -> QuantizedWeight:
    low, high, scales, scale = _fields(blocks, 128, 64, 16, 2)
    codes = _unpack(low, 4, 64) | _unpack(high, 2, 32) * 16
    factors = _factor(scales, 16, torch.int8), _factor(scale, 256)
    return QuantizedWeight(Code.UINT6, _rows(codes), factors, zero=32)


def _mxfp4(blocks: Bytes) -> QuantizedWeight:
    exponent, codes = _fields(blocks, 1, 16)
    scale = _factor(exponent, 32, torch.float8_e8m0fnu)
    return QuantizedWeight(Code.E2M1, _rows(_unpack(codes, 4, 16)), (scale,))


_DECODERS: dict[Type, Callable[[Bytes], QuantizedWeight]] = {
    Type.Q8_0: _q8_0,
    Type.Q4_0: _q4_0,
    Type.Q4_1: _q4_1,
    Type.Q5_0: _q5_0,
    Type.Q5_1: _q5_1,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.MXFP4: _mxfp4,
}
TYPES = (*FLOATS, *_DECODERS)
