"""The drafters, and the choice among them."""

from draftwire.errors import StartupError
from draftwire_draft.drafters.interface import Drafter
from draftwire_draft.drafters.ngram import NgramDrafter
from draftwire_engine.options import EngineOptions


def load_drafter(
    name: str, options: EngineOptions, *, share_recycled_tokens: bool = False
) -> Drafter:
    if name == NgramDrafter.name:
        return NgramDrafter(options.max_model_len, shares_opinions=share_recycled_tokens)
    if share_recycled_tokens:
        raise StartupError("--share-recycled-tokens is for the ngram drafter, not a draft model")
    # Imported here because it brings torch, which lookup does without.
    from draftwire_draft.drafters.model import ModelDrafter

    return ModelDrafter(name, options)
