"""Granite 4: most layers have Mamba-2 in place of attention, and all have a shared MLP."""

from dataclasses import replace

from draftwire_engine.config import LayerConfig, ModelConfig, MoeConfig
from draftwire_engine.kv_layouts.delta_net import MambaShape
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.mamba import Mamba2, check_mamba
from draftwire_engine.layers.mlp import Mlp
from draftwire_engine.layers.rotary import NO_ROPE
from draftwire_engine.models.decoder import FeedForward, Mixer
from draftwire_engine.models.granite import GraniteMoe
from draftwire_engine.unsupported import refuse_if


class GraniteHybrid(GraniteMoe):
    def _configure(self) -> ModelConfig:
        config = super()._configure()
        kinds = self.source.layer_types
        return replace(config, layers=tuple(map(self._layer, config.layers, kinds)))

    def _layer(self, layer: LayerConfig, kind: str) -> LayerConfig:
        source = self.source
        rope = layer.rope if source.position_embedding_type == "rope" else NO_ROPE
        layer = replace(layer, rope=rope, intermediate_size=source.shared_intermediate_size)
        if kind == "full_attention":
            return layer
        refuse_if(kind, kind != "linear_attention")
        check_mamba(source.hidden_act, source.mamba_proj_bias, source.time_step_limit)
        heads = source.mamba_n_groups, source.mamba_n_heads
        dims = source.mamba_d_state, source.mamba_d_head
        return replace(layer, pages=MambaShape(*heads, *dims, source.mamba_d_conv))

    def _moe(self, index: int) -> MoeConfig | None:
        moe = super()._moe(index) if self.source.num_local_experts else None
        return moe and replace(moe, shared_size=self.source.shared_intermediate_size)

    def mixer(self, loader: Loader, name: str, layer: LayerConfig) -> Mixer:
        if isinstance(layer.pages, MambaShape):
            name, has_bias = f"{name}.mamba", self.source.mamba_conv_bias
            return Mamba2(loader, name, self.config, layer.pages, has_convolution_bias=has_bias)
        return super().mixer(loader, name, layer)

    def mlp(self, loader: Loader, name: str, layer: LayerConfig) -> FeedForward:
        modules = {"fused": "input_linear", "down": "output_linear"}
        shared = Mlp(loader, f"{name}.shared_mlp", self.config, layer.intermediate_size, **modules)
        return self._experts(loader, name, layer.moe, shared) if layer.moe else shared
