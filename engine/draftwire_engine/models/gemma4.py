"""Gemma 4's text model: Gemma 3's layers, with shared KV, per-layer inputs or experts.

Between kernels it uses torch's elementwise sums and products, which are batch-invariant.
"""

from dataclasses import replace

import torch
from torch import Tensor

from draftwire_engine.config import LayerConfig, ModelConfig, MoeConfig
from draftwire_engine.kernels.interface import Routing
from draftwire_engine.kv_layouts.pages import KvShape
from draftwire_engine.layers.attention import Attention, AttentionStyle
from draftwire_engine.layers.experts import MoeLayout, RoutedExperts, Router, load_experts
from draftwire_engine.layers.linear import load_linear, vocabulary_table
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.mlp import Mlp
from draftwire_engine.layers.norm import Norm
from draftwire_engine.models.decoder import DecoderLayer, LayerInputs
from draftwire_engine.models.family import WRAPPED_PREFIX
from draftwire_engine.models.gemma3 import Gemma3, rounded_root
from draftwire_engine.models.hf_config import model_config, windows_by_type
from draftwire_engine.unsupported import refuse_if


class Gemma4(Gemma3):
    norm_offset = 0

    def _configure(self) -> ModelConfig:
        source, layers = self.source, []
        moe = None
        if getattr(source, "enable_moe_block", False):
            moe = MoeConfig(source.num_experts, source.top_k_experts, source.moe_intermediate_size)
        refuse_if("bidirectional attention", source.use_bidirectional_attention == "all")
        is_short = self.layer_input_width and source.vocab_size_per_layer_input < source.vocab_size
        refuse_if("per-layer inputs for only some tokens", is_short)
        for index, window in enumerate(windows_by_type(source)):
            kind, own = source.layer_types[index], source.per_layer_config[index]
            is_sharing = index >= source.num_hidden_layers - source.num_kv_shared_layers
            widening = 2 if is_sharing and source.use_double_wide_mlp else 1
            layer = LayerConfig(
                KvShape(own.num_key_value_heads, own.head_dim),
                source.intermediate_size * widening,
                dict(source.rope_parameters[kind]),
                window,
                self.last_layer_with_kv(kind) if is_sharing else None,
                moe=moe,
            )
            layers.append(layer)
        return model_config(source, layers)

    def last_layer_with_kv(self, kind: str) -> int:
        owners = self.source.num_hidden_layers - self.source.num_kv_shared_layers
        return max(index for index in range(owners) if self.source.layer_types[index] == kind)

    def load_layer(
        self, loader: Loader, name: str, layer: LayerConfig, attention_inputs: int = 0
    ) -> DecoderLayer[Attention]:
        config, width = self.config, self.layer_input_width
        k_eq_v = self.source.attention_k_eq_v and not layer.window
        style = AttentionStyle(
            norms_heads=True, norms_values=True, scale=1.0, values_from_keys=k_eq_v
        )
        attention = Attention(loader, f"{name}.self_attn", config, layer, style, attention_inputs)
        mlp = Mlp(loader, f"{name}.mlp", config, layer.intermediate_size)
        experts = _ParallelExperts(loader, name, config, layer.moe) if layer.moe else None
        return replace(
            self._with_norms(loader, name, attention, mlp),
            parallel_experts=experts,
            output_scale=loader.floats(f"{name}.layer_scalar", 1),
            layer_input_mlp=_LayerInputMlp(loader, name, config, width) if width else None,
        )

    def load_layer_inputs(self, loader: Loader) -> LayerInputs | None:
        return _PerLayerEmbedding(loader, self) if self.layer_input_width else None

    @property
    def unneeded(self) -> str:
        """Layers that share KV are published with key and value weights that nothing reads."""
        layers = enumerate(self.config.layers)
        sharing = "|".join(str(index) for index, each in layers if each.kv_source is not None)
        return rf"{super().unneeded}|\.layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\.weight$"

    @property
    def layer_input_width(self) -> int:
        """It is zero in the Unified models, which have no per-layer inputs."""
        return getattr(self.source, "hidden_size_per_layer_input", 0)


class MultimodalGemma4(Gemma4):
    """Only its text model is read."""

    prefix = WRAPPED_PREFIX

    @property
    def unneeded(self) -> str:
        towers = "vision_tower|audio_tower|embed_vision|embed_audio|vision_embedder"
        return rf"{super().unneeded}|^model\.({towers})\."


class _ParallelExperts:
    """These experts run beside the dense MLP, and each of the two has norms of its own."""

    def __init__(self, loader: Loader, name: str, config: ModelConfig, moe: MoeConfig) -> None:
        self._ops, self._ranks, self._epsilon = loader.ops, loader.ranks, config.norm_epsilon
        hidden = config.hidden_size
        self._router_norm = loader.floats(f"{name}.router.scale", hidden) * hidden**-0.5
        routing = Routing(moe.top_k, loader.floats(f"{name}.router.per_expert_scale", moe.experts))
        self._router = Router(loader, f"{name}.router.proj", hidden, routing)
        self._experts = RoutedExperts(loader, load_experts(loader, name, config, moe, MoeLayout()))
        self._before = Norm(loader, f"{name}.pre_feedforward_layernorm_2", config)
        self._after = Norm(loader, f"{name}.post_feedforward_layernorm_2", config)
        self._after_dense = Norm(loader, f"{name}.post_feedforward_layernorm_1", config)

    def __call__(self, x: Tensor, dense: Tensor) -> Tensor:
        chosen = self._router(self._ops.add_norm(x, None, self._router_norm, self._epsilon))
        routed = self._experts(self._before(x), *chosen)
        out = self._after_dense(dense).float()
        self._ops.add(out, self._after(self._ranks.sum(routed)))
        return out


class _LayerInputMlp:
    """A gated MLP in which the layer's own input takes the place of the up projection."""

    def __init__(self, loader: Loader, name: str, config: ModelConfig, width: int) -> None:
        self._ops, self._activation, hidden = loader.ops, config.activation, config.hidden_size
        self._gate = load_linear(loader, f"{name}.per_layer_input_gate", hidden, width)
        self._down = load_linear(loader, f"{name}.per_layer_projection", width, hidden)
        self._norm = Norm(loader, f"{name}.post_per_layer_input_norm", config)

    def __call__(self, x: Tensor, layer_input: Tensor) -> Tensor:
        gate_up = torch.cat([self._gate(x), layer_input], dim=1)
        return self._norm(self._down(self._ops.gated(gate_up, self._activation)))


class _PerLayerEmbedding:
    """Each layer's own embedding of a token, mixed with a projection of the common one."""

    def __init__(self, loader: Loader, family: Gemma4) -> None:
        config, prefix, source = family.config, family.prefix, family.source
        width, self._layers = family.layer_input_width, len(config.layers)
        self._table = vocabulary_table(
            loader,
            f"{prefix}.embed_tokens_per_layer",
            self._layers * width,
            source.vocab_size_per_layer_input,
        )
        self._projection = load_linear(
            loader, f"{prefix}.per_layer_model_projection", config.hidden_size, self._layers * width
        )
        self._norm = Norm(loader, f"{prefix}.per_layer_projection_norm", config, width)
        self._table_scale = rounded_root(width, config.dtype)
        self._projection_scale = config.hidden_size**-0.5

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> tuple[Tensor, ...]:
        own = self._table.rows(token_ids) * self._table_scale
        projected = self._projection(embedded) * self._projection_scale
        normed = self._norm(projected.view(len(own) * self._layers, -1)).view_as(own)
        return ((own + normed) * 2**-0.5).chunk(self._layers, dim=1)
