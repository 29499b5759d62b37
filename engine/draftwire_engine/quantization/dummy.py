"""Stand-ins for a checkpoint's matrices, made from its config alone."""

import torch
from torch import Tensor

from draftwire_engine.parallel.shards import Extent, length
from draftwire_engine.quantization.integers import middle
from draftwire_engine.quantization.scheme import Quantization, Scheme
from draftwire_engine.quantization.stored import MatrixPart
from draftwire_engine.quantization.weight import Code, Factor, QuantizedWeight, Weight

# Each code keeps these bits of a random byte, and then has this largest value. FP8's exponent has
# its top bit set and the next clear, so it is never NaN.
_MASKS = {
    Code.UINT4: (0x0F, 8),
    Code.UINT8: (0xFF, 128),
    Code.E2M1: (0x0F, 6),
    Code.E4M3: (0x9F, 30),
}


def random_weight(
    scheme: Scheme, part: MatrixPart, bound: float, generator: torch.Generator
) -> QuantizedWeight:
    """Its values are up to about `bound` in size."""
    outputs, inputs, (mask, largest) = part.outputs, part.inputs, _MASKS[scheme.code]
    words = torch.empty(
        outputs.whole, -(-inputs.whole // 8), dtype=torch.int64, device=generator.device
    )
    whole = words.random_(-(2**63), None, generator=generator).view(torch.uint8)
    codes = whole[outputs.start : outputs.stop, inputs.start : inputs.stop] & mask
    if scheme.code is Code.E4M3:
        codes |= 0x40
    return _with_scales(scheme, part, codes, bound / largest)


def placeholder(
    quantization: Quantization | None, name: str, shape: tuple[Extent, ...], dtype: torch.dtype
) -> Weight:
    """Makes a weight on the meta device, which has sizes and no values."""
    part = MatrixPart(name, shape)
    size = length(part.outputs), length(part.inputs)
    if quantization and (scheme := quantization.expected(part.module)):
        return _with_scales(scheme, part, torch.empty(size, dtype=torch.uint8, device="meta"), 1)
    return torch.empty(size, dtype=dtype, device="meta")


def _with_scales(scheme: Scheme, part: MatrixPart, codes: Tensor, scale: float) -> QuantizedWeight:
    def filled(value: float, group: int, dtype: torch.dtype) -> Factor:
        columns, size = part.groups(group)
        shape = len(codes), len(columns)
        return Factor(torch.full(shape, value, dtype=dtype, device=codes.device), size)

    code, group, dtype = scheme.code, scheme.group, scheme.scale_dtype
    if scheme.has_global_scale:
        both = filled(1, group, dtype), filled(scale, 0, torch.float32)
        return QuantizedWeight(code, codes, both)
    offsets = (
        () if scheme.symmetric else (filled(-scale, group, dtype), filled(0, group, torch.int8))
    )
    zero = middle(code) if code in (Code.UINT4, Code.UINT8) else 0
    scales = (filled(scale, group, dtype),)
    return QuantizedWeight(code, codes, scales, offsets, zero, has_zero_points=bool(offsets))
