import math
import threading
from collections import Counter

import pytest

from draftwire_gateway.outputs.coalescer import Coalescer
from draftwire_target.worker import TargetWorker


class Brake:
    """Lets a test decide how many passes each in-process target runs, so that nothing races."""

    def __init__(self):
        self._changed = threading.Condition()
        self._allowed, self._taken = math.inf, Counter()

    def engage(self):
        with self._changed:
            self._allowed, self._taken = 0, Counter()

    def allow(self, passes):
        with self._changed:
            self._allowed += passes
            self._changed.notify_all()

    def release(self):
        self.allow(math.inf)

    def wait(self, worker):
        with self._changed:
            assert self._changed.wait_for(lambda: self._taken[worker] < self._allowed, timeout=60)
            self._taken[worker] += 1


@pytest.fixture
def brake(monkeypatch, services):
    brake, run_pass = Brake(), TargetWorker._run_pass

    def braked(worker, admitted):
        brake.wait(worker)
        run_pass(worker, admitted)

    monkeypatch.setattr(TargetWorker, "_run_pass", braked)
    monkeypatch.setattr(Coalescer, "send_soon", Coalescer.send)  # One chunk for each pass.
    yield brake
    brake.release()
