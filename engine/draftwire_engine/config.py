"""The shapes and settings of a model, in the same form for every family."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch

from draftwire.v1 import common_pb2
from draftwire_engine.kv_layouts.pages import KvShape, PageLayout, Sliding
from draftwire_engine.unsupported import refuse_if


class Activation(IntEnum):
    """The values are those of csrc/kernels.h."""

    SILU = 0
    GELU = 1  # This is the tanh approximation.
    SWIGLU_OAI = 2  # gpt-oss clamps the gate and the up, and adds 1 to the up.
    RELU2 = 3  # This is the square of ReLU. Its MLP has no gate.

    @property
    def is_gated(self) -> bool:
        return self is not Activation.RELU2

    def outputs(self, inputs: int) -> int:
        return inputs // 2 if self.is_gated else inputs


@dataclass(frozen=True)
class MoeConfig:
    """A layer's experts. `Routing`, in kernels/interface.py, defines the rules of choice."""

    experts: int
    top_k: int
    intermediate_size: int
    renormalizes: bool = True
    is_sigmoid: bool = False
    # A bias on the scores affects the choice of experts, and not their weights.
    has_bias: bool = False
    gain: float = 1.0
    groups: int = 1
    top_groups: int = 1
    shared_size: int = 0  # This is the shared expert's intermediate size, or zero if there is none.
    gates_shared: bool = False  # The shared expert's output is scaled by a sigmoid of the row.
    latent_size: int = 0  # If set, the routed experts work on rows that are projected to this size.

    def __post_init__(self) -> None:
        """The kernels assume these limits without checking them."""
        size, rest = divmod(self.experts, max(self.groups, 1))
        refuse_if(
            f"{self.top_groups} of {self.groups} groups of {self.experts} experts",
            rest or not 0 < self.top_groups <= self.groups or (self.groups > 1 and size < 2),
        )
        candidates = size * self.top_groups
        refuse_if(f"{self.top_k} of {candidates} experts", not 0 < self.top_k <= candidates)


@dataclass(frozen=True)
class IndexerConfig:
    """The indexer of a sparse layer. The layer runs it if its pages hold an indexer's keys, and
    otherwise attends to the tokens that the layer before it did."""

    top_k: int
    heads: int
    head_dim: int
    interleaves: bool  # Rotary pairs are neighbours.


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0  # It multiplies what attention and the MLP add to the residual stream.
    logits: float = 1.0


@dataclass(frozen=True)
class LayerConfig:
    kv: KvShape
    intermediate_size: int
    rope: dict[str, Any]
    window: int = 0  # A sliding window includes the token itself. Zero means that there is none.
    kv_source: int | None = None  # A layer without KV of its own reads this layer's.
    # It is set if the layer caches something other than keys and values.
    pages: PageLayout | None = None
    partial_rotary: bool = False  # It is set if the family honours `partial_rotary_factor`.
    moe: MoeConfig | None = None
    indexer: IndexerConfig | None = None
    has_mixer: bool = True  # A layer that is only an MLP caches nothing.

    def __post_init__(self) -> None:
        """The kernels assume these limits without checking them."""
        refuse_if(
            f"a sliding window of {self.window}", type(self.window) is not int or self.window < 0
        )
        refuse_if(
            f"heads of {self.kv.head_dim} values", self.kv.head_dim < 2 or self.kv.head_dim % 2
        )
        # Without `partial_rotary`, vLLM would rotate part of a head and transformers all of it.
        dim, whole = self.rotary_dim, self.kv.head_dim
        fits = dim in range(2, whole + 1, 2) if self.partial_rotary else dim == whole
        refuse_if(f"partial_rotary_factor {self.rope.get('partial_rotary_factor')}", not fits)

    @property
    def rotary_dim(self) -> int:
        """Only this many of a head's first dimensions are rotated."""
        share = self.rope.get("partial_rotary_factor")
        if share is None or self.rope.get("rope_type") == "proportional":
            return self.kv.head_dim
        return int(self.kv.head_dim * share)

    @property
    def owns_cache(self) -> bool:
        return self.has_mixer and self.kv_source is None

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

    @property
    def kv_shapes(self) -> list[KvShape]:
        return [layer.kv for layer in self.layers if layer.owns_cache]

    @property
    def page_layouts(self) -> list[PageLayout]:
        return [layer.page_layout for layer in self.layers if layer.owns_cache]

    @property
    def cache_indices(self) -> list[int | None]:
        """Each layer reads the cache's layer at this index. One without a mixer reads none."""
        owners = [index for index, layer in enumerate(self.layers) if layer.owns_cache]
        return [
            owners.index(index if layer.kv_source is None else layer.kv_source)
            if layer.has_mixer
            else None
            for index, layer in enumerate(self.layers)
        ]

    def shape(self) -> common_pb2.ModelShape:
        return common_pb2.ModelShape(
            family=self.family,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            layers=len(self.layers),
            kv_widths=[shape.heads * shape.head_dim for shape in self.kv_shapes],
        )
