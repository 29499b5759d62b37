"""Times each of a model's matmuls beside torch's, which on a GPU is cuBLAS."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from benchmarks.gpu.baselines import activation_type, kernel_seconds, matrix_shapes
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.kernels import select_ops
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from draftwire_engine.quantization.online import quantize_to_int4

ROWS = (1, 16, 64, 256, 2048)
_TURNS = 9


@dataclass(frozen=True)
class Matmul:
    matrix: str
    outputs: int
    inputs: int
    rows: int
    ours_us: float  # For gate_up it includes the activation, which cuBLAS's does not.
    cublas_us: float
    ours_over_cublas: float
    weights_gb_per_second: float
    int4_us: float
    int4_gb_per_second: float  # It nears the dense figure where memory is the limit.


def measure(folder: str, device: torch.device) -> Iterator[Matmul]:
    """Times the matmuls of the model's first layer, and of its output layer."""
    config = read_family(open_checkpoint(folder)).config
    ops = select_ops(EngineOptions(), device, config.dtype)
    special: dict[str, Callable[..., object]] = {
        "gate_up": partial(ops.gated_linear, activation=config.activation),
        "lm_head": ops.linear,
    }
    dtype = activation_type(config, device)
    for name, (outputs, inputs) in matrix_shapes(config).items():
        multiply = special.get(name, ops.narrow_linear)
        weight = (torch.randn(outputs, inputs, device=device) * inputs**-0.5).to(dtype)
        int4 = quantize_to_int4(weight)
        packed = [ops.pack([each]) for each in (weight, int4)]
        for rows in ROWS:
            x = torch.randn(rows, inputs, dtype=dtype, device=device)
            contenders: list[Callable[[], object]] = [partial(multiply, x, each) for each in packed]
            contenders.append(partial(functional.linear, x, weight))
            turns = [[kernel_seconds(f, device) for f in contenders] for _ in range(1 + _TURNS)]
            # The first turn compiles and tunes.
            ours, quantized, theirs = map(statistics.median, zip(*turns[1:], strict=True))
            figures = ours * 1e6, theirs * 1e6, ours / theirs, weight.nbytes / ours / 1e9
            at_4_bits = quantized * 1e6, int4.nbytes / quantized / 1e9
            yield Matmul(name, outputs, inputs, rows, *figures, *at_4_bits)
