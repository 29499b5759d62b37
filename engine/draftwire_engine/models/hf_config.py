"""Reads the settings that many families share from a transformers config."""

from typing import Any

import torch
from transformers import PreTrainedConfig

from draftwire_engine.config import Activation, LayerConfig, ModelConfig, MoeConfig
from draftwire_engine.kv_layouts.pages import KvShape
from draftwire_engine.layers.rotary import NO_ROPE, check_rope, scaled_context
from draftwire_engine.unsupported import refuse_if

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU,
    "gelu_new": Activation.GELU,
}


def model_config(
    config: PreTrainedConfig,
    layers: list[LayerConfig],
    *,
    reads_attention_bias: bool = False,
    activation: Activation | None = None,
    norm_epsilon: float | None = None,
) -> ModelConfig:
    """A family gives the last two if its config has other names for them than Llama's."""
    if activation is None:
        named = _declared(config, "hidden_activation") or config.hidden_act
        refuse_if(f"the activation {named}", named not in _ACTIVATIONS)
        activation = _ACTIVATIONS[named]
    refuse_if("no layers", not layers)
    refuse_if("attention_bias", _declared(config, "attention_bias") and not reads_attention_bias)
    refuse_if("mlp_bias", _declared(config, "mlp_bias"))
    for name in config.per_layer_attributes or ():
        refuse_if(f"{name} in per_layer_config", name not in ("head_dim", "num_key_value_heads"))
    for layer in layers:
        check_rope(layer.rope)
        heads, kv_heads = config.num_attention_heads, layer.kv.heads
        refuse_if(f"{heads} query heads over {kv_heads} KV heads", heads % kv_heads)
    ropes = [layer.rope for layer in layers if layer.rope != NO_ROPE]
    contexts = [scaled_context(rope, config.max_position_embeddings) for rope in ropes]
    return ModelConfig(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        query_heads=config.num_attention_heads,
        layers=tuple(layers),
        activation=activation,
        norm_epsilon=config.rms_norm_eps if norm_epsilon is None else norm_epsilon,
        max_positions=min(contexts, default=config.max_position_embeddings),
        tied_embeddings=getattr(config, "tie_word_embeddings", False),
        logit_cap=_declared(config, "final_logit_softcapping"),
        dtype=stored_dtype(config) or torch.float32,
    )


def _declared(config: PreTrainedConfig, name: str) -> Any:
    """Returns None for a stray key, which the family's config lacks and its model never reads."""
    return getattr(config, name) if hasattr(type(config), name) else None


def stored_dtype(config: PreTrainedConfig) -> torch.dtype | None:
    """transformers leaves it a name if it was imported without torch, as the workers do."""
    return getattr(torch, config.dtype) if isinstance(config.dtype, str) else config.dtype


def alike_layers(
    config: PreTrainedConfig, windows: list[int], *, partial_rotary: bool = False
) -> list[LayerConfig]:
    """Describes layers that differ only in their windows."""
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv, rope = KvShape(config.num_key_value_heads, head_dim), dict(config.rope_parameters)
    return [
        LayerConfig(kv, config.intermediate_size, rope, window, partial_rotary=partial_rotary)
        for window in windows
    ]


def windows_by_type(config: PreTrainedConfig) -> list[int]:
    kinds = config.layer_types
    for kind in kinds:
        refuse_if(kind, kind not in ("sliding_attention", "full_attention"))
    return [config.sliding_window or 0 if kind == "sliding_attention" else 0 for kind in kinds]


def local_experts(source: PreTrainedConfig) -> MoeConfig:
    """Reads the expert settings under the names that Mixtral introduced."""
    return MoeConfig(source.num_local_experts, source.num_experts_per_tok, source.intermediate_size)


def deepseek_experts(source: PreTrainedConfig) -> MoeConfig:
    """Reads the expert settings that DeepSeek V3 introduced."""
    return MoeConfig(
        source.n_routed_experts,
        source.num_experts_per_tok,
        source.moe_intermediate_size,
        source.norm_topk_prob,
        is_sigmoid=True,
        has_bias=True,
        gain=source.routed_scaling_factor,
        groups=source.n_group,
        top_groups=source.topk_group,
        shared_size=source.moe_intermediate_size * source.n_shared_experts,
    )


def architecture_in(fields: dict[str, Any]) -> str:
    names = fields.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else "unnamed"
