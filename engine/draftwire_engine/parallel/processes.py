"""Starts and watches the processes of ranks 1 and up. When any rank exits, all of them do.

Each has two pipes to rank 0: a channel for calls, and a death pipe that carries only a fatal error.
The kernel closes both however a process exits. This file does not import torch, so a new process
watches its death pipe during that slow import.
"""

import atexit
import logging
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn

from draftwire.errors import DeviceLost, StartupError, describe_status

logger = logging.getLogger(__name__)

# A dying process closes its sockets one by one.
_DYING_SECONDS = 0.5
_POLL_SECONDS = 1.0


class RankProcesses:
    """Starts ranks 1 to `size - 1` as `module`, which must call `run_rank`."""

    def __init__(self, module: str, size: int, environment: Mapping[str, str]) -> None:
        self.channels: list[Connection] = []
        self.replay_deadline = math.inf
        self._death_pipes: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._ending, self._is_closed = threading.RLock(), False
        self._cause: str | None = None
        atexit.register(self.close)
        for _ in range(1, size):
            self._start(module, environment)

    def watch(self) -> None:
        """From now on, a rank's exit or a missed `replay_deadline` ends this process."""
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

    def cause_of_loss(self) -> str | None:
        with self._ending:
            if not self._cause and (ended := wait(self._death_pipes, _DYING_SECONDS)):
                index = self._death_pipes.index(ended[0])  # type: ignore[arg-type]
                self._cause = f"rank {index + 1} {self._describe_end(index)}"
            return self._cause

    def abort(self, reason: str) -> NoReturn:
        """Ends every rank. If one has already exited, that is logged instead of `reason`."""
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
        (channel, their_channel), (death_pipe, their_death_pipe) = Pipe(), Pipe()
        with their_channel, their_death_pipe:
            sockets = their_channel.fileno(), their_death_pipe.fileno()
            process = subprocess.Popen(
                # -P keeps files in the working folder from shadowing modules.
                [sys.executable, "-P", "-m", module, *map(str, sockets)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Rank 0's stdout carries its report to `serve`.
                pass_fds=sockets,
                env={**os.environ, **environment},
                # Ctrl-C misses its own group, and if it is stopped when we die, it gets SIGHUP.
                process_group=0,
            )
        self.channels.append(channel)
        self._death_pipes.append(death_pipe)
        self._processes.append(process)

    def _watch(self) -> None:
        reason = "a rank ended"
        while not wait(self._death_pipes, _POLL_SECONDS):
            if time.monotonic() > self.replay_deadline:
                reason = "a CUDA graph's replay timed out waiting for a rank"
                break
        with self._ending:
            if not self._is_closed:
                self.abort(reason)

    def _describe_end(self, index: int) -> str:
        with suppress(EOFError, OSError):
            return f"failed: {self._death_pipes[index].recv()}"
        return describe_status(self._processes[index].wait())


def run_rank(follow: Callable[[Connection], NoReturn]) -> NoReturn:
    """The main function of a process that `RankProcesses` started. `follow` gets its channel."""
    # An init system may signal every process of a service, and rank 0 needs us while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    logging.disable(logging.WARNING)  # Rank 0 gives the same warnings.
    channel, death_pipe = (Connection(int(each)) for each in sys.argv[1:])
    threading.Thread(target=_exit_with_rank_0, args=[death_pipe], daemon=True).start()
    try:
        follow(channel)
    except Exception as error:
        if not isinstance(error, StartupError | DeviceLost | EOFError | ConnectionError):
            logger.exception("a rank failed")
        with suppress(OSError):
            death_pipe.send(one_line(error))
    os._exit(1)


def _exit_with_rank_0(death_pipe: Connection) -> None:
    wait([death_pipe])
    os._exit(1)


def one_line(error: Exception) -> str:
    kind = "" if isinstance(error, StartupError | DeviceLost) else f"{type(error).__name__}: "
    return f"{kind}{error}".partition("\n")[0]
