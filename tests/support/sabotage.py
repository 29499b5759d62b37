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
    _before_passes(lambda items: any(i.update.token_ids[:2] == [POISON, 1] for i in items), fail)


def on_pass(number, fail):
    passes = itertools.count(1)
    _before_passes(lambda _: next(passes) == number, fail)


def set_environment(settings):
    os.environ.update(settings)


def _before_passes(is_due, fail):
    run = TargetWorker.run

    def sabotaged(worker, batches):
        items = [item for _, request in batches for item in request.items]
        if items and is_due(items):
            fail()
        return run(worker, batches)

    TargetWorker.run = sabotaged
