"""Granite, dense or with experts: a Llama with four constant multipliers."""

from dataclasses import replace

from draftwire_engine.config import LayerConfig, ModelConfig, MoeConfig, Multipliers
from draftwire_engine.layers.attention import AttentionStyle
from draftwire_engine.layers.experts import Moe, MoeLayout
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.mlp import Mlp
from draftwire_engine.models.decoder import FeedForward
from draftwire_engine.models.hf_config import local_experts
from draftwire_engine.models.llama import Llama

_PUBLISHED = MoeLayout("router.layer", stacked=("input_linear.weight", "output_linear.weight"))
_RENAMED = MoeLayout("router")  # transformers has these names in memory, and may save them.


class Granite(Llama):
    reads_attention_bias = True

    @property
    def style(self) -> AttentionStyle:
        has_bias, scale = self.source.attention_bias, self.source.attention_multiplier
        return AttentionStyle(has_bias=has_bias, has_output_bias=has_bias, scale=scale)

    def _configure(self) -> ModelConfig:
        source = self.source
        multipliers = Multipliers(
            source.embedding_multiplier,
            source.residual_multiplier,
            1 / source.logits_scaling,
        )
        return replace(super()._configure(), multipliers=multipliers)


class GraniteMoe(Granite):
    def _moe(self, index: int) -> MoeConfig | None:
        return local_experts(self.source)

    def mlp(self, loader: Loader, name: str, layer: LayerConfig) -> FeedForward:
        assert layer.moe
        return self._experts(loader, name, layer.moe)

    def _experts(self, loader: Loader, name: str, moe: MoeConfig, shared: Mlp | None = None) -> Moe:
        name = f"{name}.block_sparse_moe"
        layout = _RENAMED if loader.stores(f"{name}.{_RENAMED.stacked[0]}") else _PUBLISHED
        return Moe(loader, name, self.config, moe, layout, shared)
