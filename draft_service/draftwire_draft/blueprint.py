"""Describes a drafter's model without loading it, so that its memory can be counted."""

from pathlib import Path

from draftwire_draft.heads import head_kind
from draftwire_draft.heads.interface import HeadKind
from draftwire_draft.heads.loading import describe_head
from draftwire_draft.heads.mtp import Mtp, require_mtp
from draftwire_draft.names import MTP
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.footprint import Blueprint
from draftwire_engine.gguf.checkpoint import open_checkpoint
from draftwire_engine.options import EngineOptions


def draft_blueprint(name: str, target: Checkpoint, options: EngineOptions) -> Blueprint:
    if name == MTP and not Path(name, "config.json").exists():
        require_mtp(target, options)
        return _of_head(target, Mtp, target, options)
    checkpoint = open_checkpoint(name, options)
    if kind := head_kind(checkpoint, options):
        return _of_head(checkpoint, kind, target, options)
    return Blueprint.of_model(checkpoint, options)


def _of_head(
    checkpoint: Checkpoint, kind: type[HeadKind], target: Checkpoint, options: EngineOptions
) -> Blueprint:
    head, config, build = describe_head(checkpoint, kind, target, options)
    return Blueprint(checkpoint, config, head.page_layouts, build)
