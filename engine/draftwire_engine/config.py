"""The part of a checkpoint's config that the engine uses."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self, cast

import torch
from transformers import PreTrainedConfig

from draftwire.errors import StartupError
from draftwire.v1 import common_pb2
from draftwire_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from draftwire_engine.checkpoint.hf_overrides import override_fields
from draftwire_engine.checkpoint.reader import Checkpoint, reading
from draftwire_engine.kv_layouts.pages import KvShape, PageLayout, Sliding
from draftwire_engine.layers.rotary import check_rope, scaled_context


class Activation(IntEnum):
    """The values are those of csrc/kernels.h."""

    SILU = 0
    GELU = 1  # In its tanh form.
    SWIGLU_OAI = 2  # gpt-oss's, which clamps the gate and the up, and adds 1 to the up.


_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU,
    "gelu_new": Activation.GELU,
}


@dataclass(frozen=True)
class MoeConfig:
    """A layer's experts. `Routing`, in kernels/interface.py, defines the rules of choice."""

    experts: int
    top_k: int
    intermediate_size: int
    renormalizes: bool = True
    is_sigmoid: bool = False
    has_bias: bool = False  # On the scores, for the choice alone.
    gain: float = 1.0
    groups: int = 1
    top_groups: int = 1
    shared_size: int = 0  # The shared expert's intermediate size, if there is one.
    gates_shared: bool = False  # Its output is scaled by a sigmoid of the row.

    def __post_init__(self) -> None:
        """The kernels do not check these."""
        size, rest = divmod(self.experts, max(self.groups, 1))
        refuse_if(
            f"{self.top_groups} of {self.groups} groups of {self.experts} experts",
            rest or not 0 < self.top_groups <= self.groups or (self.groups > 1 and size < 2),
        )
        candidates = size * self.top_groups
        refuse_if(f"{self.top_k} of {candidates} experts", not 0 < self.top_k <= candidates)


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    attention: float | None = None  # On the scores, in place of 1 / sqrt(head_dim).
    residual: float = 1.0  # On what attention and the MLP add to the residual stream.
    logits: float = 1.0


@dataclass(frozen=True)
class LayerConfig:
    kv: KvShape
    intermediate_size: int
    rope: dict[str, Any]
    window: int = 0  # The sliding window, which includes the token itself. Zero means none.
    kv_source: int | None = None  # The layer whose KV it reads, if it has none of its own.
    pages: PageLayout | None = None  # What it caches, if that is not keys and values.
    partial_rotary: bool = False  # Whether the family honours `partial_rotary_factor`.
    moe: MoeConfig | None = None

    def __post_init__(self) -> None:
        """The kernels do not check these."""
        refuse_if(
            f"a sliding window of {self.window}", type(self.window) is not int or self.window < 0
        )
        refuse_if(
            f"heads of {self.kv.head_dim} values", self.kv.head_dim < 2 or self.kv.head_dim % 2
        )
        check_rope(self.rope)
        # For the other families vLLM rotates a part of each head, and transformers all of it.
        dim, whole = self.rotary_dim, self.kv.head_dim
        fits = dim in range(2, whole + 1, 2) if self.partial_rotary else dim == whole
        refuse_if(f"partial_rotary_factor {self.rope.get('partial_rotary_factor')}", not fits)

    @property
    def rotary_dim(self) -> int:
        """How many of a head's first dimensions are rotated."""
        share = self.rope.get("partial_rotary_factor")
        if share is None or self.rope.get("rope_type") == "proportional":
            return self.kv.head_dim
        return int(self.kv.head_dim * share)

    @property
    def page_layout(self) -> PageLayout:
        return self.pages or (Sliding(self.kv, self.window) if self.window else self.kv)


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
    dtype: torch.dtype  # The weights are converted to it.
    multipliers: Multipliers = Multipliers()

    @classmethod
    def of(
        cls,
        config: PreTrainedConfig,
        layers: list[LayerConfig],
        *,
        reads_attention_bias: bool = False,
    ) -> Self:
        activation = _declared(config, "hidden_activation") or config.hidden_act
        refuse_if(f"the activation {activation}", activation not in _ACTIVATIONS)
        refuse_if("no layers", not layers)
        refuse_if(
            "attention_bias", _declared(config, "attention_bias") and not reads_attention_bias
        )
        refuse_if("mlp_bias", _declared(config, "mlp_bias"))
        for name in config.per_layer_attributes or ():
            refuse_if(
                f"{name} in per_layer_config", name not in ("head_dim", "num_key_value_heads")
            )
        for layer in layers:
            heads, kv_heads = config.num_attention_heads, layer.kv.heads
            refuse_if(f"{heads} query heads over {kv_heads} KV heads", heads % kv_heads)
        return cls(
            family=config.model_type,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            query_heads=config.num_attention_heads,
            layers=tuple(layers),
            activation=_ACTIVATIONS[activation],
            norm_epsilon=config.rms_norm_eps,
            max_positions=min(
                scaled_context(layer.rope, config.max_position_embeddings) for layer in layers
            ),
            tied_embeddings=getattr(config, "tie_word_embeddings", False),
            logit_cap=_declared(config, "final_logit_softcapping"),
            dtype=stored_dtype(config) or torch.float32,
        )

    @property
    def kv_shapes(self) -> list[KvShape]:
        """One for each layer that owns KV. Those come first, so the cache's indices agree."""
        return [layer.kv for layer in self.layers if layer.kv_source is None]

    @property
    def page_layouts(self) -> list[PageLayout]:
        """For the same layers."""
        return [layer.page_layout for layer in self.layers if layer.kv_source is None]

    def shape(self) -> common_pb2.ModelShape:
        return common_pb2.ModelShape(
            family=self.family,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            layers=len(self.layers),
            kv_widths=[shape.heads * shape.head_dim for shape in self.kv_shapes],
        )


def _declared(config: PreTrainedConfig, name: str) -> Any:
    """None for a stray key, which the family's config class lacks and its model never reads."""
    return getattr(config, name) if hasattr(type(config), name) else None


def stored_dtype(config: PreTrainedConfig) -> torch.dtype | None:
    return cast(torch.dtype | None, config.dtype)  # transformers has parsed any name by now.


def alike_layers(
    config: PreTrainedConfig, windows: list[int], *, partial_rotary: bool = False
) -> list[LayerConfig]:
    """Layers that differ in their windows alone."""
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


def refuse_if(feature: str, is_used: object) -> None:
    """Call it within `reading`, which adds the name of the checkpoint."""
    if is_used:
        raise ValueError(f"it uses {feature}, which draftwire does not support")


def read_fields(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config as it was written, since transformers may not know its kind."""
    if isinstance(checkpoint, GgufCheckpoint):
        with reading(f"the config of {checkpoint.name}"):
            return override_fields(checkpoint.fields, checkpoint.config_overrides)
    if not checkpoint.small_file("config.json"):
        raise StartupError(f"{checkpoint.name} has no config.json")
    with reading(f"the config of {checkpoint.name}"):
        fields, _ = PreTrainedConfig.get_config_dict(checkpoint.folder)
        fields = override_fields(fields, checkpoint.config_overrides)
        _ = checkpoint.quantization  # Refuses a format that we lack.
        # transformers would apply it on top of the weights.
        adapter = checkpoint.small_file("adapter_config.json")
        refuse_if(
            "an adapter that is not merged (adapter_config.json, which merged weights do not need)",
            adapter,
        )
    return fields


def architecture_in(fields: dict[str, Any]) -> str:
    names = fields.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else "unnamed"
