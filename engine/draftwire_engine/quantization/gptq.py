"""The layout of AutoGPTQ and GPTQModel: [inputs, outputs], with a run of inputs in each int32."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftwire_engine.quantization.integers import (
    integer_code,
    integer_weight,
    middle,
    read_act_order,
)
from draftwire_engine.quantization.scheme import (
    LINEAR_LAYERS,
    OUTPUT,
    Modules,
    Quantization,
    Scheme,
    one_of,
)
from draftwire_engine.quantization.stored import StoredMatrix, covering, unpack
from draftwire_engine.quantization.weight import QuantizedWeight
from draftwire_engine.weight_files import FLOATS


@dataclass(frozen=True)
class _Gptq(Scheme):
    act_order: bool = False
    is_v1: bool = True  # Its zero points are stored less one.

    def holds(self, matrix: StoredMatrix) -> bool:
        return bool(matrix.dtype_of(f"{matrix.module}.qweight"))

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        module, bits, groups = matrix.module, self.code.bits, matrix.group_count(self.group)
        words, wanted = covering(matrix.inputs, 32 // bits)
        packed = matrix.read(f"{module}.qweight", words, matrix.outputs, "int32")
        codes = unpack(packed.T, bits)[:, wanted].contiguous()
        scales = matrix.read(f"{module}.scales", groups, matrix.outputs, *FLOATS).T
        group_of = read_act_order(matrix, f"{module}.g_idx", self.group, self.act_order)
        zeros = self._zero_points(matrix, groups)
        return integer_weight(matrix, self.code, codes, self.group, scales, zeros, group_of)

    def _zero_points(self, matrix: StoredMatrix, groups: int) -> Tensor | None:
        bits = self.code.bits
        words, wanted = covering(matrix.outputs, 32 // bits)
        packed = matrix.read(f"{matrix.module}.qzeros", groups, words, "int32")
        if self.is_v1:  # GPTQModel subtracts from whole words, so a zero borrows from the next.
            packed = packed + (0x11111111 if bits == 4 else 0x01010101)
        zeros = unpack(packed, bits)[:, wanted].T
        return None if self.symmetric and (zeros == middle(self.code)).all() else zeros


def _scheme(config: dict[str, Any]) -> Scheme:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    layout = "marlin" if config.get("is_marlin_format") else str(layout).lower()
    one_of("pack_dtype", config.get("pack_dtype"), None, "int32")
    group = config.get("group_size", 128)
    return _Gptq(
        integer_code(config.get("bits")),
        0 if group == -1 else group,
        torch.float16,
        symmetric=config.get("sym", True),
        act_order=bool(config.get("desc_act") and not config.get("static_groups") and group != -1),
        is_v1=one_of("the GPTQ format", layout, "gptq", "gptq_v2") == "gptq",
    )


def read_gptq(config: dict[str, Any]) -> Quantization:
    targets, skipped = [], []
    # GPTQModel's overrides: a regex after "-:" skips modules, and any other changes their settings.
    for pattern, changes in (config.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            skipped.append(pattern[2:])
        else:
            modules = Modules(patterns=[pattern.removeprefix("+:")])
            targets.append((modules, _scheme(config | changes)))
    if config.get("lm_head"):
        targets.append((Modules(patterns=[OUTPUT]), _scheme(config)))
    targets.append((LINEAR_LAYERS, _scheme(config)))
    return Quantization("gptq", targets, Modules(patterns=skipped))
