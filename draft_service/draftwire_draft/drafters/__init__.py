"""The drafters, and the choice among them.

All but ngram are imported on use, because they import torch.
"""

from dataclasses import replace
from pathlib import Path

from draftwire.errors import StartupError
from draftwire_draft.drafters.interface import Drafter
from draftwire_draft.drafters.ngram import NgramDrafter
from draftwire_draft.names import MTP, NGRAM
from draftwire_engine.options import EngineOptions


def load_drafter(name: str, options: EngineOptions, *, target_model: str | None = None) -> Drafter:
    if name == NGRAM:
        return NgramDrafter()
    from draftwire_draft.drafters.head import HeadDrafter
    from draftwire_draft.drafters.model import ModelDrafter
    from draftwire_draft.heads import head_kind
    from draftwire_draft.heads.mtp import Mtp, require_mtp
    from draftwire_engine.gguf.checkpoint import open_checkpoint

    target_options = replace(
        options, revision=options.target_revision, hf_overrides=options.target_hf_overrides
    )
    target = open_checkpoint(target_model, target_options) if target_model else None
    if name == MTP and not Path(name, "config.json").exists():
        if target is None:
            raise StartupError("mtp is a layer of the target, so it needs --target-model")
        require_mtp(target, target_options)
        return HeadDrafter(MTP, target, Mtp, target, target_options)
    checkpoint = open_checkpoint(name, options)
    if not (kind := head_kind(checkpoint, options)):
        return ModelDrafter(checkpoint, options, target)
    if target is None:
        raise StartupError(f"{checkpoint.name} is a head, so it needs --target-model")
    return HeadDrafter(checkpoint.name, checkpoint, kind, target, options)
