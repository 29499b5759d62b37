"""Mistral, a Llama whose layers may have a sliding window, and its descendants."""

from typing import Any

import torch
from torch import Tensor

from draftwire.tree import MAX_DRAFT_NODES
from draftwire_engine.batch import Batch
from draftwire_engine.config import LayerConfig, ModelConfig, MoeConfig
from draftwire_engine.kernels.interface import Matrix
from draftwire_engine.kv_layouts.pages import LayerCache
from draftwire_engine.layers.attention import Attention
from draftwire_engine.layers.experts import MoeLayout
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models.decoder import Decoder, Mixer
from draftwire_engine.models.family import LLAVA_PREFIX, WRAPPED_PREFIX
from draftwire_engine.models.hf_config import local_experts, windows_by_type
from draftwire_engine.models.llama import Llama
from draftwire_engine.unsupported import refuse_if


class Mistral(Llama):
    def _windows(self) -> list[int]:
        if self.source.model_type == "ministral":
            return windows_by_type(self.source)
        return [self.source.sliding_window or 0] * int(self.source.num_hidden_layers)


class Mixtral(Mistral):
    moe_name = "block_sparse_moe"
    moe_layout = MoeLayout(projections=("w1", "w3", "w2"))

    def _moe(self, index: int) -> MoeConfig:
        return local_experts(self.source)


class Ministral3(Mistral):
    """Its queries grow with their position, as Llama 4's do."""

    _query_scales: Matrix | None = None

    def build(self, loader: Loader) -> Decoder:
        if self.source.model_type == "ministral3":
            positions = self.config.max_positions + MAX_DRAFT_NODES
            self._query_scales = loader.pack([_scales(self.source.rope_parameters, positions)])
        return super().build(loader)

    def mixer(self, loader: Loader, name: str, layer: LayerConfig) -> Mixer:
        attention = Attention(loader, f"{name}.self_attn", self.config, layer, self.style)
        if (table := self._query_scales) is None:
            return attention
        ops = loader.ops

        def scaled(x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
            queries, scales = attention.store(x, batch, cache), ops.embed(table, batch.positions)
            ops.multiply(queries, scales[:, None])
            return attention.attend(queries, batch, cache)

        return scaled


def _scales(rope: dict[str, Any], positions: int) -> Tensor:
    """Tabulates each position's query scale, since a replayed pass can call only the ops."""
    spans = torch.arange(positions) // int(rope["original_max_position_embeddings"])
    return 1 + float(rope["llama_4_scaling_beta"]) * spans[:, None].float().log1p()


class Mistral3(Ministral3):
    """Only its text model is read, which is a Mistral or a Ministral 3."""

    prefix, other_prefix = LLAVA_PREFIX, WRAPPED_PREFIX

    def _configure(self) -> ModelConfig:
        kind = self.source.model_type
        refuse_if(f"a text model of type {kind}", kind not in ("mistral", "ministral3"))
        return super()._configure()

    @property
    def unneeded(self) -> str:
        return rf"{super().unneeded}|^(model\.)?(vision_tower|multi_modal_projector)\."
