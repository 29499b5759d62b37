"""FP4 weights, two in a byte, with NVFP4's scales or MXFP4's."""

from dataclasses import dataclass

import torch

from draftwire_engine.quantization.scheme import Scheme
from draftwire_engine.quantization.stored import StoredMatrix
from draftwire_engine.quantization.weight import Code, QuantizedWeight


@dataclass(frozen=True)
class Fp4(Scheme):
    """The defaults are MXFP4's."""

    code: Code = Code.E2M1
    group: int = 32
    scale_dtype: torch.dtype = torch.float8_e8m0fnu
    suffix: str = ""  # The name of the codes' tensor ends in this.

    def holds(self, matrix: StoredMatrix) -> bool:
        return matrix.dtype_of(matrix.name + self.suffix) == "uint8"

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        scales = matrix.grid(f"{matrix.name}_scale", self.group, 1, self._stored_scale_types)
        factors = [matrix.factor(scales.view(self.scale_dtype), self.group)]
        if self.has_global_scale:
            factors.append(matrix.factor(self._global_scale(matrix), 0))
        codes = matrix.codes(matrix.name + self.suffix, 4, "uint8")
        return QuantizedWeight(self.code, codes, tuple(factors))

    @property
    def _stored_scale_types(self) -> tuple[str, ...]:
        return str(self.scale_dtype).removeprefix("torch."), "uint8"

    def _global_scale(self, matrix: StoredMatrix) -> torch.Tensor:
        # compressed-tensors divides by its scale, and ModelOpt multiplies.
        if matrix.dtype_of(divisor := f"{matrix.name}_global_scale"):
            return matrix.scales(divisor, 0).float().reciprocal()
        return matrix.scales(f"{matrix.name}_scale_2", 0)


def nvfp4(suffix: str = "") -> Fp4:
    return Fp4(group=16, scale_dtype=torch.float8_e4m3fn, has_global_scale=True, suffix=suffix)
