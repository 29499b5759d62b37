"""The Llama family, which most others vary only a little."""

from dataclasses import replace

from draftwire_engine.config import ModelConfig, MoeConfig
from draftwire_engine.layers.rotary import scaled_context
from draftwire_engine.models.family import Family
from draftwire_engine.models.hf_config import alike_layers, model_config
from draftwire_engine.unsupported import refuse_if


class Llama(Family):
    partial_rotary = False  # It is set if the family honours `partial_rotary_factor`.
    reads_attention_bias = False  # It is set if `style` honours `attention_bias`.

    def _configure(self) -> ModelConfig:
        alike = alike_layers(self.source, self._windows(), partial_rotary=self.partial_rotary)
        layers = [replace(layer, moe=self._moe(index)) for index, layer in enumerate(alike)]
        return model_config(self.source, layers, reads_attention_bias=self.reads_attention_bias)

    def _moe(self, index: int) -> MoeConfig | None:
        """Describes the layer's experts, if it has any."""
        return None

    def _windows(self) -> list[int]:
        source = self.source
        # transformers' Llama ignores these in a prefill, but its KV cache then obeys them.
        context = scaled_context(source.rope_parameters, source.max_position_embeddings)
        for name in ("sliding_window", "attention_chunk_size"):
            span = getattr(source, "use_sliding_window", True) and getattr(source, name, None)
            refuse_if(f"{name} in a Llama", span and span < context)
        return [0] * int(source.num_hidden_layers)
