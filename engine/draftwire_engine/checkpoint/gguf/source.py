"""Says how a Hugging Face tensor is made from one in a GGUF."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Source(NamedTuple):
    name: str  # In the file.
    rows: Tensor | None = None  # Which of its rows the original had, in their order.
    inputs: Tensor | None = None  # The same for its columns.
    expert: int | None = None  # Which matrix of a stack.
    restore: Callable[[Tensor], Tensor] | None = None  # For a vector whose values were changed.
