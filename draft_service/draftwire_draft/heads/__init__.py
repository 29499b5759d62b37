"""The kinds of draft head, and which one a checkpoint is. An MTP layer is part of its target."""

from draftwire.errors import StartupError
from draftwire_draft.heads.dflash import DFlash
from draftwire_draft.heads.dflash2 import DFlash2
from draftwire_draft.heads.dspark import DSpark
from draftwire_draft.heads.eagle import Eagle
from draftwire_draft.heads.eagle3 import Eagle3
from draftwire_draft.heads.gemma_assistant import GemmaAssistant
from draftwire_draft.heads.interface import HeadKind
from draftwire_engine.checkpoint.interface import Checkpoint
from draftwire_engine.models.hf_config import architecture_in
from draftwire_engine.options import EngineOptions

_BY_SPECULATORS_TYPE: dict[str, type[HeadKind]] = {
    "eagle3": Eagle3,
    "dflash": DFlash,
    "dflash2": DFlash2,
    "dspark": DSpark,
}
_BY_ARCHITECTURE: dict[str, type[HeadKind]] = {
    "LlamaForCausalLMEagle": Eagle,
    "EagleLlamaForCausalLM": Eagle,
    "LlamaForCausalLMEagle3": Eagle3,
    "Eagle3LlamaForCausalLM": Eagle3,
    "Eagle3Qwen3ForCausalLM": Eagle3,
    "Qwen3Eagle3Model": Eagle3,
    "Gemma4Eagle3Model": Eagle3,
    "DFlashDraftModel": DFlash,
    "DFlash2DraftModel": DFlash2,
    "DSparkDraftModel": DSpark,
    "Qwen3DSparkModel": DSpark,
    "Gemma4DSparkModel": DSpark,
    "Gemma4AssistantForCausalLM": GemmaAssistant,
    "Gemma4UnifiedAssistantForCausalLM": GemmaAssistant,
}
_PLAIN_MODELS = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


def head_kind(checkpoint: Checkpoint, options: EngineOptions) -> type[HeadKind] | None:
    """Returns None for a whole draft model."""
    fields = checkpoint.fields
    if name := fields.get("speculators_model_type"):
        if str(name) not in _BY_SPECULATORS_TYPE:
            raise StartupError(
                f"{checkpoint.name} is a speculators head of type {name}; "
                f"draftwire runs {', '.join(_BY_SPECULATORS_TYPE)}"
            )
        return _BY_SPECULATORS_TYPE[name]
    architecture = architecture_in(fields)
    # EAGLE's authors give their heads the config of a whole model, so only the tensors tell.
    if (
        architecture in _PLAIN_MODELS
        and options.load_format != "dummy"
        and checkpoint.has("fc.weight")
    ):
        return Eagle3 if checkpoint.has("norm.weight") else Eagle
    return _BY_ARCHITECTURE.get(architecture)
