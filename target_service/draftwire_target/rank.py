"""The entry point of a target's ranks 1 and up."""

from multiprocessing.connection import Connection
from typing import NoReturn

from draftwire_engine.parallel.processes import run_rank


def _follow(channel: Connection) -> NoReturn:
    # It is imported late, since torch is slow to import.
    from draftwire_target.parallel import follow

    follow(channel)


if __name__ == "__main__":
    run_rank(_follow)
