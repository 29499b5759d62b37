import gc
import math
import os
import zlib

gc.set_threshold(50_000)  # By default, a sixth of the time that imports take goes to collections.
# As the services do. Several models take turns in this process, each with its own threads.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
if "PYTEST_XDIST_WORKER" in os.environ:  # The other workers have the other cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
if os.getenv("TEST_ON_GPU") != "1":  # `make test-gpu` sets it.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

import pytest
import torch

from draftwire_gateway.speculation import policy, speculator
from draftwire_gateway.speculation.policy.fixed import RoundOutcome
from tests.support import checkpoints
from tests.support.engines import F32_KERNELS
from tests.support.processes import Process
from tests.support.services import Services, background_loop

# These run whole clusters, or Triton's interpreter and compiler.
SLOW_FOLDERS = ("benchmarks", "fuzz", "gpu", "system")


def pytest_itemcollected(item):
    if item.nodeid.startswith(tuple(f"tests/{folder}/" for folder in SLOW_FOLDERS)):
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Gives a test the same random tensors in every run, whatever ran before it."""
    torch.manual_seed(zlib.crc32(item.nodeid.encode()))


@pytest.fixture
def full_size_passes(monkeypatch):
    """For a test of what the default policy does with a drafter that pays. A tiny target is as
    quick as its drafter, so gateways in this process see its passes take a real model's time."""

    def slower(rows, draft_seconds, verify_seconds, *trees):
        return RoundOutcome(rows, draft_seconds, verify_seconds + 1 + rows / 100, *trees)

    monkeypatch.setattr(speculator, "RoundOutcome", slower)
    monkeypatch.setattr(policy, "_SLOW_DRAFTER", math.inf)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return checkpoints.save(checkpoints.random_llama(), tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    model = checkpoints.blurred(checkpoints.random_llama())
    return checkpoints.save(model, tmp_path_factory.mktemp("tiny-draft"))


@pytest.fixture(scope="session")
def loop():
    return background_loop()


@pytest.fixture
def services(loop):
    services = Services(loop)
    yield services
    services.close()


@pytest.fixture(scope="session")
def lasting_services(loop):
    services = Services(loop)
    yield services
    services.close()


@pytest.fixture(scope="session")
def target(lasting_services, tiny):
    return lasting_services.target(tiny)


@pytest.fixture(scope="session")
def precise_target(lasting_services, tiny):
    """For close comparisons with transformers, which bf16 activations would not meet."""
    return lasting_services.target(tiny, kernels=F32_KERNELS)


@pytest.fixture(scope="session")
def self_draft(lasting_services, tiny):
    """The target as its own draft, which forces long accepted runs."""
    return lasting_services.draft(tiny, dtype="bfloat16")


@pytest.fixture(scope="session")
def plain(lasting_services, tiny):
    """A client of plain decoding without a cache: the oracle for every other way."""
    return lasting_services.gateway(lasting_services.target(tiny, enable_prefix_caching=False))


@pytest.fixture(scope="session")
def speculative(lasting_services, target, self_draft):
    return lasting_services.gateway(target, self_draft, num_speculative_tokens=8)


@pytest.fixture
def start(tmp_path):
    """Starts `draftwire ...` in the background."""
    started = []

    def start(*arguments, env=None, stdin=None):
        started.append(Process(tmp_path / f"{len(started)}.log", arguments, env or {}, stdin))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
