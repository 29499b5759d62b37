"""Random weights in each layout that a published format has, and in a few awkward ones."""

import torch

from draftwire_engine.quantization.weight import Code, Factor, QuantizedWeight

_F16, _BF16, _F32, _I8 = torch.float16, torch.bfloat16, torch.float32, torch.int8
_ROW = 1 << 20
# The code, its zero, and the type and group of each factor of the scale and of the offset.
FORMATS = {
    "fp8 by block": (Code.E4M3, 0, [(_F32, 128)], []),
    "fp8 by output": (Code.E4M3, 0, [(_BF16, _ROW)], []),
    "int8": (Code.UINT8, 128, [(_F32, 64)], []),
    "q4_0": (Code.UINT4, 8, [(_F16, 32)], []),
    "q4_1": (Code.UINT4, 0, [(_F16, 32)], [(_F16, 32)]),
    "q8_0": (Code.UINT8, 128, [(_F16, 32)], []),
    "q4_k": (Code.UINT4, 0, [(_I8, 32), (_F16, 256)], [(_I8, 32), (_F16, 256)]),
    "q5_k": (Code.UINT5, 0, [(_I8, 32), (_F16, 256)], [(_I8, 32), (_F16, 256)]),
    "q6_k": (Code.UINT6, 32, [(_I8, 16), (_F16, 256)], []),
    "q2_k": (Code.UINT2, 0, [(_I8, 16), (_F16, 256)], [(_I8, 16), (_F16, 256)]),
    "q3_k": (Code.UINT3, 4, [(_I8, 16), (_F16, 256)], []),
    "q1_0": (Code.SIGN, 0, [(_F16, 128)], []),
    "iq2_xxs": (Code.IQ2, 0, [(_I8, 32), (_F16, 256)], []),
    "iq4_xs": (Code.IQ4, 0, [(_I8, 32), (_F16, 256)], []),
    "awq": (Code.UINT4, 8, [(_F16, 128)], [(_F16, 128), (_I8, 128)]),
    "act-order": (Code.UINT4, 8, [(_F16, 64)], []),
    "mxfp4": (Code.E2M1, 0, [(torch.float8_e8m0fnu, 32)], []),
    "nvfp4": (Code.E2M1, 0, [(torch.float8_e4m3fn, 16), (_F32, _ROW)], []),
    "groups across blocks": (Code.UINT6, 32, [(_F32, 96)], [(_F32, 192)]),
}


def random_weight(name, outputs, inputs, dtype=_F16):
    """`name` is a key of FORMATS, or "dense"."""
    if name == "dense":
        return (torch.randn(outputs, inputs) / 8).to(dtype)
    code, zero, scales, offsets = FORMATS[name]
    order = None
    if name == "act-order":
        order = (torch.randperm(inputs + 16) - 16).clamp(min=-1)
        inputs += 16
    codes = torch.randint(1 << code.bits, (outputs, inputs), dtype=torch.uint8)
    if code is Code.E4M3:
        codes[codes & 0x7F == 0x7F] = 0  # NaN.

    def factors(kinds, size):
        made = []
        for kind, group in kinds:
            values = torch.rand(outputs, -(-inputs // group)) + 0.5
            made.append(Factor((values * size if kind != _I8 else values * 8 - 7).to(kind), group))
        return tuple(made)

    size = 1 / max(code.table) if code.table else 2.0**-code.bits
    scales, offsets = factors(scales, size), factors(offsets, 0.1)
    if name == "awq":
        offsets = scales[0]._replace(values=-scales[0].values), offsets[1]
    return QuantizedWeight(code, codes, scales, offsets, zero, order, name == "awq")
