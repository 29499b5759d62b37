"""Granite, dense or with experts: a Llama with four constant multipliers."""

from dataclasses import replace

from draftwire_engine.config import ModelConfig, MoeConfig, Multipliers
from draftwire_engine.layers.attention import AttentionStyle
from draftwire_engine.layers.experts import MoeLayout
from draftwire_engine.models.hf_config import local_experts
from draftwire_engine.models.llama import Llama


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
    moe_name = "block_sparse_moe"
    moe_layout = MoeLayout("router.layer", stacked=("input_linear.weight", "output_linear.weight"))

    def _moe(self, index: int) -> MoeConfig | None:
        return local_experts(self.source)
