"""Quantizes a matrix as it is loaded, for `--quantization`."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from draftwire.errors import StartupError
from draftwire_engine.options import ONLINE_QUANTIZATIONS, QUANT_METHODS, EngineOptions
from draftwire_engine.quantization.integers import middle
from draftwire_engine.quantization.weight import Code, Factor, QuantizedWeight

logger = logging.getLogger(__name__)

# This many weights are quantized at a time. On a CPU, their f32 copies then stay in its cache.
_CPU_CHUNK, _GPU_CHUNK = 1 << 16, 1 << 24
# Each of these codes is tried for a group's largest weight, before it is clamped to -8.
_INT4_PEAKS = (-7.0, -8.0, -8.5)

_Quantizer = Callable[[Tensor], tuple[Tensor, Tensor]]


def choose_online_quantization(
    options: EngineOptions, model: str, method: str | None, for_drafts: str | None
) -> str | None:
    """`method` is the checkpoint's own format, and `for_drafts` is the backend's default."""
    default = for_drafts if options.is_draft and options.dtype == "auto" else None
    if not (asked := options.quantization):
        return default
    if not method and asked in ONLINE_QUANTIZATIONS:
        return asked
    if method in QUANT_METHODS.get(asked, ()):
        return default
    if options.is_draft:  # It is given its target's flag, and need not share its format.
        logger.info("--quantization %s does not apply to the drafter %s", asked, model)
        return default
    if method:
        raise StartupError(
            f"{model} is already quantized ({method}), and runs as it is: "
            f"leave out --quantization {asked}"
        )
    raise StartupError(
        f"--quantization {asked} names a checkpoint's format, but {model} is not quantized; "
        f"{' and '.join(ONLINE_QUANTIZATIONS)} quantize at load"
    )


def quantize_to_int8(weight: Tensor) -> QuantizedWeight:
    return _quantize(weight, Code.UINT8, 64, torch.float32, _int8_groups)


def quantize_to_int4(weight: Tensor) -> QuantizedWeight:
    return _quantize(weight, Code.UINT4, 32, torch.float16, _int4_groups)


def _int8_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(2, keepdim=True).clamp_(min=1e-30) / 127
    return (groups / scales).round_(), scales


def _int4_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Tries a few scales, refits each to its codes by least squares, and keeps the best."""
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    peaks = torch.where(high > -low, high, low)
    units = (groups / peaks).nan_to_num_(0)
    best = scales = torch.zeros_like(peaks)
    for peak in _INT4_PEAKS:
        codes = (units * peak).round_().clamp_(-8, 7)
        products = (codes * units).sum(2, keepdim=True)
        fitted = products / codes.square_().sum(2, keepdim=True)
        is_better = fitted * products > best  # The squared error falls by that much.
        best, scales = best.where(~is_better, fitted * products), scales.where(~is_better, fitted)
    scales = (scales * peaks).half()
    return (groups / scales).nan_to_num_(0).round_().clamp_(-8, 7), scales


def _quantize(
    weight: Tensor, code: Code, group: int, dtype: torch.dtype, quantizer: _Quantizer
) -> QuantizedWeight:
    outputs, inputs = weight.shape
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    scales = weight.new_empty((outputs, -(-inputs // group)), dtype=dtype)
    step = max((_CPU_CHUNK if weight.is_cpu else _GPU_CHUNK) // inputs, 1)
    for first in range(0, 0 if weight.is_meta else outputs, step):
        rows = slice(first, first + step)
        floats = weight[rows].float()
        if inputs % group:
            floats = functional.pad(floats, (0, -inputs % group))
        signed, own = quantizer(floats.unflatten(1, (-1, group)))
        # It goes through int16, since torch converts floats to uint8 one at a time.
        codes[rows] = signed.add_(middle(code)).flatten(1)[:, :inputs].short()
        scales[rows] = own[..., 0]
    return QuantizedWeight(code, codes, (Factor(scales, group),), zero=middle(code))
