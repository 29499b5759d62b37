"""NaN and overflow on the C kernels and the reference ops."""

import pytest

from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.kernels.reference.ops import ReferenceOps
from tests.support import overflow
from tests.support.engines import RUNNABLE


@pytest.mark.parametrize("poison", overflow.NOT_FINITE)
@pytest.mark.parametrize("kernels", [*RUNNABLE, "reference"])
def test_no_op_hides_or_spreads_it(kernels, poison):
    ops = ReferenceOps() if kernels == "reference" else CpuOps(kernels)
    overflow.check_small_ops(ops, poison)
    overflow.check_attention(ops, poison)


@pytest.mark.parametrize("kernels", RUNNABLE)
def test_kv_beyond_f16_breaks_its_row(kernels):
    overflow.check_attention(CpuOps(kernels), -1e9)
