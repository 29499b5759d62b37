"""Nemotron-H and Nemotron 3. Each layer is only one of Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from draftwire_engine.config import Activation, LayerConfig, ModelConfig, MoeConfig
from draftwire_engine.kv_layouts.delta_net import MambaShape
from draftwire_engine.kv_layouts.pages import KvShape
from draftwire_engine.layers.attention import Attention
from draftwire_engine.layers.experts import Moe, MoeLayout
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.mamba import Mamba2, check_mamba
from draftwire_engine.layers.mlp import Mlp
from draftwire_engine.layers.rotary import NO_ROPE
from draftwire_engine.models.decoder import DecoderLayer, FeedForward, Mixer
from draftwire_engine.models.family import Family
from draftwire_engine.models.hf_config import deepseek_experts, model_config
from draftwire_engine.unsupported import refuse_if


class NemotronH(Family):
    prefix, other_prefix = "backbone", "model"
    embedding_name = "embeddings"
    final_norm_name = "norm_f"
    moe_layout = MoeLayout(
        shared_expert="shared_experts",
        projections=("up_proj", "down_proj"),
        stacked=("experts.up_proj", "experts.down_proj"),
    )

    def _configure(self) -> ModelConfig:
        source = self.source
        refuse_if(f"the activation {source.mlp_hidden_act}", source.mlp_hidden_act != "relu2")
        refuse_if("a sliding window in Nemotron-H", source.sliding_window)
        check_mamba(source.mamba_hidden_act, source.use_bias, source.time_step_limit)
        layers, epsilon = [*map(self._layer, source.layer_types)], source.layer_norm_epsilon
        return model_config(source, layers, activation=Activation.RELU2, norm_epsilon=epsilon)

    def _layer(self, kind: str) -> LayerConfig:
        source = self.source
        kv = KvShape(source.num_key_value_heads, source.head_dim)
        layer = LayerConfig(kv, source.intermediate_size, NO_ROPE)
        if kind == "full_attention":
            return layer
        if kind == "linear_attention":
            heads = source.n_groups, source.mamba_num_heads
            dims = source.ssm_state_size, source.mamba_head_dim
            return replace(layer, pages=MambaShape(*heads, *dims, source.conv_kernel))
        refuse_if(kind, kind not in ("mlp", "moe"))
        return replace(layer, has_mixer=False, moe=self._moe() if kind == "moe" else None)

    def _moe(self) -> MoeConfig:
        source = self.source
        return replace(
            deepseek_experts(source),
            shared_size=source.moe_shared_expert_intermediate_size,
            latent_size=source.moe_latent_size or 0,
        )

    @property
    def unneeded(self) -> str:
        return rf"{super().unneeded}|^mtp\."

    def load_layer(
        self, loader: Loader, name: str, layer: LayerConfig
    ) -> DecoderLayer[Mixer | None]:
        return DecoderLayer(
            ops=loader.ops,
            input_norm=self.norm(loader, f"{name}.norm"),
            mixer=self.mixer(loader, name, layer) if layer.has_mixer else None,
            mlp=None if layer.has_mixer else self.mlp(loader, name, layer),
        )

    def mixer(self, loader: Loader, name: str, layer: LayerConfig) -> Mixer:
        name, has_bias = f"{name}.mixer", self.source.use_conv_bias
        if isinstance(layer.pages, MambaShape):
            return Mamba2(loader, name, self.config, layer.pages, has_convolution_bias=has_bias)
        return Attention(loader, name, self.config, layer, self.style)

    def mlp(self, loader: Loader, name: str, layer: LayerConfig) -> FeedForward:
        if layer.moe:
            return Moe(loader, f"{name}.mixer", self.config, layer.moe, self.moe_layout)
        return Mlp(loader, f"{name}.mixer", self.config, layer.intermediate_size)
