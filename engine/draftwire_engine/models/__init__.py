"""Model families, by the architecture that a checkpoint's config names."""

from transformers import AutoConfig

from draftwire.errors import StartupError
from draftwire_engine.checkpoint import Checkpoint, reading
from draftwire_engine.config import architecture_in, read_fields
from draftwire_engine.models.family import Family
from draftwire_engine.models.gemma4 import Gemma4, MultimodalGemma4
from draftwire_engine.models.llama import Llama
from draftwire_engine.models.mistral import Mistral
from draftwire_engine.models.qwen import Qwen2, Qwen3

_FAMILIES: dict[str, type[Family]] = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4ForConditionalGeneration": MultimodalGemma4,
    "Gemma4UnifiedForCausalLM": Gemma4,
    "Gemma4UnifiedForConditionalGeneration": MultimodalGemma4,
}


def read_family(checkpoint: Checkpoint, dtype: str = "auto") -> Family:
    architecture = architecture_in(read_fields(checkpoint))
    if architecture not in _FAMILIES:
        raise StartupError(
            f"{checkpoint.name} has the architecture {architecture}; "
            f"draftwire runs {', '.join(_FAMILIES)}"
        )
    with reading(f"the config of {checkpoint.name}"):
        source = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        return _FAMILIES[architecture](source, dtype)
