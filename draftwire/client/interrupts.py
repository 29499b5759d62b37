"""Keeps Ctrl-C from being lost in gRPC, or from hanging it.

Python raises KeyboardInterrupt in whatever code the main thread is running. In one of gRPC's
`__del__` methods it is ignored, and elsewhere in gRPC it can leave a channel's lock held for ever.
"""

import _thread
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")

_DELAY_SECONDS = 0.01  # The hook must return first, since Python ignores its exceptions too.

# These are the idle threads' inboxes. A second thread starts only if Ctrl-C leaves one busy.
_idle_inboxes: list[SimpleQueue["Shielded[Any]"]] = []
os.register_at_fork(after_in_child=_idle_inboxes.clear)


class Shielded(Generic[T]):
    """Runs work where Ctrl-C cannot interrupt it, by moving it off the main thread."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._done: SimpleQueue[None] = SimpleQueue()  # Ctrl-C cannot interrupt this C queue.
        if _is_interruptible():
            (_idle_inboxes.pop() if _idle_inboxes else self._start_thread()).put(self)
        else:
            self._run()

    def result(self) -> T:
        """Ctrl-C ends only the wait, so this may be called again."""
        while self._outcome is None:
            # The wait has a timeout, since a signal to another thread does not wake this one.
            with suppress(Empty):
                self._done.get(timeout=0.2)
        value, error = self._outcome
        if error is not None:
            raise error
        return cast(T, value)

    @classmethod
    def _start_thread(cls) -> SimpleQueue["Shielded[Any]"]:
        inbox: SimpleQueue[Shielded[Any]] = SimpleQueue()
        _thread.start_new_thread(cls._serve, (inbox,))
        return inbox

    @staticmethod
    def _serve(inbox: SimpleQueue["Shielded[Any]"]) -> None:
        while True:
            job = inbox.get()
            job._run()
            _idle_inboxes.append(inbox)
            job._done.put(None)
            del job  # Holding the job would keep a dropped stream's request running.

    def _run(self) -> None:
        try:
            self._outcome = self._work(), None
        except BaseException as error:
            self._outcome = None, error
        finally:
            del self._work


@functools.cache
def resend_lost_interrupts() -> None:
    """Installs a process-wide hook that raises again a KeyboardInterrupt that Python ignored."""
    previous = sys.unraisablehook

    def hook(ignored: "sys.UnraisableHookArgs") -> None:
        if ignored.exc_type is KeyboardInterrupt and _is_interruptible():
            # threading.Thread takes locks, which the code under the finalizer may hold.
            _thread.start_new_thread(_interrupt, (threading.get_ident(),))
        else:
            previous(ignored)

    sys.unraisablehook = hook


def _is_interruptible() -> bool:
    """Only the main thread gets Ctrl-C. At exit this is false, since no thread may start then."""
    main = threading.main_thread()
    return threading.get_ident() == main.ident and main.is_alive()


def _interrupt(thread: int) -> None:
    time.sleep(_DELAY_SECONDS)
    signal.pthread_kill(thread, signal.SIGINT)
