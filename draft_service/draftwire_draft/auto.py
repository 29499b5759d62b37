"""Chooses the drafter for `auto`. No drafter can change the text, so only speed is at stake."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from draftwire.errors import StartupError
from draftwire_draft.mtp_probe import has_mtp
from draftwire_draft.names import MTP, NGRAM
from draftwire_draft.target_probe import TargetFacts, probe_target, weight_bytes
from draftwire_engine.checkpoint import hub
from draftwire_engine.options import EngineOptions

if TYPE_CHECKING:
    from draftwire_draft.interface import Drafter

logger = logging.getLogger(__name__)

Started = TypeVar("Started")

# How many times a draft's bytes the target must read in a pass. SmolLM2-135M pays for
# SmolLM2-1.7B at Q3_K_M, where that is 6.4, and not for SmolLM2-360M, where it is 5.4.
_MIN_SIZE_RATIO = 6


class Draft(NamedTuple):
    name: str
    weights: float


_FOR_ANY_TARGET = Draft("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6)
_LLAMA_3 = Draft("meta-llama/Llama-3.2-1B-Instruct", 1236e6)
_QWEN_2 = Draft("Qwen/Qwen2.5-0.5B-Instruct", 494e6)
_QWEN_2_CODER = Draft("Qwen/Qwen2.5-Coder-0.5B-Instruct", 494e6)
_QWEN_3 = Draft("Qwen/Qwen3-0.6B", 596e6)
_GEMMA_3 = Draft("google/gemma-3-270m-it", 268e6)
_GEMMA_4_BY_HIDDEN_SIZE = {
    1536: Draft("google/gemma-4-E2B-it-assistant", 78e6),
    2560: Draft("google/gemma-4-E4B-it-assistant", 79e6),
    2816: Draft("google/gemma-4-26B-A4B-it-assistant", 420e6),
    3840: Draft("google/gemma-4-12B-it-assistant", 423e6),
    5376: Draft("google/gemma-4-31B-it-assistant", 470e6),
}
_LLAMA_3_VOCAB, _QWEN_VOCABS = 128_256, (151_936, 152_064)


class Choice(NamedTuple):
    name: str
    revision: str | None = None  # The commit whose files are cached.


def choose_draft(model: str, options: EngineOptions, draft_device: str) -> Choice:
    """`options` are the target's. It never fails, and logs one line if it passes a draft over."""
    if has_mtp(model, options):
        return Choice(MTP)
    if options.load_format == "dummy":  # No draft can guess what random weights will say.
        return Choice(NGRAM)
    try:
        target = probe_target(model, options)
    except Exception as error:  # If the model is at fault, its target will explain.
        logger.info("drafting with ngram, since %s has no known size: %r", model, error)
        return Choice(NGRAM)
    choice, faults = Choice(NGRAM), []
    may_download = may_use_hub(model)
    for name in _candidates(model, target, replace(options, device=draft_device)):
        snapshot = hub.find_cached_safetensors(name)
        if not snapshot and may_download:
            try:
                snapshot = hub.download_safetensors(name)
            except StartupError as error:
                faults.append(str(error))
                may_download = not isinstance(error, hub.Unreachable)
        if snapshot:
            choice = Choice(name, snapshot.name)
            break
        if not faults:
            faults.append(f"--draft {name} would download a draft that can double the speed")
    if faults:
        logger.warning("drafting with %s: %s", choice.name, "; ".join(faults))
    return choice


def load_chosen_draft(target_model: str | None, options: EngineOptions) -> "Drafter":
    """`options` are the draft service's own. A draft that fails to load gives ngram."""
    from draftwire_draft.drafters import load_drafter

    load_ngram = partial(load_drafter, NGRAM, options)
    if not target_model:
        return load_ngram()
    name, revision = choose_draft(target_model, options.of_target, options.device)

    def load() -> "Drafter":
        with nullcontext() if may_use_hub(target_model) else hub.offline():
            pinned = replace(options, revision=revision)
            return load_drafter(name, pinned, target_model=target_model)

    return start_or_fall_back(name, load, load_ngram)


def may_use_hub(model: str) -> bool:
    """A user who names a local model does not expect its draft to come over the network."""
    return hub.is_hub_id(model)


def start_or_fall_back(
    name: str,
    start: Callable[[], Started],
    start_ngram: Callable[[], Started],
    is_fatal: Callable[[Exception], bool] = lambda _: False,
) -> Started:
    """The user did not ask for the draft `name`, so its failure costs only a line in the log."""
    try:
        return start()
    except Exception as error:
        if is_fatal(error):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        logger.warning("drafting with ngram, and not with %s: %s", name, cause)
    return start_ngram()


def _candidates(model: str, target: TargetFacts, options: EngineOptions) -> Iterator[str]:
    """The drafts that are small enough to pay, best first."""
    size = weight_bytes(options, 1 if _is_on_cpu(options) else 2)  # On a CPU a draft is int8.
    for draft in (_sibling(model, target), _FOR_ANY_TARGET):
        if draft and draft.weights * size * _MIN_SIZE_RATIO <= target.pass_bytes:
            yield draft.name


def _sibling(model: str, target: TargetFacts) -> Draft | None:
    """Matches by shape and not name, so that a fine-tune, a folder and a GGUF find theirs too."""
    if target.family.startswith("gemma4"):
        return _GEMMA_4_BY_HIDDEN_SIZE.get(target.hidden_size)
    if target.family.startswith("gemma3"):
        return _GEMMA_3
    if target.family == "llama" and target.vocab_size == _LLAMA_3_VOCAB:
        return _LLAMA_3
    if target.family == "qwen2" and target.vocab_size in _QWEN_VOCABS:
        return _QWEN_2_CODER if "-coder" in model.lower() else _QWEN_2
    if target.family.startswith("qwen3") and target.vocab_size in _QWEN_VOCABS:
        return _QWEN_3
    return None


def _is_on_cpu(options: EngineOptions) -> bool:
    """Only torch knows what `auto` will pick, and it takes seconds to import."""
    if options.device != "auto":
        return options.device == "cpu"
    is_hidden = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_gpu = Path("/dev/nvidiactl").exists() and not is_hidden
    return not (has_gpu and options.kernels in ("auto", "triton"))
