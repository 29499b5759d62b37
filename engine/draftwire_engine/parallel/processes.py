"""The processes of the ranks after the first. They and rank 0 end together, whichever ends first.

Each has two sockets to rank 0: a channel for orders, and a lifeline that carries only its last
words. The system closes both however a process ends. This file is free of torch, so that a new
process watches its lifeline from the start.
"""

import atexit
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn

from draftwire.errors import DeviceLost, StartupError, describe_status

logger = logging.getLogger(__name__)

# A dying process closes its sockets one by one.
_DYING_SECONDS = 0.5


class RankProcesses:
    """Starts ranks 1 to `size - 1` as `module`, which must call `run_rank`."""

    def __init__(self, module: str, size: int, environment: Mapping[str, str]) -> None:
        self.channels: list[Connection] = []
        self._lifelines: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._ending, self._is_closed = threading.RLock(), False
        self._cause: str | None = None
        atexit.register(self.close)
        for _ in range(1, size):
            self._start(module, environment)

    def watch(self) -> None:
        """From now on the end of a rank ends this process, which may be idle or stuck on it."""
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

    def cause_of_loss(self) -> str | None:
        with self._ending:
            if not self._cause and (ended := wait(self._lifelines, _DYING_SECONDS)):
                index = self._lifelines.index(ended[0])  # type: ignore[arg-type]
                self._cause = f"rank {index + 1} {self._describe_end(index)}"
            return self._cause

    def abort(self, reason: str) -> NoReturn:
        """A follower's end is the likelier cause, so it is named instead of `reason`."""
        with self._ending:
            logger.critical("this replica ends, since %s", self.cause_of_loss() or reason)
            self.close()
            os._exit(1)  # An orderly exit would wait for the model thread.

    def close(self) -> None:
        with self._ending:
            self._is_closed = True
            for process in self._processes:
                process.kill()
            for process in self._processes:
                process.wait()

    def _start(self, module: str, environment: Mapping[str, str]) -> None:
        (channel, their_channel), (lifeline, their_lifeline) = Pipe(), Pipe()
        with their_channel, their_lifeline:
            sockets = their_channel.fileno(), their_lifeline.fileno()
            process = subprocess.Popen(
                # -P keeps files in the working folder from shadowing modules.
                [sys.executable, "-P", "-m", module, *map(str, sockets)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Our own may be a report to a supervisor.
                pass_fds=sockets,
                env={**os.environ, **environment},
                # Out of the terminal's reach. If we die, it is also woken should it be stopped.
                process_group=0,
            )
        self.channels.append(channel)
        self._lifelines.append(lifeline)
        self._processes.append(process)

    def _watch(self) -> None:
        wait(self._lifelines)
        with self._ending:
            if not self._is_closed:
                self.abort("a rank ended")

    def _describe_end(self, index: int) -> str:
        with suppress(EOFError, OSError):
            return f"failed: {self._lifelines[index].recv()}"
        return describe_status(self._processes[index].wait())


def run_rank(follow: Callable[[Connection], NoReturn]) -> NoReturn:
    """The life of a process that `RankProcesses` started. `follow` gets its channel."""
    # An init system may signal every process of a service, and rank 0 needs us while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    logging.disable(logging.WARNING)  # Rank 0 gives the same warnings.
    channel, lifeline = (Connection(int(each)) for each in sys.argv[1:])
    threading.Thread(target=_end_with, args=[lifeline], daemon=True).start()
    try:
        follow(channel)
    except Exception as error:
        if not isinstance(error, StartupError | DeviceLost | EOFError | ConnectionError):
            logger.exception("a rank failed")
        with suppress(OSError):
            lifeline.send(one_line(error))
    os._exit(1)


def _end_with(lifeline: Connection) -> None:
    wait([lifeline])
    os._exit(1)


def one_line(error: Exception) -> str:
    kind = "" if isinstance(error, StartupError | DeviceLost) else f"{type(error).__name__}: "
    return f"{kind}{error}".partition("\n")[0]
