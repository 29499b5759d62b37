"""Mistral: a Llama whose layers may have a sliding window."""

from draftwire_engine.config import windows_by_type
from draftwire_engine.models.llama import Llama


class Mistral(Llama):
    def _windows(self) -> list[int]:
        if getattr(self.source, "layer_types", None):
            return windows_by_type(self.source)
        return [self.source.sliding_window or 0] * int(self.source.num_hidden_layers)
