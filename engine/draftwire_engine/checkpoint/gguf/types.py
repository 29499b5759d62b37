"""The ggml types that draftwire reads. It imports no torch, so a header can be read without."""

from enum import IntEnum
from typing import TypeAlias

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

Type = GGMLQuantizationType


class NewerType(IntEnum):
    """llama-quantize writes these, but gguf 0.19 does not list them."""

    Q2_0 = 42


Kind: TypeAlias = Type | NewerType

# A block's weights and bytes.
SIZES: dict[int, tuple[int, int]] = {NewerType.Q2_0: (64, 18)}
SIZES.update(GGML_QUANT_SIZES.items())
TYPES: tuple[Kind, ...] = (
    *(Type.F32, Type.F16, Type.BF16),
    *(Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q1_0),
    *(NewerType.Q2_0, Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K),
    *(Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS),
    *(Type.IQ3_S, Type.IQ4_NL, Type.IQ4_XS, Type.TQ1_0, Type.TQ2_0, Type.MXFP4),
)
