"""Quantizes a matrix as it is loaded, for `--quantization`."""

import torch
from torch import Tensor
from torch.nn import functional

from draftwire_engine.quantization.weight import Code, Factor, QuantizedWeight

_INT8_GROUP = 64
# Weights rounded at a time, so that their f32 copies stay in the CPU's cache.
_CHUNK = 1 << 18


def round_to_int8(weight: Tensor) -> QuantizedWeight:
    outputs, inputs = weight.shape
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    scales = weight.new_empty((outputs, -(-inputs // _INT8_GROUP)), dtype=torch.float32)
    step = max(_CHUNK // inputs, 1)
    for rows in (slice(first, first + step) for first in range(0, outputs, step)):
        padded = functional.pad(weight[rows].float(), (0, -inputs % _INT8_GROUP))
        groups = padded.unflatten(1, (-1, _INT8_GROUP))
        scales[rows] = groups.abs().amax(2).clamp_(min=1e-30) / 127
        codes[rows] = (groups / scales[rows, :, None]).round_().add_(128).flatten(1)[:, :inputs]
    return QuantizedWeight(Code.UINT8, codes, (Factor(scales, _INT8_GROUP),), zero=128)
