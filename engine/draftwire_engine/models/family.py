"""What every model family has."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from draftwire_engine.batch import Batch
from draftwire_engine.config import ModelConfig
from draftwire_engine.kernels.interface import AuxLayers
from draftwire_engine.kv_layouts.pages import KvCache
from draftwire_engine.layers.basic import Linear, vocabulary_table
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models.hf_config import stored_dtype
from draftwire_engine.models.mtp import MtpLayout
from draftwire_engine.options import DTYPES
from draftwire_engine.unsupported import refuse_if

# Older checkpoints store these, though they follow from the config.
ROTARY_BUFFERS = r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$"


class Model(ABC):
    @abstractmethod
    def forward(
        self, batch: Batch, cache: KvCache, aux_layers: AuxLayers
    ) -> tuple[Tensor, list[Tensor]]:
        """Writes every row's KV. Returns the logits [outputs, vocab], and the hidden states
        [rows, hidden] that enter each of `aux_layers`. One past the last is the final norm's."""


class Family(ABC):
    """A checkpoint's config, and how to build its model."""

    prefix = "model"
    output_name = "lm_head"

    def __init__(self, source: PreTrainedConfig, dtype: str) -> None:
        self.architectures = source.architectures
        self.source = source.get_text_config()
        self.source.standardize_rope_params()  # Applies top-level keys, as transformers' models do.
        config = self._configure()
        held = stored_dtype(source) or config.dtype if dtype == "auto" else getattr(torch, dtype)
        refuse_if(f"the dtype {held}", str(held).removeprefix("torch.") not in DTYPES)
        self.config = replace(config, dtype=held, tied_embeddings=source.tie_word_embeddings)

    @abstractmethod
    def _configure(self) -> ModelConfig: ...

    @abstractmethod
    def build(self, loader: Loader) -> Model: ...

    @property
    def unneeded(self) -> str:
        """A regex for the tensors that a checkpoint may hold and the model does not read."""
        return rf"{ROTARY_BUFFERS}|^v_head\."  # TRL's value head serves only in training.

    @property
    def embedding_scale(self) -> float:
        return self.config.multipliers.embedding

    def mtp(self) -> MtpLayout | None:
        """Its first MTP layer, if the family has them. A checkpoint may still lack it."""
        return None

    def load_embedding(self, loader: Loader) -> Linear:
        name, output, has = f"{self.prefix}.embed_tokens", self.output_name, loader.stores
        # Of two tied tensors, a checkpoint may keep either.
        if self.config.tied_embeddings and has(f"{output}.weight") and not has(f"{name}.weight"):
            name = output
        return self._table(loader, name)

    def load_output(self, loader: Loader, embedding: Linear | None = None) -> Linear:
        names = (f"{self.output_name}.weight", f"{self.prefix}.embed_tokens.weight")
        # Whatever the config says, transformers does not tie two stored tensors that differ.
        if not self.config.tied_embeddings or (
            all(map(loader.stores, names)) and not loader.weights.is_copy(*names)
        ):
            return self._table(loader, self.output_name)
        return embedding or self.load_embedding(loader)

    def _table(self, loader: Loader, name: str) -> Linear:
        return vocabulary_table(loader, name, self.config.hidden_size, self.config.vocab_size)
