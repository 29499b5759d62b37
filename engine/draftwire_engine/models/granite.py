"""Granite, dense or with experts: a Llama with four constant multipliers."""

from dataclasses import replace

from draftwire_engine.config import LayerConfig, ModelConfig, MoeConfig, Multipliers
from draftwire_engine.loader import Loader
from draftwire_engine.models.decoder import FeedForward
from draftwire_engine.models.experts import Moe, MoeLayout
from draftwire_engine.models.llama import Llama


class Granite(Llama):
    def _configure(self) -> ModelConfig:
        source = self.source
        multipliers = Multipliers(
            source.embedding_multiplier,
            source.attention_multiplier,
            source.residual_multiplier,
            1 / source.logits_scaling,
        )
        return replace(super()._configure(), multipliers=multipliers)


class GraniteMoe(Granite):
    moe_layout = MoeLayout("router.layer", stacked=("input_linear.weight", "output_linear.weight"))

    def _moe(self, index: int) -> MoeConfig:
        source = self.source
        return MoeConfig(
            source.num_local_experts, source.num_experts_per_tok, source.intermediate_size
        )

    def mlp(self, loader: Loader, name: str, layer: LayerConfig) -> FeedForward:
        return Moe(loader, f"{name}.block_sparse_moe", self.config, layer, self.moe_layout)
