"""NaN and overflow on the Triton kernels."""

import pytest
import torch

from draftwire_target.worker import TargetWorker
from tests.support import overflow
from tests.support.engines import load
from tests.support.gpu import TRITON
from tests.target_service.verify.test_overflow import BAD, assert_failed, run, with_a_bad_token
from tests.target_service.verify.test_verify_stream import item

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, from numpy.


@pytest.mark.parametrize("poison", overflow.NOT_FINITE)
def test_no_small_op_hides_it(ops, poison):
    overflow.check_small_ops(ops, poison)


@pytest.mark.usefixtures("two_splits")
@pytest.mark.parametrize("is_nan", [True, False])
def test_attention_neither_hides_nor_spreads_it(ops, dtype, is_nan):
    too_large = 1e9 if dtype == torch.float16 else torch.inf
    overflow.check_attention(ops, torch.nan if is_nan else too_large)


@pytest.mark.usefixtures("two_splits")
def test_a_prefill_chunk_fails_and_a_rejected_node_does_not(tmp_path):
    worker = TargetWorker(load(with_a_bad_token(tmp_path, corpus=None), **TRITON), 8, None)
    chunk, tree = run(worker, item([BAD], nodes=None), item([5], sequence=2, nodes=[(BAD, 0)]))
    assert_failed(chunk, 0)
    assert (len(tree.token_ids), tree.path) == (1, [])
