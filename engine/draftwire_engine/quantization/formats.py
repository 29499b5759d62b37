"""Which format a checkpoint is in, and which of its tensors no format needs."""

import re
from collections.abc import Callable
from typing import Any

from draftwire_engine.quantization.awq import read_awq
from draftwire_engine.quantization.compressed_tensors import read_compressed_tensors
from draftwire_engine.quantization.fp8 import read_fp8
from draftwire_engine.quantization.gptq import read_gptq, with_missing_settings
from draftwire_engine.quantization.modelopt import read_modelopt
from draftwire_engine.quantization.mxfp4 import read_mxfp4
from draftwire_engine.quantization.scheme import Quantization, one_of
from draftwire_engine.quantization.settings import check_other_settings

_READERS: dict[str, Callable[[dict[str, Any]], Quantization]] = {
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fbgemm_fp8": read_fp8,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "modelopt": read_modelopt,
    "mxfp4": read_mxfp4,
}
# These tensors give a shape that the config has, or quantize activations and KV, which we do not.
UNNEEDED = re.compile(
    r"[._]((input|output|activation|[qkv]|kv|prob)_(scale|zero_point)"
    r"|input_global_scale|input_scale_ub|weight_shape)$|\.[kv]_proj\.[kv]_bias$"
)
# Some tools write these where they mean none.
UNNEEDED_IF_ZERO = re.compile(r"\.(bias|weight_zero_point)$")
_PARTS = re.compile(
    r"\.(qweight|qzeros|scales|g_idx|weight_(packed|scale\w*|global_scale|zero_point|g_idx))$"
)


def read_quantization(
    fields: dict[str, Any], fields_of: Callable[[str], dict[str, Any]]
) -> Quantization | None:
    """Reads the format from config.json, and from the files that some tools write beside it."""
    config = (
        fields.get("quantization_config")
        or (fields.get("text_config") or {}).get("quantization_config")
        or fields.get("compression_config")
        or {}
    )
    if (own := fields_of("hf_quant_config.json")) or "quant_algo" in config:
        return _read("modelopt", own or config)
    if not config:
        return None
    method = str(config.get("quant_method", "unnamed")).lower()
    if method == "gptq":  # GPTQModel reads this file, so config.json may lack some of its keys.
        config = with_missing_settings(config, fields_of("quantize_config.json"))
    return _read(one_of("the method", method, *_READERS), config)


def _read(method: str, config: dict[str, Any]) -> Quantization:
    if method == "modelopt":
        config = config.get("quantization", config)
    check_other_settings(config)
    return _READERS[method](config)


def packed_names(name: str) -> list[str]:
    """Returns the other names that a matrix's codes may be stored under."""
    return [f"{name}_packed", f"{name}_blocks", f"{name.removesuffix('.weight')}.qweight"]


def matrix_name(name: str) -> str:
    """Returns the name that a quantized tensor's matrix would have if it were unquantized."""
    return _PARTS.sub(".weight", name)
