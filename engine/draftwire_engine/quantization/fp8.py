"""FP8 weights, with a scale for the tensor, for each output or for each block."""

from dataclasses import dataclass
from typing import Any

import torch

from draftwire_engine.quantization.scheme import (
    LINEAR_LAYERS,
    Modules,
    Quantization,
    Scheme,
    one_of,
)
from draftwire_engine.quantization.stored import StoredMatrix
from draftwire_engine.quantization.weight import Code, QuantizedWeight


@dataclass(frozen=True)
class Fp8(Scheme):
    code: Code = Code.E4M3
    block_rows: int = 1

    def holds(self, matrix: StoredMatrix) -> bool:
        return matrix.dtype_of(matrix.name) == "float8_e4m3fn"

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        scales = matrix.factor(self._scales(matrix), self.group)
        return QuantizedWeight(self.code, matrix.codes(matrix.name, 8, "float8_e4m3fn"), (scales,))

    def _scales(self, matrix: StoredMatrix) -> torch.Tensor:
        # Despite its name, `weight_scale_inv` multiplies the codes too.
        inverse = f"{matrix.name}_scale_inv"
        name = inverse if matrix.dtype_of(inverse) else f"{matrix.name}_scale"
        return matrix.scales(name, self.group, self.block_rows)


class _DividedFp8(Fp8):
    """In GPTQModel's FP8, `weight_scale_inv` divides the codes."""

    def _scales(self, matrix: StoredMatrix) -> torch.Tensor:
        return super()._scales(matrix).float().reciprocal()


def block_shape(sizes: object) -> tuple[int, int]:
    match sizes:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise ValueError(f"its quantization has blocks of {sizes}, which are not two sizes")


def read_fp8(config: dict[str, Any]) -> Quantization:
    one_of("fmt", config.get("fmt"), None, "e4m3", "float8_e4m3fn")
    scale_format = one_of("scale_fmt", config.get("scale_fmt"), None, "float", "ue8m0")
    rows, group = block_shape(sizes) if (sizes := config.get("weight_block_size")) else (1, 0)
    dtype = torch.float8_e8m0fnu if scale_format == "ue8m0" else torch.float32
    one_of("expert_dtype", config.get("expert_dtype"), None, "fp8")
    divides = one_of(
        "weight_scale_semantics", config.get("weight_scale_semantics"), None, "inverse"
    )
    scheme = (_DividedFp8 if divides else Fp8)(group=group, scale_dtype=dtype, block_rows=rows)
    ignored = config.get("modules_to_not_convert") or config.get("ignored_layers")
    return Quantization(
        config["quant_method"], [(LINEAR_LAYERS, scheme)], Modules.not_converted(ignored)
    )
