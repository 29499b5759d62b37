"""The one way that kernels are started."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **settings: object) -> None:
    # Left to fuse multiplies, the compiler could round one formula differently in two kernels.
    kernel[grid](*arguments, enable_fp_fusion=False, **settings)
