"""The base class of the model families."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from draftwire_engine.config import LayerConfig, ModelConfig
from draftwire_engine.layers.attention import Attention, AttentionStyle
from draftwire_engine.layers.experts import Moe, MoeLayout
from draftwire_engine.layers.linear import Linear, vocabulary_table
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.mlp import Mlp
from draftwire_engine.layers.norm import Norm
from draftwire_engine.models.decoder import Decoder, DecoderLayer, FeedForward, LayerInputs, Mixer
from draftwire_engine.models.hf_config import stored_dtype
from draftwire_engine.models.mtp import MtpLayout
from draftwire_engine.options import DTYPES
from draftwire_engine.unsupported import refuse_if

# Older checkpoints store these, though they follow from the config.
ROTARY_BUFFERS = r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$"
# A multimodal checkpoint has its text model under one of these. The first is the older.
LLAVA_PREFIX, WRAPPED_PREFIX = "language_model.model", "model.language_model"


class Family(ABC):
    """Reads a checkpoint's config and loads its decoder. The defaults are Llama's modules."""

    prefix = "model"
    other_prefix: str | None = None  # Some versions of transformers save the model under this one.
    embedding_name = "embed_tokens"
    final_norm_name = "norm"
    moe_name = "mlp"
    moe_layout = MoeLayout()
    norm_offset = 0  # It is 1 if the norms' stored weights are centred on zero.

    def __init__(
        self, source: PreTrainedConfig, dtype: str = "auto", max_model_len: int | None = None
    ) -> None:
        self.architectures, self.max_model_len = source.architectures, max_model_len
        self.source = source.get_text_config()
        if hasattr(type(self.source), "rope_parameters"):  # Nemotron-H has no rope.
            self.source.standardize_rope_params()  # It applies top-level keys, as models do.
        config = self._configure()
        chosen = stored_dtype(source) or config.dtype if dtype == "auto" else getattr(torch, dtype)
        refuse_if(f"the dtype {chosen}", str(chosen).removeprefix("torch.") not in DTYPES)
        self.config = replace(config, dtype=chosen, tied_embeddings=source.tie_word_embeddings)

    @abstractmethod
    def _configure(self) -> ModelConfig: ...

    @property
    def output_name(self) -> str:
        return "language_model.lm_head" if self.prefix == LLAVA_PREFIX else "lm_head"

    def build(self, loader: Loader) -> Decoder:
        """The order in which tensors are read is part of the numerics id."""
        embedding = self.load_embedding(loader)
        return Decoder(
            loader,
            self.config,
            embedding=embedding,
            embedding_scale=self.embedding_scale,
            lm_head=self.load_output(loader, embedding),
            final_norm=self.norm(loader, f"{self.prefix}.{self.final_norm_name}"),
            layers=self.load_layers(loader),
            layer_inputs=self.load_layer_inputs(loader),
        )

    def load_layers(self, loader: Loader) -> list[DecoderLayer[Mixer | None]]:
        return [
            self.load_layer(loader, f"{self.prefix}.layers.{index}", layer)
            for index, layer in enumerate(self.config.layers)
        ]

    def load_layer(
        self, loader: Loader, name: str, layer: LayerConfig
    ) -> DecoderLayer[Mixer | None]:
        return DecoderLayer(
            ops=loader.ops,
            input_norm=self.norm(loader, f"{name}.input_layernorm"),
            mixer=self.mixer(loader, name, layer),
            mlp_norm=self.norm(loader, f"{name}.post_attention_layernorm"),
            mlp=self.mlp(loader, name, layer),
            delta_scale=loader.factor(self.config.multipliers.residual),
        )

    def load_layer_inputs(self, loader: Loader) -> LayerInputs | None:
        return None

    def norm(self, loader: Loader, name: str) -> Norm:
        return Norm(loader, name, self.config, offset=self.norm_offset)

    def mixer(self, loader: Loader, name: str, layer: LayerConfig) -> Mixer:
        """Here and in `mlp`, `name` is that of the decoder layer."""
        return Attention(loader, f"{name}.self_attn", self.config, layer, self.style)

    def mlp(self, loader: Loader, name: str, layer: LayerConfig) -> FeedForward:
        if layer.moe:
            # transformers may save its own name for the module, and then stacks the experts.
            is_renamed = loader.stores(f"{name}.mlp.{self.moe_layout.stacked[0]}")
            name = f"{name}.{'mlp' if is_renamed else self.moe_name}"
            return Moe(loader, name, self.config, layer.moe, self.moe_layout)
        return Mlp(loader, f"{name}.mlp", self.config, layer.intermediate_size)

    @property
    def style(self) -> AttentionStyle:
        return AttentionStyle()

    @property
    def unneeded(self) -> str:
        """This regex matches the tensors that a checkpoint may hold and the model does not read."""
        return rf"{ROTARY_BUFFERS}|^v_head\."  # TRL's value head serves only in training.

    @property
    def embedding_scale(self) -> float:
        return self.config.multipliers.embedding

    def mtp(self) -> MtpLayout | None:
        """Describes the first MTP layer, if the family has one. A checkpoint may lack it."""
        return None

    def load_embedding(self, loader: Loader) -> Linear:
        self._find_prefix(loader)
        name, output, has = f"{self.prefix}.{self.embedding_name}", self.output_name, loader.stores
        # Of two tied tensors, a checkpoint may keep either.
        if self.config.tied_embeddings and has(f"{output}.weight") and not has(f"{name}.weight"):
            name = output
        return self._table(loader, name)

    def load_output(self, loader: Loader, embedding: Linear | None = None) -> Linear:
        self._find_prefix(loader)
        names = (f"{self.output_name}.weight", f"{self.prefix}.{self.embedding_name}.weight")
        # Whatever the config says, transformers does not tie two stored tensors that differ.
        if not self.config.tied_embeddings or (
            all(map(loader.stores, names)) and not loader.weights.is_copy(*names)
        ):
            return self._table(loader, self.output_name)
        return embedding or self.load_embedding(loader)

    def _find_prefix(self, loader: Loader) -> None:
        """Asking about a tensor downloads its shard, and a head needs only the embedding's."""
        other, names = self.other_prefix, (self.embedding_name, self.final_norm_name)
        if other and any(loader.stores(f"{other}.{name}.weight") for name in names):
            self.prefix = other

    def _table(self, loader: Loader, name: str) -> Linear:
        return vocabulary_table(loader, name, self.config.hidden_size, self.config.vocab_size)
