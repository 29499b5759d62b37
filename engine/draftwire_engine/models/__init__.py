"""Model families, by the architecture that a checkpoint's config names."""

from draftwire.errors import StartupError
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.config import read_architecture
from draftwire_engine.models.llama import Llama

_FAMILIES = {"LlamaForCausalLM": Llama}


def model_class(checkpoint: Checkpoint) -> type[Llama]:
    architecture = read_architecture(checkpoint)
    if architecture not in _FAMILIES:
        raise StartupError(
            f"{checkpoint.name} has the architecture {architecture}; "
            f"draftwire runs {', '.join(_FAMILIES)}"
        )
    return _FAMILIES[architecture]
