"""Times each of a model's matmuls beside torch's, which on a GPU is cuBLAS."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.device import cold_seconds
from draftwire_engine.kernels import select_ops
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions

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


def measure(folder: str, device: torch.device) -> Iterator[Matmul]:
    """At the shapes of the model's first layer, and of its output layer."""
    config = read_family(Checkpoint(folder)).config
    ops = select_ops(EngineOptions(), device, config.dtype)
    hidden, layer = config.hidden_size, config.layers[0]
    queries, inner = config.query_heads * layer.kv.head_dim, layer.intermediate_size
    matrices: dict[str, tuple[int, int, Callable[..., object]]] = {
        "qkv": (queries + 2 * layer.kv.heads * layer.kv.head_dim, hidden, ops.narrow_linear),
        "o": (hidden, queries, ops.narrow_linear),
        "gate_up": (2 * inner, hidden, partial(ops.gated_linear, activation=config.activation)),
        "down": (hidden, inner, ops.narrow_linear),
        "lm_head": (config.vocab_size, hidden, ops.linear),
    }
    # The CPU kernels take f32 activations.
    dtype = config.dtype if device.type == "cuda" else torch.float32
    for name, (outputs, inputs, multiply) in matrices.items():
        weight = (torch.randn(outputs, inputs, device=device) * inputs**-0.5).to(dtype)
        packed = ops.pack([weight])
        for rows in ROWS:
            x = torch.randn(rows, inputs, dtype=dtype, device=device)
            contenders = partial(multiply, x, packed), partial(functional.linear, x, weight)
            turns = [[_seconds(each, device) for each in contenders] for _ in range(1 + _TURNS)]
            # The first turn compiles and tunes.
            ours, theirs = map(statistics.median, zip(*turns[1:], strict=True))
            figures = ours * 1e6, theirs * 1e6, ours / theirs, weight.nbytes / ours / 1e9
            yield Matmul(name, outputs, inputs, rows, *figures)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        return cold_seconds(work, device)
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
