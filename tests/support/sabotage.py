"""Steps for a forked service, which make it fail at a chosen moment."""

import itertools
import os
import signal
import threading

from draftwire_target.worker import TargetWorker

POISON = 329


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    threading.Event().wait()


def on_poison(fail):
    _before_passes(lambda updates: any(u.token_ids[:2] == [POISON, 1] for u in updates), fail)


def on_pass(number, fail):
    passes = itertools.count(1)
    _before_passes(lambda _: next(passes) == number, fail)


def set_environment(settings):
    os.environ.update(settings)


def _before_passes(is_due, fail):
    run_pass = TargetWorker._run_pass

    def sabotaged(worker, admitted):
        if is_due([each.item.update for each in admitted]):
            fail()
        run_pass(worker, admitted)

    TargetWorker._run_pass = sabotaged
