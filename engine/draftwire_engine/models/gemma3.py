"""Gemma 3's text model, whose layers have a norm after each module as well as before it."""

import math

import torch

from draftwire_engine.config import LayerConfig, ModelConfig
from draftwire_engine.kv_layouts.pages import KvShape
from draftwire_engine.layers.attention import Attention, AttentionStyle
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models.decoder import DecoderLayer, FeedForward
from draftwire_engine.models.family import LLAVA_PREFIX, WRAPPED_PREFIX, Family
from draftwire_engine.models.hf_config import model_config, windows_by_type
from draftwire_engine.unsupported import refuse_if


def rounded_root(size: int, dtype: torch.dtype) -> float:
    """transformers rounds an embedding's scale to the type of its weights."""
    return torch.tensor(math.sqrt(size), dtype=dtype).item()


class Gemma3(Family):
    norm_offset = 1

    def _configure(self) -> ModelConfig:
        source = self.source
        refuse_if("bidirectional attention", source.use_bidirectional_attention)
        refuse_if("attn_logit_softcapping", source.attn_logit_softcapping)
        kv, ropes = KvShape(source.num_key_value_heads, source.head_dim), source.rope_parameters
        layers = [
            LayerConfig(kv, source.intermediate_size, dict(ropes[kind]), window)
            for window, kind in zip(windows_by_type(source), source.layer_types, strict=True)
        ]
        return model_config(source, layers)

    @property
    def embedding_scale(self) -> float:
        return rounded_root(self.config.hidden_size, self.config.dtype)

    def load_layer(self, loader: Loader, name: str, layer: LayerConfig) -> DecoderLayer[Attention]:
        scale = self.source.query_pre_attn_scalar**-0.5
        style = AttentionStyle(norms_heads=True, norm_offset=1, scale=scale)
        attention = Attention(loader, f"{name}.self_attn", self.config, layer, style)
        return self._with_norms(loader, name, attention, self.mlp(loader, name, layer))

    def _with_norms(
        self, loader: Loader, name: str, attention: Attention, mlp: FeedForward
    ) -> DecoderLayer[Attention]:
        return DecoderLayer(
            ops=loader.ops,
            input_norm=self.norm(loader, f"{name}.input_layernorm"),
            mixer=attention,
            post_mixer_norm=self.norm(loader, f"{name}.post_attention_layernorm"),
            mlp_norm=self.norm(loader, f"{name}.pre_feedforward_layernorm"),
            mlp=mlp,
            post_mlp_norm=self.norm(loader, f"{name}.post_feedforward_layernorm"),
        )


class MultimodalGemma3(Gemma3):
    """Only its text model is read."""

    prefix, other_prefix = LLAVA_PREFIX, WRAPPED_PREFIX

    def _configure(self) -> ModelConfig:
        # vLLM would apply this cap, and transformers' multimodal model would not.
        refuse_if("final_logit_softcapping", self.source.final_logit_softcapping)
        return super()._configure()

    @property
    def unneeded(self) -> str:
        return rf"{super().unneeded}|^(model\.)?(vision_tower|multi_modal_projector)\."
