"""The drafters, and the choice among them."""

from draftwire_draft.drafters.interface import Drafter
from draftwire_draft.drafters.ngram import NgramDrafter
from draftwire_engine.options import EngineOptions


def load_drafter(name: str, options: EngineOptions) -> Drafter:
    if name == NgramDrafter.name:
        return NgramDrafter(options.max_model_len)
    # Imported here because it brings torch, which lookup does without.
    from draftwire_draft.drafters.model import ModelDrafter

    return ModelDrafter(name, options)
