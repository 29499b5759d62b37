"""The drafters, and the choice among them.

All but ngram are imported on use, because they import torch.
"""

from draftwire.errors import StartupError
from draftwire_draft.drafters.ngram import NgramDrafter
from draftwire_draft.interface import Drafter
from draftwire_draft.names import MTP, NGRAM
from draftwire_engine.options import EngineOptions


def load_drafter(name: str, options: EngineOptions, *, target_model: str | None = None) -> Drafter:
    if name == NGRAM:
        return NgramDrafter()
    from draftwire_draft.drafters.head import HeadDrafter
    from draftwire_draft.drafters.model import ModelDrafter
    from draftwire_draft.heads.opening import open_draft
    from draftwire_engine.checkpoint.opening import open_checkpoint

    target = open_checkpoint(target_model, options.of_target) if target_model else None
    checkpoint, kind = open_draft(name, options, target, options.of_target)
    if not kind:
        return ModelDrafter(checkpoint, options, target)
    if target is None:
        raise StartupError(f"{checkpoint.name} is a head, so it needs --target-model")
    if checkpoint is target:
        return HeadDrafter(MTP, target, kind, target, options.of_target)
    return HeadDrafter(checkpoint.name, checkpoint, kind, target, options)
