import numpy as np
import pytest
import torch

from tests.support.gpu import ON_GPU

pytest.importorskip("triton", reason="triton runs only on Linux")
if ON_GPU and not torch.cuda.is_available():
    pytest.exit("these tests were asked to run on a GPU, and torch sees none", returncode=1)


@pytest.fixture(autouse=True)
def dot_like_a_tensor_core(monkeypatch):
    """The interpreter's tl.dot is BLAS, whose rounding depends on a row's place in the tile.

    A tensor core's does not. This one does not either, and still depends on the order of the sum.
    """
    if ON_GPU:
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_dot(self, a, b, sums, *_):
        left, right = (np.ascontiguousarray(each.data, np.float32) for each in (a, b))
        return TensorHandle(np.einsum("mk,kn->mn", left, right) + sums.data, sums.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)
