"""Loads a head, with the tensors that it borrows from its target and no others."""

from dataclasses import replace
from itertools import pairwise

from draftwire.errors import StartupError
from draftwire_draft.heads.interface import Head, HeadKind
from draftwire_engine.checkpoint import Checkpoint, reading
from draftwire_engine.config import read_fields
from draftwire_engine.engine import Runtime
from draftwire_engine.loader import Loader
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions

# These follow from other tensors, or from the config.
_REDUNDANT = ("t2d", "rotary_emb.inv_freq")


def load_head(
    checkpoint: Checkpoint, kind: type[HeadKind], target: Checkpoint, options: EngineOptions
) -> tuple[HeadKind, Runtime[Head]]:
    family, fields = read_family(target, options.dtype), read_fields(checkpoint)
    with reading(f"{checkpoint.name} as a head for {target.name}"):
        head = kind(fields, family)
        layers = [-1, *head.state_layers, len(family.config.layers) + 1]
        if any(type(later) is not int or earlier >= later for earlier, later in pairwise(layers)):
            raise ValueError(
                f"it reads the states that enter layers {head.state_layers}, which must rise "
                f"and lie within the target's {len(family.config.layers)}"
            )
    is_dummy = options.load_format == "dummy"

    def build(loader: Loader) -> Head:
        return head.build(loader, loader if is_dummy else loader.reading_from(target))

    # Training often leaves a head in f32, and with a context that only says how long its data was.
    config = replace(
        head.config, dtype=family.config.dtype, max_positions=family.config.max_positions
    )
    runtime = Runtime(checkpoint, replace(options, is_draft=True), config, head.kv_shapes, build)
    if unused := [] if is_dummy else [n for n in checkpoint.unread if not n.endswith(_REDUNDANT)]:
        names = ", ".join(unused[:8])
        raise StartupError(f"{checkpoint.name} has tensors that its config has no use for: {names}")
    return head, runtime
