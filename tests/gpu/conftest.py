import pytest
import torch

from tests.support.gpu import DEVICE, DTYPES, ON_GPU

pytest.importorskip("triton", reason="triton runs only on Linux")


def pytest_configure(config):
    if ON_GPU and not config.option.collectonly and not torch.cuda.is_available():
        raise pytest.UsageError("these tests were asked to run on a GPU, and torch sees none")


def pytest_runtest_logreport(report):
    """A run that a time limit ends never reaches pytest's own list of failures."""
    if ON_GPU and report.failed:
        print(f"\n{report.longreprtext}", flush=True)


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    if not ON_GPU:
        from tests.support import interpreter

        interpreter.dot_like_a_tensor_core(monkeypatch)
        interpreter.skip_repeated_work(monkeypatch)
        interpreter.shorten_the_invariance_proof(monkeypatch)


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def ops(dtype):
    from draftwire_engine.kernels.triton.ops import TritonOps

    return TritonOps(DEVICE, dtype, exact=True)


@pytest.fixture
def two_splits(monkeypatch):
    """For whole models, where the interpreter would spend a third of its time on empty splits."""
    from draftwire_engine.kernels.triton import attention

    if not ON_GPU:
        monkeypatch.setattr(attention, "_MAX_SPLITS", 2)
        monkeypatch.setattr(attention, "MERGED_AT_ONCE", 1)


@pytest.fixture
def short_splits(monkeypatch):
    """Small matrices are split too."""
    if not ON_GPU:
        monkeypatch.setattr("draftwire_engine.kernels.triton.matmul._MIN_SPLIT_DEPTH", 96)
