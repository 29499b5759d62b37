"""Loads a head, with the tensors that it borrows from its target and no others."""

from dataclasses import replace
from itertools import pairwise

from draftwire_draft.heads.interface import Head, HeadKind
from draftwire_engine.checkpoint.interface import Checkpoint, reading
from draftwire_engine.engine import Runtime
from draftwire_engine.footprint import Blueprint
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from draftwire_engine.unsupported import refuse_if


def load_head(
    checkpoint: Checkpoint, kind: type[HeadKind], target: Checkpoint, options: EngineOptions
) -> tuple[HeadKind, Runtime[Head]]:
    head, blueprint = describe_head(checkpoint, kind, target, options)
    return head, Runtime(blueprint, replace(options, is_draft=True))


def describe_head(
    checkpoint: Checkpoint, kind: type[HeadKind], target: Checkpoint, options: EngineOptions
) -> tuple[HeadKind, Blueprint[Head]]:
    """Reads no weight."""
    family, fields = read_family(target, options), checkpoint.fields
    with reading(f"{checkpoint.name} as a head for {target.name}"):
        head = kind(fields, family)
        layers = [-1, *head.state_layers, len(family.config.layers) + 1]
        if any(type(later) is not int or earlier >= later for earlier, later in pairwise(layers)):
            raise ValueError(
                f"it reads the hidden states that enter layers {head.state_layers}, which must "
                f"rise and lie within the target's {len(family.config.layers)}"
            )
        # vLLM would embed the mask token with it.
        refuse_if("mask_embedding.pt", head.block_rows and checkpoint.fetch("mask_embedding.pt"))
    is_dummy = options.load_format == "dummy"

    def build(loader: Loader) -> Head:
        return head.build(loader, loader if is_dummy else loader.reading_from(target))

    # A head is often saved in f32, and with the length of its training data as its context.
    config = replace(
        head.config, dtype=family.config.dtype, max_positions=family.config.max_positions
    )
    return head, Blueprint(checkpoint, config, head.page_layouts, build, head.unneeded)
