"""The part of a checkpoint's config that the engine uses."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self, cast

import torch
from transformers import PreTrainedConfig

from draftwire.errors import StartupError
from draftwire.v1 import common_pb2
from draftwire_engine.checkpoint import Checkpoint, reading
from draftwire_engine.pages import KvShape


class Activation(IntEnum):
    """The values are those of csrc/kernels.h."""

    SILU = 0
    GELU = 1  # In its tanh form.


_ACTIVATIONS = {"silu": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU}


@dataclass(frozen=True)
class LayerConfig:
    kv: KvShape
    intermediate_size: int
    rope: dict[str, Any]
    window: int = 0  # In positions, the row's own included. Zero means no limit.
    kv_source: int | None = None  # The layer whose KV it reads, if it has none of its own.

    def __post_init__(self) -> None:
        """The kernels trust these."""
        refuse_if(
            f"a sliding window of {self.window}", type(self.window) is not int or self.window < 0
        )
        refuse_if(
            f"heads of {self.kv.head_dim} values", self.kv.head_dim < 2 or self.kv.head_dim % 2
        )


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    query_heads: int
    layers: tuple[LayerConfig, ...]
    activation: Activation
    norm_epsilon: float
    max_positions: int
    tied_embeddings: bool
    logit_cap: float | None
    dtype: torch.dtype  # Of the weights, as we hold them.

    @classmethod
    def of(cls, config: PreTrainedConfig, layers: list[LayerConfig]) -> Self:
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        refuse_if(f"the activation {activation}", activation not in _ACTIVATIONS)
        refuse_if("no layers", not layers)
        refuse_if("attention_bias", getattr(config, "attention_bias", False))
        refuse_if("mlp_bias", getattr(config, "mlp_bias", False))
        return cls(
            family=config.model_type,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            query_heads=config.num_attention_heads,
            layers=tuple(layers),
            activation=_ACTIVATIONS[activation],
            norm_epsilon=config.rms_norm_eps,
            max_positions=config.max_position_embeddings,
            tied_embeddings=config.tie_word_embeddings,
            logit_cap=getattr(config, "final_logit_softcapping", None),
            dtype=stored_dtype(config) or torch.float32,
        )

    @property
    def kv_shapes(self) -> list[KvShape]:
        """Of the cache's layers. Those with KV of their own come first, so the indices agree."""
        return [layer.kv for layer in self.layers if layer.kv_source is None]

    def shape(self) -> common_pb2.ModelShape:
        return common_pb2.ModelShape(
            family=self.family,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            layers=len(self.layers),
            kv_widths=[shape.heads * shape.head_dim for shape in self.kv_shapes],
        )


def stored_dtype(config: PreTrainedConfig) -> torch.dtype | None:
    return cast(torch.dtype | None, config.dtype)  # transformers has parsed any name by now.


def alike_layers(config: PreTrainedConfig, windows: list[int]) -> list[LayerConfig]:
    """Layers that differ in their windows alone."""
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv, rope = KvShape(config.num_key_value_heads, head_dim), dict(config.rope_parameters)
    refuse_if(f"{heads} query heads over {kv.heads} KV heads", heads % kv.heads)
    return [LayerConfig(kv, config.intermediate_size, rope, window) for window in windows]


def windows_by_type(config: PreTrainedConfig) -> list[int]:
    kinds = config.layer_types
    for kind in kinds:
        refuse_if(kind, kind not in ("sliding_attention", "full_attention"))
    return [config.sliding_window or 0 if kind == "sliding_attention" else 0 for kind in kinds]


def refuse_if(feature: str, is_used: object) -> None:
    """Within `reading`, which adds the name of the checkpoint."""
    if is_used:
        raise ValueError(f"it uses {feature}, which draftwire does not support")


def read_fields(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config as it was written, since transformers may not know its kind."""
    if not (checkpoint.folder / "config.json").exists():
        raise StartupError(f"{checkpoint.name} has no config.json")
    with reading(f"the config of {checkpoint.name}"):
        fields, _ = PreTrainedConfig.get_config_dict(checkpoint.folder)
        if quantization := fields.get("quantization_config"):
            refuse_if(f"quantized weights ({quantization.get('quant_method', 'unnamed')})", True)
    return fields


def architecture_in(fields: dict[str, Any]) -> str:
    names = fields.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else "unnamed"
