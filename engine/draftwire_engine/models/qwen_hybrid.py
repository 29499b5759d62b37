"""Qwen3-Next and Qwen3.5, in which most layers are gated delta nets and the rest have attention."""

from dataclasses import replace

from transformers import PreTrainedConfig

from draftwire_engine.config import Activation, LayerConfig, ModelConfig, MoeConfig
from draftwire_engine.kv_layouts.delta_net import DeltaShape
from draftwire_engine.kv_layouts.pages import KvShape
from draftwire_engine.layers.attention import AttentionStyle
from draftwire_engine.layers.delta_net import (
    GatedDeltaNet,
    grouped_projections,
    separate_projections,
)
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models.decoder import Mixer
from draftwire_engine.models.family import WRAPPED_PREFIX, Family
from draftwire_engine.models.hf_config import model_config
from draftwire_engine.models.mtp import MtpLayout
from draftwire_engine.unsupported import refuse_if

_LINEAR, _FULL = "linear_attention", "full_attention"


class Qwen35(Family):
    """Of a multimodal checkpoint, only the text model is read."""

    # Text has the same position on all three of M-RoPE's axes, which makes that plain RoPE.
    style = AttentionStyle(norms_heads=True, norm_offset=1, is_gated=True)
    norm_offset = 1
    other_prefix = WRAPPED_PREFIX  # A text model that was saved alone may keep these names.
    _projections = staticmethod(separate_projections)

    def __init__(self, source: PreTrainedConfig, dtype: str, max_model_len: int | None) -> None:
        super().__init__(source, dtype, max_model_len)
        if source is not self.source:
            self.prefix = WRAPPED_PREFIX

    def _configure(self) -> ModelConfig:
        source = self.source
        # transformers ignores these two, and vLLM does not.
        refuse_if("attn_output_gate false", not getattr(source, "attn_output_gate", True))
        gate = getattr(source, "output_gate_type", None)
        refuse_if(f"the output_gate_type {gate}", gate not in (None, "silu", "swish"))
        config = model_config(source, [*map(self._layer, range(source.num_hidden_layers))])
        refuse_if(
            f"the activation {source.hidden_act} in a gated delta net",
            config.activation is not Activation.SILU,
        )
        return config

    def _layer(self, index: int) -> LayerConfig:
        source, kind = self.source, self.source.layer_types[index]
        refuse_if(kind, kind not in (_LINEAR, _FULL))
        layer = LayerConfig(
            KvShape(source.num_key_value_heads, source.head_dim),
            getattr(source, "intermediate_size", 0),
            dict(source.rope_parameters),
            partial_rotary=True,
            moe=self._moe(index),
        )
        if kind == _FULL:
            return layer
        heads = source.linear_num_key_heads, source.linear_num_value_heads
        dims = source.linear_key_head_dim, source.linear_value_head_dim
        return replace(layer, pages=DeltaShape(*heads, *dims, source.linear_conv_kernel_dim))

    def _moe(self, index: int) -> MoeConfig | None:
        return None

    def mtp(self) -> MtpLayout:
        """The MTP layer is like the first layer, but has full attention."""
        return MtpLayout.qwen(replace(self.config.layers[0], pages=None))

    @property
    def unneeded(self) -> str:
        return rf"{super().unneeded}|^mtp\.|^model\.visual\."

    def mixer(self, loader: Loader, name: str, layer: LayerConfig) -> Mixer:
        if isinstance(layer.pages, DeltaShape):
            name = f"{name}.linear_attn"
            return GatedDeltaNet(loader, name, self.config, layer.pages, self._projections)
        return super().mixer(loader, name, layer)


class Qwen35Moe(Qwen35):
    def _moe(self, index: int) -> MoeConfig | None:
        source = self.source
        return MoeConfig(
            source.num_experts,
            source.num_experts_per_tok,
            source.moe_intermediate_size,
            shared_size=source.shared_expert_intermediate_size,
            gates_shared=True,
        )


class Qwen3Next(Qwen35Moe):
    _projections = staticmethod(grouped_projections)

    def _moe(self, index: int) -> MoeConfig | None:
        source = self.source
        is_dense = index in source.mlp_only_layers or (index + 1) % source.decoder_sparse_step
        if is_dense or not source.num_experts or not (moe := super()._moe(index)):
            return None
        return replace(moe, renormalizes=source.norm_topk_prob)
