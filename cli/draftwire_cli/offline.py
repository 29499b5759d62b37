"""What `LLM` and `run-batch` share: how much they send at once, and a progress bar."""

from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from draftwire_cli.flags.common import POSITIVE


def without_queue_limit(values: dict[str, Any]) -> dict[str, Any]:
    """The caller limits its own requests. The gateway's limit counts each of a request's `n`
    answers, and would refuse some."""
    return values | {"max_waiting_requests": POSITIVE.max}


def concurrency(values: dict[str, Any]) -> int:
    """Returns enough requests in flight that the next is already queued when one ends."""
    running: int = values["max_num_seqs"]
    waiting: int = values["max_waiting_requests"]
    return running + min(running, waiting)


def progress_bar(*, disable: bool = False) -> Progress:
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True, quiet=disable),
        redirect_stdout=False,
        disable=disable,
    )
