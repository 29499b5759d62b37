"""Makes the passes of this process's worker take a set time, as if an accelerator ran them."""

import time
from collections.abc import Callable
from typing import Any

import torch

from draftwire_draft.trees.adaptive import AdaptiveBestFirst
from draftwire_target.verify import step


def pace(seconds: float) -> None:
    """Each pass, sampling included, then takes at least `seconds`."""
    torch.set_num_threads(1)
    for owner, name in ((step, "run_step"), (AdaptiveBestFirst, "run_pass")):
        setattr(owner, name, _paced(getattr(owner, name), seconds))


def _paced(step: Callable[..., Any], seconds: float) -> Callable[..., Any]:
    def paced_step(*arguments: Any) -> Any:
        due = time.perf_counter() + seconds
        result = step(*arguments)
        time.sleep(max(due - time.perf_counter(), 0))
        return result

    return paced_step
