"""The ops that a model is made of, and the choice of their backend."""

import importlib.util
import logging
from typing import cast

import torch

from draftwire.errors import StartupError
from draftwire_engine.kernels.interface import Ops
from draftwire_engine.kernels.recording import RecordingOps
from draftwire_engine.kernels.reference.ops import ReferenceOps
from draftwire_engine.kernels.reference.rowwise import add_in_order
from draftwire_engine.options import EngineOptions
from draftwire_engine.parallel.ranks import Adder

logger = logging.getLogger(__name__)


def select_ops(options: EngineOptions, device: torch.device, dtype: torch.dtype) -> Ops:
    if device.type == "cuda" or options.kernels == "triton":
        return _triton_ops(options, device, dtype)
    if options.kernels == "reference":
        return ReferenceOps()
    if importlib.util.find_spec("draftwire_engine.kernels.cpu._native"):
        from draftwire_engine.kernels.cpu.ops import CpuOps

        if not options.exact:
            logger.warning("--no-exact makes nothing quicker on a CPU")
        return CpuOps(options.kernels)

    if options.exact or options.kernels != "auto":
        raise StartupError(
            "the C kernels are not built: reinstall draftwire with a C compiler and Python's "
            "headers, or pass --kernels reference to run on slow ops whose text is not exact"
        )
    logger.warning("the C kernels are not built, so this runs on the slow reference ops")
    return ReferenceOps()


def select_rank_sum(device: torch.device) -> Adder:
    if device.type != "cuda":
        return add_in_order
    from draftwire_engine.kernels.triton.rank_sum import add_ranks  # Triton is only for Linux.

    return add_ranks


def _triton_ops(options: EngineOptions, device: torch.device, dtype: torch.dtype) -> Ops:
    if options.kernels not in ("auto", "triton"):
        raise StartupError(f"the {options.kernels} kernels run on a CPU, not on {device}")
    if not importlib.util.find_spec("triton"):
        raise StartupError("the GPU kernels need the triton package, which runs on Linux")
    from draftwire_engine.kernels.triton.ops import TritonOps, require_interpreter

    if device.type == "cpu":
        require_interpreter(dtype)
    ops = TritonOps(device, dtype, exact=options.exact)
    # These are compiled on the user's machine, so a target checks them. A drafter changes no text.
    return ops if options.is_draft else cast(Ops, RecordingOps(ops))
