"""Qwen2 and Qwen3: Llamas whose later layers may have a sliding window."""

from draftwire_engine.config import windows_by_type
from draftwire_engine.models.layers import AttentionStyle
from draftwire_engine.models.llama import Llama


class Qwen2(Llama):
    style = AttentionStyle(has_bias=True)

    def _windows(self) -> list[int]:
        return windows_by_type(self.source)


class Qwen3(Qwen2):
    style = AttentionStyle(norms_heads=True)
