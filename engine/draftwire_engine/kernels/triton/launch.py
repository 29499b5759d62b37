"""Every Triton kernel is launched through here."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **settings: object) -> None:
    # With FMA fusion on, the compiler could round one formula differently in two kernels.
    kernel[grid](*arguments, enable_fp_fusion=False, **settings)
