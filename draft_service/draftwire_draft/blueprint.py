"""Describes a drafter's model without loading it, so that its memory can be counted."""

from draftwire_draft.heads.loading import describe_head
from draftwire_draft.heads.opening import open_draft
from draftwire_engine.checkpoint.interface import Checkpoint
from draftwire_engine.footprint import Blueprint
from draftwire_engine.options import EngineOptions


def draft_blueprint(name: str, target: Checkpoint, options: EngineOptions) -> Blueprint[object]:
    checkpoint, kind = open_draft(name, options, target, options)
    if not kind:
        return Blueprint.of_model(checkpoint, options)
    _, blueprint = describe_head(checkpoint, kind, target, options)
    return blueprint
