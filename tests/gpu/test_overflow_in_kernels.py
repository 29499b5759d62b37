"""NaN and overflow on the Triton kernels."""

import pytest
import torch

from tests.support import overflow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, from numpy.


@pytest.mark.parametrize("poison", overflow.NOT_FINITE)
def test_no_small_op_hides_it(ops, poison):
    overflow.check_small_ops(ops, poison)


@pytest.mark.usefixtures("two_splits")
@pytest.mark.parametrize("is_nan", [True, False])
def test_attention_neither_hides_nor_spreads_it(ops, dtype, is_nan):
    too_large = 1e9 if dtype == torch.float16 else torch.inf
    overflow.check_attention(ops, torch.nan if is_nan else too_large)
