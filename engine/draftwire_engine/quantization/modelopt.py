"""The formats that NVIDIA's ModelOpt exports."""

import fnmatch
from collections import defaultdict
from typing import Any

import torch

from draftwire_engine.quantization.fp4 import nvfp4
from draftwire_engine.quantization.fp8 import Fp8
from draftwire_engine.quantization.scheme import (
    LINEAR_LAYERS,
    Modules,
    Quantization,
    Scheme,
    one_of,
)

# Algorithms with the same scheme differ only in their activations.
_SCHEMES = {
    "FP8": Fp8(),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8(),
    "FP8_PB_WO": Fp8(group=128, block_rows=128),
    "MXFP8": Fp8(group=32, scale_dtype=torch.float8_e8m0fnu),
    "NVFP4": nvfp4(),
    "W4A16_NVFP4": nvfp4(),
}


def _scheme(config: dict[str, Any]) -> Scheme:
    algorithm = str(config.get("quant_algo")).upper()  # Some versions write it in lower case.
    scheme = _SCHEMES[one_of("ModelOpt's quant_algo", algorithm, *_SCHEMES)]
    if scheme.group:
        one_of("the group_size", config.get("group_size"), None, scheme.group)
    return scheme


def read_modelopt(config: dict[str, Any]) -> Quantization:
    targets: list[tuple[Modules, Scheme]] = []
    if config.get("quant_algo") == "MIXED_PRECISION":
        if not (layers := config.get("quantized_layers")):
            raise ValueError("its quantization is MIXED_PRECISION, but has no quantized_layers")
        names = defaultdict(list)
        for name, layer in layers.items():
            names[_scheme(layer)].append(name)
        targets = [(Modules(each), scheme) for scheme, each in names.items()]
    elif config.get("quant_algo"):  # Otherwise only its KV cache is quantized.
        targets = [(LINEAR_LAYERS, _scheme(config))]
    ignored = config.get("exclude_modules") or config.get("ignore") or []
    globs = [fnmatch.translate(each) for each in ignored if "*" in each]
    return Quantization("modelopt", targets, Modules(ignored, globs))
