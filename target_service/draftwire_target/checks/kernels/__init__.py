"""Compares each op that the model uses with its torch reference, before the target serves.

The invariance check compares the kernels with themselves, so it passes a miscompile that all tiles
share. Here one pass shows which ops the model calls, at which shapes. Each then runs on the device
and on the host's reference ops. The inputs are seeded random numbers: a model's own activations
can cancel or saturate, which would leave no safe tolerance.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial

import torch
from torch import Tensor

from draftwire.errors import StartupError
from draftwire.sampling import MAX_TOP_LOGPROBS, SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Batch, Sampling, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.engine import Engine
from draftwire_engine.kernels.interface import Experts
from draftwire_engine.kernels.recording import (
    Call,
    ExpertsSample,
    MatrixSample,
    RecordingOps,
    describe_tensor,
)
from draftwire_target.checks.kernels import cached, layers, lora, sampling, sparse
from draftwire_target.checks.kernels.comparison import Comparison, Mismatch
from draftwire_target.verify.step import Step, run_step

logger = logging.getLogger(__name__)

# Each takes a Comparison, and then its op's arguments with samples in place of matrices.
CHECKS: dict[str, Callable[..., None]] = {
    "embed": layers.embed,
    "linear": layers.linear,
    "narrow_linear": layers.linear,
    "gated_linear": layers.linear,
    "lora_linear": lora.lora_linear,
    "lora_embed": lora.lora_embed,
    "head_linear": layers.head_linear,
    "add_norm": layers.rowwise,
    "add": layers.rowwise,
    "multiply": layers.rowwise,
    "multiply_by_sigmoid": layers.rowwise,
    "gated": layers.rowwise,
    "norm_heads": layers.norm_heads,
    "layer_norm": layers.layer_norm,
    "soft_cap": layers.soft_cap,
    "route_linear": layers.route_linear,
    "run_experts": layers.run_experts,
    "rotate_and_store": cached.rotate_and_store,
    "rotate_and_store_latent": cached.rotate_and_store,
    "attend": cached.attend,
    "select_tokens": sparse.select_tokens,
    "attend_selected": sparse.attend_selected,
    "run_delta_net": cached.run_delta_net,
    "keep_paths": cached.keep_paths,
    "top_tokens": sampling.top_tokens,
    "log_normalizers": sampling.log_normalizers,
    "residual_logits": sampling.residual_logits,
    "accept": sampling.accept,
}


def check_kernels(engine: Engine) -> int:
    """Returns how many pairs of op and shape agreed. Raises StartupError if one does not."""
    if not isinstance(engine.ops, RecordingOps):
        return 0
    started = time.perf_counter()
    with engine.ranks.together("compare_kernels"):
        count, failures = compare_kernels(engine)
    if failures:
        raise StartupError(
            f"a kernel gives wrong results here, so the model is not served: {failures[0]}. "
            f"This is {_versions(engine)}. Try another release of Triton, or another ptxas "
            "through TRITON_PTXAS_PATH"
        )
    seconds = time.perf_counter() - started
    logger.info("%d ops and shapes agree with torch; checking took %.1f s", count, seconds)
    return count


def compare_kernels(engine: Engine) -> tuple[int, list[str]]:
    """Every rank checks its own device. Returns this rank's count, and all ranks' failures."""
    ops, failure = engine.ops, None
    assert isinstance(ops, RecordingOps)
    calls = _distinct_calls(engine, ops)
    for description, (op, arguments, keywords) in calls.items():
        try:
            CHECKS[op](Comparison(engine, op), *arguments, **keywords)
        except Mismatch as mismatch:
            rank = f" on rank {engine.ranks.group.rank}" if engine.ranks.group.size > 1 else ""
            failure = f"{description}{rank} {mismatch}"
            break
    ops.drop_samples()
    return len(calls), list(filter(None, engine.ranks.share(failure)))


def _distinct_calls(engine: Engine, ops: RecordingOps) -> dict[str, Call]:
    """They are keyed by description, so the layers of one shape are checked once."""
    with engine.pool.borrowed(1) as pages, ops.recording(CHECKS) as calls:
        batch = build_batch([Segment(pages, 0, [0], TokenTree(), SamplingOptions())], engine.device)
        logits = run_step(engine, Step.VERIFY, batch).logits
    # Only requests with logprobs or draws call these.
    calls += [Call(op, (logits,), {}) for op in ("log_normalizers", "residual_logits")]
    if logits.shape[1] > MAX_TOP_LOGPROBS:
        calls.append(Call("top_tokens", (logits, batch.sampling, MAX_TOP_LOGPROBS), {}))
    distinct: dict[str, Call] = {}
    for op, recorded, keywords in calls:
        arguments = tuple(map(partial(_with_samples, ops), recorded))
        words = [_describe(each) for each in arguments if not isinstance(each, Batch | Sampling)]
        words += [f"{name}={_describe(each)}" for name, each in keywords.items()]
        distinct.setdefault(f"{op}({', '.join(words)})", Call(op, arguments, keywords))
    return distinct


def _with_samples(ops: RecordingOps, argument: object) -> object:
    if isinstance(argument, Experts):
        return Experts(**{name: ops.sample_of(each) for name, each in vars(argument).items()})
    return ops.sample_of(argument)


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return describe_tensor(value)
    if isinstance(value, MatrixSample | ExpertsSample):
        return value.description
    if is_dataclass(value):
        parts = (f"{each.name}={_describe(getattr(value, each.name))}" for each in fields(value))
        return f"{type(value).__name__}({', '.join(parts)})"
    return value.name if isinstance(value, Enum) else str(value)


def _versions(engine: Engine) -> str:
    versions = f"{engine.ops.numerics}, torch {torch.__version__}"
    if engine.device.type == "cuda":
        versions += f", CUDA {torch.version.cuda}, on {torch.cuda.get_device_name(engine.device)}"
    return versions
