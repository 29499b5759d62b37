"""The ops that a model is made of, and the choice of their backend."""

import importlib.util
import logging

from draftwire.errors import StartupError
from draftwire_engine.kernels.interface import Ops
from draftwire_engine.kernels.reference import ReferenceOps
from draftwire_engine.options import EngineOptions

logger = logging.getLogger(__name__)


def select_ops(options: EngineOptions) -> Ops:
    kernels = options.kernels
    if kernels == "reference":
        return ReferenceOps()
    if importlib.util.find_spec("draftwire_engine.kernels.cpu._native"):
        from draftwire_engine.kernels.cpu.ops import CpuOps

        return CpuOps(kernels, int8_weights=options.is_draft and options.dtype == "auto")

    cause = "the C kernels were not built; reinstall draftwire with a C compiler and Python headers"
    if kernels != "auto":
        raise StartupError(cause)
    logger.warning("%s. Running on the reference ops, which are slow and not exact.", cause)
    return ReferenceOps()
