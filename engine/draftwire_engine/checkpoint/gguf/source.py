"""Says how a Hugging Face tensor is made from one in a GGUF."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Source(NamedTuple):
    name: str  # This is the tensor's name in the GGUF.
    rows: Tensor | None = None  # The original had these of its rows, in this order.
    inputs: Tensor | None = None  # The original had these of its columns, in this order.
    expert: int | None = None  # It selects one matrix of a stack.
    # It undoes the converter's change to a vector's values.
    restore: Callable[[Tensor], Tensor] | None = None


def log_of_negated(rates: Tensor) -> Tensor:
    """The converter stores -exp(A_log)."""
    return (-rates).double().log()
