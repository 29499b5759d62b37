"""The part of a checkpoint's config that the engine uses."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import AutoConfig, PreTrainedConfig

from draftwire.errors import StartupError
from draftwire_engine.checkpoint import Checkpoint, reading


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    query_heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    max_positions: int
    rope: dict[str, Any]
    tied_embeddings: bool
    dtype: torch.dtype  # Of the weights, as we hold them.

    @classmethod
    def read(cls, checkpoint: Checkpoint, dtype: str) -> Self:
        with reading(f"the config of {checkpoint.name}"):
            config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        _refuse_unsupported(checkpoint.name, config)
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            layers=config.num_hidden_layers,
            query_heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            norm_epsilon=config.rms_norm_eps,
            max_positions=config.max_position_embeddings,
            rope=dict(config.rope_parameters),
            tied_embeddings=config.tie_word_embeddings,
            dtype=(config.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype),
        )


def read_architecture(checkpoint: Checkpoint) -> str:
    """Read apart from the rest, since transformers may not know the architecture either."""
    if not (checkpoint.folder / "config.json").exists():
        raise StartupError(f"{checkpoint.name} has no config.json")
    with reading(f"the config of {checkpoint.name}"):
        fields, _ = PreTrainedConfig.get_config_dict(checkpoint.folder)
    return str((fields.get("architectures") or ["unnamed"])[0])


def _refuse_unsupported(name: str, config: PreTrainedConfig) -> None:
    unsupported = {
        "quantized weights": getattr(config, "quantization_config", None),
        "attention_bias": getattr(config, "attention_bias", False),
        "mlp_bias": getattr(config, "mlp_bias", False),
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise StartupError(f"{name} uses {feature}, which draftwire does not support")
