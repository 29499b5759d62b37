"""Mistral: a Llama whose layers may all share one sliding window."""

from draftwire_engine.models.llama import Llama


class Mistral(Llama):
    def _windows(self) -> list[int]:
        return [self.source.sliding_window or 0] * int(self.source.num_hidden_layers)
