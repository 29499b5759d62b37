"""Runs one op on both backends, and decides whether their results agree."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from draftwire_engine.engine import Engine
from draftwire_engine.kernels.reference.ops import ReferenceOps

HOST = torch.device("cpu")
ROWS = 8
# The coarsest rounding of an activation is bf16's, by 2**-8 of it at most. No op rounds more than
# four times on the way to a result, and this allows four times that, which covers int8 inputs too.
# Quantized weights add nothing, since the reference multiplies by the same codes and scales.
ROUNDED = 16 * 2.0**-8
# This applies to ops that stay in f32. A GPU's approximate exp and log are within about 2**-20.
UNROUNDED = 2.0**-10


class Mismatch(Exception):
    """Its message goes after the description of the call."""


class Comparison:
    def __init__(self, engine: Engine, op: str) -> None:
        self.engine, self.ops, self.reference = engine, engine.ops, ReferenceOps()
        self.kernel: Callable[..., Any] = getattr(self.ops, op)
        self.definition: Callable[..., Any] = getattr(self.reference, op)
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, deviation: float = 1) -> Tensor:
        """Draws f32 values on the host."""
        return representable(torch.randn(shape, generator=self.generator) * deviation)

    def rows_like(self, x: Tensor, rows: int = ROWS, deviation: float = 1) -> Tensor:
        return self.normal(rows, *x.shape[1:], deviation=deviation)

    def on_device(self, value: Any) -> Any:
        return moved(value, self.engine.device)

    def tiles(self) -> list[Tensor]:
        """Gives each matmul tile the indices that repeat ROWS rows into a batch that uses it."""
        return [torch.arange(max(rows, ROWS)) % ROWS for rows in self.ops.tile_rows]

    def expect_close(
        self, actual: Tensor, expected: Tensor, case: str = "", tolerance: float = ROUNDED
    ) -> None:
        """A sum that cancels keeps the error of its terms, so an error is measured against the
        typical size of the value's row or column as well as against the value."""
        actual = actual.cpu().float().reshape(len(expected), -1)
        expected = expected.reshape(len(expected), -1)
        squares = expected.double().square()
        typical = torch.maximum(squares.mean(0), squares.mean(1, keepdim=True)).sqrt()
        limits = torch.finfo(self.ops.kv_dtype)
        allowed = tolerance * (expected.abs() + typical + limits.smallest_normal)
        # Weights that overflow are the checkpoint's fault, which the test prompt reports.
        is_judged = typical + expected.abs() < limits.max / 2
        _refuse(is_judged & ~((actual - expected).abs() <= allowed), actual, expected, case)

    def expect_equal(self, actual: Tensor, expected: Tensor, case: str = "") -> None:
        actual, expected = actual.cpu(), expected.cpu()
        _refuse(actual != expected, actual, expected, case)


def representable(x: Tensor) -> Tensor:
    """Rounds to values that bf16 and f16 both hold, so that both backends get the same inputs."""
    return x.half().bfloat16().float()


def like(values: Tensor, recorded: Tensor) -> Tensor:
    """Copies the values to the type and device that the model's own argument had."""
    return values.to(recorded.device, recorded.dtype, copy=True)


def moved(value: Any, device: torch.device) -> Any:
    """Moves a tensor, or a dataclass of tensors. Anything else is returned as it is."""
    if isinstance(value, Tensor):
        return value.to(device)
    if is_dataclass(value) and not isinstance(value, type):
        parts = {each.name: moved(getattr(value, each.name), device) for each in fields(value)}
        return replace(value, **parts)
    return value


def _refuse(is_wrong: Tensor, actual: Tensor, expected: Tensor, case: str) -> None:
    if is_wrong.any():
        place = tuple(is_wrong.nonzero()[0].tolist())
        raise Mismatch(
            f"is wrong in {int(is_wrong.sum())} of {is_wrong.numel()} values{case and ' '}{case}: "
            f"at {list(place)} it gives {actual[place]:.6g} in place of {expected[place]:.6g}"
        )
