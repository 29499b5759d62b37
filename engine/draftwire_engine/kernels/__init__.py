"""The ops that a model is made of, and the choice of their backend."""

import importlib.util
import logging

from draftwire.errors import StartupError
from draftwire_engine.kernels.interface import Ops
from draftwire_engine.kernels.reference import ReferenceOps

logger = logging.getLogger(__name__)


def select_ops(kernels: str) -> Ops:
    if kernels == "reference":
        return ReferenceOps()
    if importlib.util.find_spec("draftwire_engine.kernels.cpu._native"):
        from draftwire_engine.kernels.cpu.ops import CpuOps

        return CpuOps(kernels)

    cause = "the C kernels were not built; reinstall draftwire with a C compiler and Python headers"
    if kernels != "auto":
        raise StartupError(cause)
    logger.warning("%s. Running on the reference ops, which are slow and not exact.", cause)
    return ReferenceOps()
