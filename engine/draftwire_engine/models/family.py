"""What every model family has."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from draftwire_engine.batch import Batch
from draftwire_engine.config import ModelConfig, stored_dtype
from draftwire_engine.kernels.interface import AuxLayers
from draftwire_engine.loader import Loader
from draftwire_engine.models.layers import Linear, vocabulary_table
from draftwire_engine.pages import KvCache


class Model(ABC):
    @abstractmethod
    def forward(
        self, batch: Batch, cache: KvCache, aux_layers: AuxLayers
    ) -> tuple[Tensor, list[Tensor]]:
        """Writes every row's KV. Returns logits [outputs, vocab], and each tap's [rows, hidden]."""


class Family(ABC):
    """A checkpoint's config, and how to build its model."""

    prefix = "model"

    def __init__(self, source: PreTrainedConfig, dtype: str) -> None:
        self.architectures = source.architectures
        self.source = source.get_text_config()
        config = self._configure()
        held = stored_dtype(source) or config.dtype if dtype == "auto" else getattr(torch, dtype)
        self.config = replace(config, dtype=held)

    @abstractmethod
    def _configure(self) -> ModelConfig: ...

    @abstractmethod
    def build(self, loader: Loader) -> Model: ...

    @property
    def embedding_scale(self) -> float:
        return 1.0

    def load_embedding(self, loader: Loader) -> Linear:
        return self._table(loader, f"{self.prefix}.embed_tokens")

    def load_output(self, loader: Loader, embedding: Linear | None = None) -> Linear:
        if self.config.tied_embeddings:
            return embedding or self.load_embedding(loader)
        return self._table(loader, "lm_head")

    def _table(self, loader: Loader, name: str) -> Linear:
        return vocabulary_table(loader, name, self.config.hidden_size, self.config.vocab_size)
