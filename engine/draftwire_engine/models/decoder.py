"""The pre-norm decoder that most families share. A family chooses the modules of its layers."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.config import LayerConfig
from draftwire_engine.kernels.interface import AuxLayers
from draftwire_engine.kv_layouts.pages import KvCache
from draftwire_engine.layers.basic import Attention, AttentionStyle, Mlp, Norm
from draftwire_engine.layers.experts import Moe, MoeLayout
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models.family import Family, Model

# Attention, or what takes its place. Its arguments are the rows, the batch and the layer's cache.
Mixer: TypeAlias = Callable[[Tensor, Batch, Any], Tensor]
FeedForward: TypeAlias = Callable[[Tensor], Tensor]


class DecoderFamily(Family):
    """In `attention` and `mlp`, `name` is that of the layer."""

    moe_name = "mlp"
    moe_layout = MoeLayout()

    @property
    def style(self) -> AttentionStyle:
        return AttentionStyle()

    def build(self, loader: Loader) -> Model:
        return _Decoder(self, loader)

    def norm(self, loader: Loader, name: str) -> Norm:
        return Norm(loader, name, self.config)

    def attention(self, loader: Loader, name: str, layer: LayerConfig) -> Mixer:
        return Attention(loader, f"{name}.self_attn", self.config, layer, self.style)

    def mlp(self, loader: Loader, name: str, layer: LayerConfig) -> FeedForward:
        if layer.moe:
            return Moe(loader, f"{name}.{self.moe_name}", self.config, layer, self.moe_layout)
        return Mlp(loader, f"{name}.mlp", self.config, layer)


class DecoderLayer:
    """Each norm also adds the output of the module before it into the residual stream."""

    def __init__(
        self, loader: Loader, name: str, family: DecoderFamily, layer: LayerConfig
    ) -> None:
        self._ops = loader.ops
        self.input_norm = family.norm(loader, f"{name}.input_layernorm")
        self.attention = family.attention(loader, name, layer)
        self._mlp_norm = family.norm(loader, f"{name}.post_attention_layernorm")
        self._mlp = family.mlp(loader, name, layer)
        self._scale = _factor(loader, family.config.multipliers.residual)

    def feed_forward(self, residual: Tensor, attended: Tensor) -> Tensor:
        """Adds `attended` into `residual`, and returns the MLP's output, not yet added."""
        return self._scaled(self._mlp(self._mlp_norm(residual, self._scaled(attended))))

    def _scaled(self, delta: Tensor) -> Tensor:
        if self._scale is not None:
            self._ops.multiply(delta, self._scale)
        return delta


def _factor(loader: Loader, value: float) -> Tensor | None:
    return None if value == 1 else torch.full((1,), float(value), device=loader.ops.device)


class _Decoder(Model):
    def __init__(self, family: DecoderFamily, loader: Loader) -> None:
        config, self._ops = family.config, loader.ops
        self._is_alone = loader.ranks.group.size == 1
        self._embedding = family.load_embedding(loader)
        self._embedding_scale = _factor(loader, family.embedding_scale)
        self._output = family.load_output(loader, self._embedding)
        self._logit_scale = _factor(loader, config.multipliers.logits)
        self._final_norm = family.norm(loader, f"{family.prefix}.norm")
        self._layers = [
            DecoderLayer(loader, f"{family.prefix}.layers.{index}", family, layer)
            for index, layer in enumerate(config.layers)
        ]

    def forward(
        self, batch: Batch, cache: KvCache, aux_layers: AuxLayers
    ) -> tuple[Tensor, list[Tensor]]:
        if self._is_alone:
            *states, final = self._ops.run_layers(self._states, batch, cache, aux_layers)
        else:  # `run_layers` replays recorded ops, and cannot record collectives.
            *states, final = self._states(batch, cache, aux_layers)
        logits = self._output(final.index_select(0, batch.output_rows))
        if self._logit_scale is not None:
            self._ops.multiply(logits, self._logit_scale)
        return logits, [*states, final][: len(aux_layers)]

    def _states(self, batch: Batch, cache: KvCache, aux_layers: AuxLayers) -> list[Tensor]:
        """The auxiliary hidden states, and then the final one."""
        residual, delta, states = self._embedding.rows(batch.token_ids), None, []
        if self._embedding_scale is not None:
            self._ops.multiply(residual, self._embedding_scale)
        for index, layer in enumerate(self._layers):
            x = layer.input_norm(residual, delta)
            if index in aux_layers:
                states.append(self._ops.copy(residual))
            delta = layer.feed_forward(residual, layer.attention(x, batch, cache.layers[index]))
        return [*states, self._final_norm(residual, delta)]
