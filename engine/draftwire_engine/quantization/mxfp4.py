"""gpt-oss's stacks of MXFP4 experts."""

from dataclasses import dataclass
from typing import Any

import torch

from draftwire_engine.quantization.fp4 import Fp4
from draftwire_engine.quantization.scheme import Modules, Quantization
from draftwire_engine.quantization.stored import StoredMatrix, covering, unpack
from draftwire_engine.quantization.weight import QuantizedWeight


@dataclass(frozen=True)
class _Blocks(Fp4):
    suffix: str = "_blocks"

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        read, rows = matrix.tensors.read, (*matrix.expert, matrix.outputs)
        groups, wanted = covering(matrix.inputs, self.group)
        blocks = read(matrix.name + self.suffix, (*rows, groups, self.group // 2), ["uint8"])
        scales = read(f"{matrix.name}_scales", (*rows, groups.whole), ["uint8"]).flatten(0, -2)
        factor = matrix.factor(scales.view(torch.float8_e8m0fnu), self.group)
        codes = unpack(blocks.flatten(0, -3), 4)[:, wanted].contiguous()
        return QuantizedWeight(self.code, codes, (factor,))


def read_mxfp4(config: dict[str, Any]) -> Quantization:
    ignored = Modules.not_converted(config.get("modules_to_not_convert"))
    return Quantization("mxfp4", [(Modules(patterns=[r".*\.experts\."]), _Blocks())], ignored)
