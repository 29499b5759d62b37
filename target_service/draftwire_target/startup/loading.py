"""Loads a target's model, and describes it for gateways."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from draftwire.errors import StartupError
from draftwire.lora_modules import MAX_ADAPTERS, LoraModule
from draftwire.v1 import target_pb2
from draftwire.worker.version import PROTOCOL_VERSION
from draftwire_engine.checkpoint.interface import Checkpoint
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.checkpoint.text_config import fingerprint, load_tokenizer, read_text_config
from draftwire_engine.engine import Engine
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from draftwire_engine.warm_up import time_step
from draftwire_target.checks.invariance import InvarianceResult, prove_invariance
from draftwire_target.checks.kernels import check_kernels
from draftwire_target.parallel import leading_engine
from draftwire_target.startup.text_overrides import override_generation, read_chat_template
from draftwire_target.verify.simulation import SimulatedAcceptance
from draftwire_target.worker import TargetWorker

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    model: str
    engine: EngineOptions
    served_model_names: Sequence[str] = ()
    chat_template: str | None = None
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] | None = None
    trust_remote_code: bool = False
    max_num_batched_tokens: int | None = None
    simulate_acceptance: float | None = None
    tensor_parallel_size: int = 1
    enable_dp_attention: bool = False
    lora_modules: Sequence[LoraModule] = ()
    allowed_weights_path: str | None = None


class LoadedTarget(NamedTuple):
    worker: TargetWorker
    info: target_pb2.TargetServiceInfoResponse  # It describes the target as it starts.
    text_config: target_pb2.TextConfig
    invariance: InvarianceResult | None  # It is None if the kernels do not claim to be exact.
    # This many pairs of op and shape agree with torch. Only Triton's are compared.
    checked_ops: int


def load_target(options: TargetOptions) -> LoadedTarget:
    """Call it on the thread that will run the worker."""
    if options.trust_remote_code:
        logger.warning("--trust-remote-code changes nothing: no checkpoint's code is ever run")
    _check_lora_modules(options)
    checkpoint = open_checkpoint(options.model, options.engine)
    # This comes before the weights, which may take minutes, so a bad config fails quickly.
    read_family(checkpoint, options.engine)
    text_config, tokenizer_fingerprint = _read_text(checkpoint, options)
    limit = override_generation(
        text_config, options.generation_config, options.override_generation_config or {}
    )
    engine_options = replace(options.engine, max_num_batched_tokens=options.max_num_batched_tokens)
    size, dp_attention = options.tensor_parallel_size, options.enable_dp_attention
    with leading_engine(checkpoint, engine_options, size, dp_attention) as engine:
        return _serve_on(engine, options, text_config, tokenizer_fingerprint, limit)


def _read_text(checkpoint: Checkpoint, options: TargetOptions) -> tuple[target_pb2.TextConfig, str]:
    """Also returns the tokenizer's fingerprint. The tokenizer is freed before the weights load."""
    tokenizer = load_tokenizer(checkpoint)
    if options.chat_template is not None:
        if tokenizer is None:
            raise StartupError(f"--chat-template needs a tokenizer, and {options.model} has none")
        tokenizer.chat_template = read_chat_template(options.chat_template)
    return read_text_config(checkpoint, tokenizer), fingerprint(tokenizer)


def _serve_on(
    engine: Engine,
    options: TargetOptions,
    text_config: target_pb2.TextConfig,
    tokenizer_fingerprint: str,
    max_output_tokens: int,
) -> LoadedTarget:
    simulated = options.simulate_acceptance
    worker = TargetWorker(
        engine,
        options.max_num_batched_tokens or engine.ops.default_pass_rows,
        SimulatedAcceptance(simulated) if simulated else None,
        text_config.eos_token_ids,
    )
    adapters = {x.name: engine.read_adapter(x.path, x.revision) for x in options.lora_modules}
    worker.adapters.held = {each.digest: each for each in adapters.values()}
    checked_ops = check_kernels(engine)
    invariance = prove_invariance(engine, worker.verifier, worker.max_pass_rows)
    if invariance.fault:
        raise StartupError(
            f"{options.model} cannot be served: on a test prompt, {invariance.fault}"
        )
    for adapter_name, adapter in adapters.items():
        worker.adapters.require_finite(adapter_name, adapter)
    is_exact = _check_exactness(engine, invariance)
    name, *aliases = dict.fromkeys(filter(None, options.served_model_names)) or [options.model]
    info = target_pb2.TargetServiceInfoResponse(
        model=name,
        model_aliases=aliases,
        max_output_tokens=max_output_tokens,
        pass_bytes=int(engine.pass_bytes),
        caches_prefixes=options.engine.enable_prefix_caching,
        # The suffix keeps a gateway from failing over to it from a batch-invariant replica.
        numerics_id=engine.numerics_id + ("-inexact" if invariance.failures else ""),
        exact=is_exact and not simulated,
        simulated_acceptance=simulated,
        tokenizer_fingerprint=tokenizer_fingerprint,
        vocab_size=engine.config.vocab_size,
        max_model_len=engine.max_model_len,
        max_pass_rows=worker.max_pass_rows,
        cheap_rows=engine.ops.cheap_rows,
        step_seconds=time_step(engine, worker.verifier.verify),
        processors=engine.processors,
        protocol_version=PROTOCOL_VERSION,
        shape=engine.config.shape(),
        kernels=engine.ops.name,
        max_loras=engine.options.max_loras if engine.options.enable_lora else 0,
        max_lora_rank=engine.options.max_lora_rank,
        lora_numerics_id=engine.lora.kernel_digest if engine.lora else "",
        tensor_parallel_size=options.tensor_parallel_size,
    )
    info.state.first_numerics_id = info.state.numerics_id = info.numerics_id
    for each in options.lora_modules:
        info.state.adapters.add(name=each.name, path=each.path, digest=adapters[each.name].digest)
    return LoadedTarget(
        worker, info, text_config, invariance if engine.ops.exact else None, checked_ops
    )


def _check_lora_modules(options: TargetOptions) -> None:
    if (names := [each.name for each in options.lora_modules]) and not options.engine.enable_lora:
        raise StartupError("--lora-modules needs --enable-lora")
    if len(names) > MAX_ADAPTERS:
        raise StartupError(f"--lora-modules may have {MAX_ADAPTERS} adapters, not {len(names)}")
    names += {*options.served_model_names[1:]} - {*options.served_model_names[:1]}
    if repeated := [each for each in names if names.count(each) > 1]:
        raise StartupError(f"--lora-modules gives the name {repeated[0]!r} to a second model")


def _check_exactness(engine: Engine, invariance: InvarianceResult) -> bool:
    """Whether the text is exact. Raises StartupError if it is not, and no flag allows that."""
    if engine.ops.exact and not invariance.failures:
        return True
    cause = f"the {engine.ops.name} kernels are not batch-invariant here"
    if invariance.failures:
        cause += f": a row's bits differ in {', '.join(invariance.failures)}"
    if engine.options.exact and engine.options.kernels != "reference":
        others = "try other --kernels" if engine.device.type == "cpu" else "try --enforce-eager"
        raise StartupError(
            f"{cause}. To keep the text exact, {others}; to serve text that may vary with the "
            "batch, pass --no-exact"
        )
    logger.warning("the text is not exact, since %s", cause)
    return False
