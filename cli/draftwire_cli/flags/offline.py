"""What `LLM` and `run-batch` share: their flags, how much they send at once, and a progress bar."""

from typing import TYPE_CHECKING, Any

from draftwire_cli.flags import common as flags

if TYPE_CHECKING:
    from rich.progress import Progress

offline_flags = flags.together(
    flags.cluster_flags,
    flags.flag(
        "--seed", "Fixes the seeds of requests that bring none.", type=flags.SEED, default=0
    ),
    flags.log_level_flag("warning"),
)


def without_queue_limit(values: dict[str, Any]) -> dict[str, Any]:
    """The caller limits its own requests. The gateway's limit counts each of a request's `n`
    answers, and would refuse some."""
    return values | {"max_waiting_requests": flags.POSITIVE.max}


def concurrency(values: dict[str, Any]) -> int:
    """Returns enough requests in flight that the next is already queued when one ends."""
    running: int = values["max_num_seqs"]
    waiting: int = values["max_waiting_requests"]
    return running + min(running, waiting)


def progress_bar(*, disable: bool = False) -> "Progress":
    # rich would slow every command's start.
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True, quiet=disable),
        redirect_stdout=False,
        disable=disable,
    )
