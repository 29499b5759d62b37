"""Where a checkpoint keeps its multi-token prediction (MTP, or NextN) layer, for a drafter."""

import re
from dataclasses import dataclass
from typing import Self

from draftwire_engine.config import LayerConfig


@dataclass(frozen=True)
class MtpLayout:
    layer: LayerConfig
    decoder_layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    # This regex matches the checkpoint's tensors that are no part of the MTP layer.
    others: str
    # A sparse layer's later draft steps attend to the tokens that its first step chose.
    shares_selection: bool = False

    @classmethod
    def deepseek(cls, layer: LayerConfig, name: str) -> Self:
        """DeepSeek stores it as one more layer, with copies of the embedding and lm_head."""
        modules = "enorm", "hnorm", "eh_proj", "shared_head.norm"
        embedding, hidden, projection, final = (f"{name}.{each}" for each in modules)
        others = rf"^(?!{re.escape(name)}\.)|\.(embed_tokens|shared_head\.head)\."
        return cls(layer, name, embedding, hidden, projection, final, others)

    @classmethod
    def qwen(cls, layer: LayerConfig) -> Self:
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
        others = r"^(?!mtp\.)|^mtp\.layers\.(?!0\.)"
        return cls(layer, "mtp.layers.0", *norms, "mtp.fc", "mtp.norm", others)
