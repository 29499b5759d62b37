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
    dynamic_targets,
    one_of,
)
from draftwire_engine.quantization.stored import FLOATS, StoredMatrix, covering, unpack
from draftwire_engine.quantization.weight import QuantizedWeight

_LAYOUT_KEYS = ("checkpoint_format", "format", "version")
_LAYOUTS = ("gptq", "gptq_v2")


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
        """Reads the zero points of all outputs, so that every rank decides alike."""
        bits, outputs = self.code.bits, matrix.outputs
        words, _ = covering(outputs, 32 // bits)
        packed = matrix.read(f"{matrix.module}.qzeros", groups, words.whole, "int32")
        stored = unpack(packed, bits)[:, : outputs.whole]
        if self.symmetric and (stored == (first := int(stored[0, 0]))).all():
            # The zero point is then the middle code. Some files have it in the form of one
            # version and the label of the other (vllm#38966).
            if first not in (middle(self.code) - 1, middle(self.code)):
                raise ValueError(f"its quantization has sym, but zero points stored as {first}")
            return None
        if self.is_v1:  # GPTQModel subtracts from whole words, so a zero borrows from the next.
            stored = unpack(packed + (0x11111111 if bits == 4 else 0x01010101), bits)
        return stored[:, outputs.start : outputs.stop].T


def with_missing_settings(config: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    """Fills the keys that `config` lacks from `others`."""
    if _layouts(config):
        others = {key: value for key, value in others.items() if key not in _LAYOUT_KEYS}
    return others | config


def _layouts(config: dict[str, Any]) -> set[str]:
    """Returns the format's names, under any of the keys that tools have used for it."""
    names = {key: str(config[key]).lower() for key in _LAYOUT_KEYS if config.get(key)}
    # A `version` may also be that of a tool.
    return {name for key, name in names.items() if key != "version" or name in _LAYOUTS}


def _scheme(config: dict[str, Any]) -> Scheme:
    layouts = {"marlin"} if config.get("is_marlin_format") else _layouts(config)
    for each in layouts:
        one_of("the GPTQ format", each, *_LAYOUTS)
    symmetric = config.get("sym", True)
    if len(layouts) > 1 and not symmetric:  # transformers would take one, and GPTQModel the other.
        raise ValueError(
            "its quantization names both the formats gptq and gptq_v2; "
            "--hf-overrides can set format and checkpoint_format to the right one"
        )
    one_of("pack_dtype", config.get("pack_dtype"), None, "int32")
    group = config.get("group_size", 128)
    return _Gptq(
        integer_code(config.get("bits")),
        0 if group == -1 else group,
        torch.float16,
        symmetric=symmetric,
        act_order=bool(config.get("desc_act") and not config.get("static_groups") and group != -1),
        is_v1="gptq_v2" not in layouts,
    )


def read_gptq(config: dict[str, Any]) -> Quantization:
    targets, skipped = dynamic_targets(config, _scheme)
    if config.get("lm_head"):
        targets.append((Modules(patterns=[OUTPUT]), _scheme(config)))
    targets.append((LINEAR_LAYERS, _scheme(config)))
    return Quantization("gptq", targets, Modules(patterns=skipped))
