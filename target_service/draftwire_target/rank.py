"""The program of a target's ranks after the first."""

from multiprocessing.connection import Connection
from typing import NoReturn

from draftwire_engine.parallel.processes import run_rank


def _follow(channel: Connection) -> NoReturn:
    from draftwire_target.parallel import follow  # Torch, once the lifeline is watched.

    follow(channel)


if __name__ == "__main__":
    run_rank(_follow)
