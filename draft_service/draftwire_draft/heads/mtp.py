"""The target's own MTP (NextN) layer: one more of its decoder layers, which drafts as EAGLE does.

It takes the target's hidden state after the final norm, and feeds back its own after its norm.
"""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from draftwire.errors import StartupError
from draftwire_draft.heads.interface import Extend, Fields, Guess, Head, HeadKind
from draftwire_draft.mtp_probe import declared_layers
from draftwire_engine.batch import Batch
from draftwire_engine.checkpoint.interface import Checkpoint
from draftwire_engine.kv_layouts.pages import KvCache, PageLayout
from draftwire_engine.layers.attention import Attention
from draftwire_engine.layers.latent_attention import LatentAttention
from draftwire_engine.layers.linear import load_linear
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.sparse_attention import SparseAttention
from draftwire_engine.models import read_family
from draftwire_engine.models.decoder import DecoderLayer
from draftwire_engine.models.family import ROTARY_BUFFERS, Family
from draftwire_engine.options import EngineOptions
from draftwire_engine.unsupported import refuse_if


def require_mtp(target: Checkpoint, options: EngineOptions) -> None:
    if not declared_layers(target.fields):
        raise StartupError(f"{target.name} has no MTP layer: its config declares none")
    family = read_family(target, options)
    if not (layout := family.mtp()):
        raise StartupError(f"draftwire does not run the MTP layers of a {family.config.family}")
    name = f"{layout.projection}.weight"
    if options.load_format != "dummy" and not target.has(name):
        raise StartupError(
            f"{target.name} has no MTP layer: its config declares one, but its files lack {name}"
        )


class Mtp(HeadKind):
    """Of several layers, the first drafts every token."""

    def __init__(self, fields: Fields, target: Family) -> None:
        super().__init__(fields, target)
        if not (layout := target.mtp()):
            raise ValueError("it has no MTP layer")
        dedicated = "mtp_use_dedicated_embeddings"
        refuse_if(dedicated, getattr(target.source, dedicated, False))
        self.layout, self.unneeded = layout, f"{ROTARY_BUFFERS}|{layout.others}"
        self.config = replace(target.config, layers=(layout.layer,))
        self.state_layers = [len(target.config.layers)]

    @property
    def page_layouts(self) -> list[PageLayout]:
        return self.config.page_layouts

    def build(self, own: Loader, targets: Loader) -> Head:
        return _Mtp(self, own)


class _Mtp(Head):
    def __init__(self, kind: Mtp, loader: Loader) -> None:
        family, layout, hidden = kind.target, kind.layout, kind.config.hidden_size
        self._embedding_norm = family.norm(loader, layout.embedding_norm)
        self._hidden_norm = family.norm(loader, layout.hidden_norm)
        self._project = load_linear(loader, layout.projection, 2 * hidden, hidden)
        layer = family.load_layer(loader, layout.decoder_layer, layout.layer)
        self._layer = cast(DecoderLayer[Attention | LatentAttention], layer)
        self._shares_selection = layout.shares_selection
        self._final_norm = family.norm(loader, layout.final_norm)
        self._embedding = family.load_embedding(loader)
        self._output = family.load_output(loader, self._embedding)

    def read(self, batch: Batch, aux_hidden_states: Tensor, cache: KvCache) -> None:
        x = self._layer.input_norm(self._residual(batch, aux_hidden_states))
        self._layer.mixer.store(x, batch, cache.layers[0])

    def begin(
        self, roots: Batch, aux_hidden_states: Tensor, cache: KvCache
    ) -> tuple[Guess, Extend]:
        [pages] = cache.layers
        first = self._step(pages, roots, aux_hidden_states)
        if not self._shares_selection:
            return first, partial(self._step, pages)
        selection = cast(SparseAttention, self._layer.mixer).selection
        of_roots = cast(Tensor, selection.slots)[roots.output_rows]

        def extend(nodes: Batch, states: Tensor) -> Guess:
            selection.slots = of_roots.repeat_interleave(len(states) // len(of_roots), dim=0)
            return self._step(pages.latent, nodes, states)

        return first, extend

    def _residual(self, batch: Batch, states: Tensor) -> Tensor:
        embedded = self._embedding_norm(self._embedding.rows(batch.token_ids))
        return self._project(torch.cat([embedded, self._hidden_norm(states)], dim=1))

    def _step(self, pages: Any, batch: Batch, states: Tensor) -> Guess:
        layer, residual = self._layer, self._residual(batch, states)
        attended = layer.mixer(layer.input_norm(residual), batch, pages)
        residual = residual[batch.output_rows]
        x = self._final_norm(residual, layer.after_mixer(residual, attended[batch.output_rows]))
        return Guess(self._output(x), x)
