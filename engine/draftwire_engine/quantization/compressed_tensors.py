"""The formats of compressed-tensors, which llm-compressor writes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftwire_engine.quantization.fp4 import Fp4, nvfp4
from draftwire_engine.quantization.fp8 import Fp8, block_shape
from draftwire_engine.quantization.integers import (
    integer_code,
    integer_weight,
    middle,
    read_act_order,
)
from draftwire_engine.quantization.scheme import (
    EMBEDDING,
    LINEAR_LAYERS,
    Modules,
    Quantization,
    Scheme,
    one_of,
)
from draftwire_engine.quantization.stored import StoredMatrix, covering, unpack
from draftwire_engine.quantization.weight import QuantizedWeight

_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)
_ARGUMENTS = {
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder"),
    *("sub_block_structure", "dynamic", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}
_CLASSES = {"Embedding": Modules(patterns=[EMBEDDING]), "Linear": LINEAR_LAYERS}


@dataclass(frozen=True)
class Integers(Scheme):
    """Signed codes: one in each int8 of `weight`, or several in each int32 of `weight_packed`."""

    block_rows: int = 1
    act_order: bool = False

    def holds(self, matrix: StoredMatrix) -> bool:
        name = matrix.name
        return matrix.dtype_of(name) == "int8" or matrix.dtype_of(f"{name}_packed") == "int32"

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        name = matrix.name
        if matrix.dtype_of(name):
            codes = matrix.codes(name, 8, "int8").add_(middle(self.code))
            if int(codes.max()) >> self.code.bits:
                raise ValueError(f"it has codes of more than {self.code.bits} bits")
        else:
            codes = matrix.codes(f"{name}_packed", self.code.bits, "int32")
        scales = matrix.scales(f"{name}_scale", self.group, self.block_rows)
        group_of = read_act_order(matrix, f"{name}_g_idx", self.group, self.act_order)
        zeros = None if self.symmetric else self._zero_points(matrix)
        return integer_weight(matrix, self.code, codes, self.group, scales, zeros, group_of)

    def _zero_points(self, matrix: StoredMatrix) -> Tensor:
        name = f"{matrix.name}_zero_point"
        if matrix.dtype_of(name) != "int32":
            signed = matrix.grid(name, self.group, self.block_rows, ["int8"])
            return signed.short() + middle(self.code)
        words, wanted = covering(matrix.outputs, 32 // self.code.bits)
        packed = matrix.read(name, words, matrix.group_count(self.group), "int32")
        return unpack(packed.T, self.code.bits)[:, wanted].T


def _scheme(weights: dict[str, Any]) -> Scheme:
    for name in sorted(weights.keys() - _ARGUMENTS):  # compressed-tensors refuses these too.
        if weights[name]:
            raise ValueError(f"its quantization uses {name}, which draftwire does not support")
    size = weights.get("group_size")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    one_of("the strategy", strategy, "tensor", "channel", "group", "tensor_group", "block")
    one_of("dynamic weights", weights.get("dynamic"), None, False)
    one_of("sub_block_structure", weights.get("sub_block_structure") or "none", "none")
    rows, group = 1, weights["group_size"] if "group" in strategy else 0
    if strategy == "block":
        rows, group = block_shape(weights.get("block_structure"))
    bits, symmetric = weights.get("num_bits", 8), weights.get("symmetric", True)
    # Scales have the model's own type, which is nearly always this one.
    dtype = torch.bfloat16
    if one_of("the type", weights.get("type", "int"), "int", "float") == "int":
        act_order = weights.get("actorder") in (True, "group", "dynamic")
        return Integers(
            integer_code(bits), group, dtype, symmetric, block_rows=rows, act_order=act_order
        )
    one_of("symmetric floats", symmetric, True)
    if one_of("bits", bits, 4, 8) == 8:
        if weights.get("scale_dtype") == "torch.uint8":
            dtype = torch.float8_e8m0fnu
        return Fp8(group=group, scale_dtype=dtype, block_rows=rows)
    is_nvfp4 = one_of("FP4 groups of", group, 16, 32) == 16
    return nvfp4("_packed") if is_nvfp4 else Fp4(suffix="_packed")


def _regexes(entries: list[str]) -> list[str]:
    return [each.removeprefix("re:") for each in entries if each.startswith("re:")]


def read_compressed_tensors(config: dict[str, Any]) -> Quantization:
    sparsity = config.get("sparsity_config") or {}
    one_of("the sparse format", sparsity.get("format"), None, "dense")
    schemes: dict[str, Scheme] = {}  # Of two groups with the same target, the later counts.
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise ValueError(f"its quantization names the preset {name} without its settings")
        if group.get("weights"):
            one_of("the format", group.get("format") or config.get("format"), *_FORMATS)
            schemes |= dict.fromkeys(group["targets"], _scheme(group["weights"]))
    # A module's name counts first, then the regexes in alphabetical order, and then its class.
    targets = [
        (Modules(name for name in schemes if schemes[name] == scheme), scheme)
        for scheme in dict.fromkeys(schemes.values())
    ]
    targets += [(Modules(patterns=[x]), schemes[f"re:{x}"]) for x in _regexes(sorted(schemes))]
    targets += [(modules, schemes[name]) for name, modules in _CLASSES.items() if name in schemes]
    ignored = config.get("ignore") or []
    return Quantization("compressed-tensors", targets, Modules(ignored, _regexes(ignored)))
