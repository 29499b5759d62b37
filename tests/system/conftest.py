import threading

import pytest

from draftwire_target.worker import TargetWorker


class Brake:
    """Lets a test decide how many passes the in-process targets run, so that nothing races."""

    def __init__(self):
        self._passes = threading.Semaphore(0)
        self._engaged = False

    def engage(self):
        self._engaged = True

    def allow(self, passes):
        self._passes.release(passes)

    def release(self):
        self._engaged = False
        self._passes.release()

    def wait(self):
        if self._engaged:
            assert self._passes.acquire(timeout=60)


@pytest.fixture
def brake(monkeypatch, services):
    brake, run = Brake(), TargetWorker.run

    def braked_run(worker, batches):
        if any(request.items for _, request in batches):
            brake.wait()
        return run(worker, batches)

    monkeypatch.setattr(TargetWorker, "run", braked_run)
    yield brake
    brake.release()
