"""Describes a drafter's model without loading it, so that its memory can be counted."""

from dataclasses import replace
from pathlib import Path

from draftwire_draft.heads import head_kind
from draftwire_draft.heads.interface import HeadKind
from draftwire_draft.heads.mtp import Mtp, require_mtp
from draftwire_draft.names import MTP
from draftwire_engine.checkpoint import Checkpoint, reading
from draftwire_engine.config import read_fields
from draftwire_engine.footprint import Blueprint
from draftwire_engine.gguf.checkpoint import open_checkpoint
from draftwire_engine.loader import Loader
from draftwire_engine.models import read_family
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
    family = read_family(target, options.dtype)
    with reading(f"{checkpoint.name} as a head for {target.name}"):
        head = kind(read_fields(checkpoint), family)

    def build(loader: Loader) -> object:
        is_dummy = options.load_format == "dummy"
        return head.build(loader, loader if is_dummy else loader.reading_from(target))

    theirs = family.config
    config = replace(head.config, dtype=theirs.dtype, max_positions=theirs.max_positions)
    return Blueprint(checkpoint, config, head.page_layouts, build)
