"""The drafters, and the choice among them."""

from draftwire_draft.drafters.interface import Drafter
from draftwire_draft.drafters.ngram import NgramDrafter
from draftwire_engine.options import EngineOptions


def load_drafter(
    name: str,
    options: EngineOptions,
    *,
    target_model: str | None = None,
    share_recycled_tokens: bool = False,
) -> Drafter:
    if name == NgramDrafter.name:
        return NgramDrafter(options.max_model_len, shares_recycled=share_recycled_tokens)
    # Imported here because they import torch, which ngram does not need.
    from draftwire_draft.drafters.head import HeadDrafter
    from draftwire_draft.drafters.model import ModelDrafter
    from draftwire_draft.heads import head_kind
    from draftwire_engine.gguf.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(name, options)
    if kind := head_kind(checkpoint, options):
        return HeadDrafter(checkpoint, kind, target_model, options)
    return ModelDrafter(checkpoint, options)
