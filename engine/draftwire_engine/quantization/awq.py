"""AutoAWQ's GEMM layout: [inputs, outputs], with eight outputs in each int32."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftwire_engine.parallel.shards import Extent
from draftwire_engine.quantization.integers import integer_weight
from draftwire_engine.quantization.scheme import (
    LINEAR_LAYERS,
    Modules,
    Quantization,
    Scheme,
    dynamic_targets,
    one_of,
)
from draftwire_engine.quantization.stored import FLOATS, StoredMatrix, covering, unpack
from draftwire_engine.quantization.weight import Code, QuantizedWeight


@dataclass(frozen=True)
class _Awq(Scheme):
    def holds(self, matrix: StoredMatrix) -> bool:
        return bool(matrix.dtype_of(f"{matrix.module}.qweight"))

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        groups = matrix.group_count(self.group)
        scales = matrix.read(f"{matrix.module}.scales", groups, matrix.outputs, *FLOATS).T
        codes, zeros = _read(matrix, "qweight", matrix.inputs), _read(matrix, "qzeros", groups)
        return integer_weight(matrix, self.code, codes, self.group, scales, zeros)


def _read(matrix: StoredMatrix, name: str, rows: Extent) -> Tensor:
    """[outputs, rows]. A word has its even outputs first, and then its odd ones."""
    words, wanted = covering(matrix.outputs, 8)
    codes = unpack(matrix.read(f"{matrix.module}.{name}", rows, words, "int32"), 4)
    return codes.view(len(codes), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)[wanted].contiguous()


def _scheme(config: dict[str, Any]) -> Scheme:
    one_of("bits", config.get("bits", config.get("w_bit", 4)), 4)
    for layout in filter(None, map(config.get, ("version", "format", "checkpoint_format"))):
        one_of("the AWQ version", str(layout).lower(), "gemm")
    one_of("zero_point", config.get("zero_point", True), True)
    # llm-awq's layout orders a word's codes differently from AutoAWQ's.
    if (backend := str(config.get("backend")).lower()) == "llm-awq":
        one_of("the backend", backend, "autoawq")
    group = config.get("group_size", config.get("q_group_size", 128))
    return _Awq(Code.UINT4, 0 if group == -1 else group, torch.float16, symmetric=False)


def read_awq(config: dict[str, Any]) -> Quantization:
    targets, skipped = dynamic_targets(config, _scheme)
    ignored = Modules.not_converted(config.get("modules_to_not_convert"), skipped)
    return Quantization("awq", [*targets, (LINEAR_LAYERS, _scheme(config))], ignored)
