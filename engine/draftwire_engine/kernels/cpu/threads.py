"""How many threads the C kernels use."""

from functools import cache

import torch

from draftwire_engine.kernels.cpu import _native
from draftwire_engine.platform.cpu_info import usable_threads


@cache
def claim_threads() -> int:
    """Hands torch's threads to the kernels, whose pool does not stall when a core is busy."""
    count = usable_threads()
    _native.set_thread_count(count)
    torch.set_num_threads(1)
    return count
