"""The drafters, and the choice among them.

All but ngram are imported on use, because they import torch.
"""

import logging
from dataclasses import replace
from pathlib import Path

from draftwire.errors import StartupError
from draftwire_draft.drafters.interface import Drafter
from draftwire_draft.drafters.ngram import NgramDrafter
from draftwire_draft.names import AUTO, MTP, NGRAM
from draftwire_engine.options import EngineOptions

logger = logging.getLogger(__name__)


def load_drafter(
    name: str,
    options: EngineOptions,
    *,
    target_model: str | None = None,
    share_recycled_tokens: bool = False,
) -> Drafter:
    target_options = replace(
        options, revision=options.target_revision, hf_overrides=options.target_hf_overrides
    )
    if name == AUTO and target_model and not share_recycled_tokens:
        from draftwire_draft.mtp_probe import has_mtp

        try:
            if has_mtp(target_model, target_options):
                return _load_mtp(target_model, target_options)
        except StartupError as error:
            logger.warning("drafting with ngram, and not with the MTP layer: %s", error)
    if name in (AUTO, NGRAM):
        return NgramDrafter(options.max_model_len, shares_recycled=share_recycled_tokens)
    if name == MTP and not Path(name, "config.json").exists():
        if target_model is None:
            raise StartupError("mtp is a layer of the target, so it needs --target-model")
        return _load_mtp(target_model, target_options)
    from draftwire_draft.drafters.head import HeadDrafter
    from draftwire_draft.drafters.model import ModelDrafter
    from draftwire_draft.heads import head_kind
    from draftwire_engine.gguf.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(name, options)
    if not (kind := head_kind(checkpoint, options)):
        return ModelDrafter(checkpoint, options)
    if target_model is None:
        raise StartupError(f"{checkpoint.name} is a head, so it needs --target-model")
    target = open_checkpoint(target_model, target_options)
    return HeadDrafter(checkpoint.name, checkpoint, kind, target, options)


def _load_mtp(target_model: str, options: EngineOptions) -> Drafter:
    from draftwire_draft.drafters.head import HeadDrafter
    from draftwire_draft.heads.mtp import Mtp, require_mtp
    from draftwire_engine.gguf.checkpoint import open_checkpoint

    target = open_checkpoint(target_model, options)
    require_mtp(target, options)
    return HeadDrafter(MTP, target, Mtp, target, options)
