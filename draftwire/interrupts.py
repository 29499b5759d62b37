"""Keeps a Ctrl-C from being lost in a finalizer.

gRPC's calls and channels have `__del__` methods, which run whenever the collector finds them.
Python raises KeyboardInterrupt in whatever code is running, and ignores a finalizer's exceptions.
"""

import _thread
import functools
import signal
import sys
import threading
import time

_DELAY_SECONDS = 0.01  # For the hook to return, since its own exceptions are ignored too.


@functools.cache
def resend_lost_interrupts() -> None:
    """From now on, in the whole process. Any other ignored exception goes where it went before."""
    previous = sys.unraisablehook

    def hook(ignored: "sys.UnraisableHookArgs") -> None:
        main, thread = threading.main_thread(), threading.get_ident()
        # At exit, an interrupt should end one atexit handler and not the next one too.
        is_running = thread == main.ident and main.is_alive()
        if ignored.exc_type is KeyboardInterrupt and is_running:
            # threading.Thread takes locks, which the code under the finalizer may hold.
            _thread.start_new_thread(_interrupt, (thread,))
        else:
            previous(ignored)

    sys.unraisablehook = hook


def _interrupt(thread: int) -> None:
    time.sleep(_DELAY_SECONDS)
    signal.pthread_kill(thread, signal.SIGINT)
