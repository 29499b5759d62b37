"""Opens the checkpoint that a drafter's name stands for."""

from pathlib import Path

from draftwire.errors import StartupError
from draftwire_draft.heads import head_kind
from draftwire_draft.heads.interface import HeadKind
from draftwire_draft.heads.mtp import Mtp, require_mtp
from draftwire_draft.names import MTP
from draftwire_engine.checkpoint.interface import Checkpoint
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.options import EngineOptions


def open_draft(
    name: str, options: EngineOptions, target: Checkpoint | None, target_options: EngineOptions
) -> tuple[Checkpoint, type[HeadKind] | None]:
    """Also returns its kind of head, or None for a model. An MTP layer is in the target's files."""
    if name == MTP and not Path(name, "config.json").exists():
        if target is None:
            raise StartupError("mtp is a layer of the target, so it needs --target-model")
        require_mtp(target, target_options)
        return target, Mtp
    checkpoint = open_checkpoint(name, options)
    return checkpoint, head_kind(checkpoint, options)
