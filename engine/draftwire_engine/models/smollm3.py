"""SmolLM3: a Llama in which some layers have no positional encoding (NoPE)."""

from dataclasses import replace

from draftwire_engine.config import ModelConfig
from draftwire_engine.layers.rotary import NO_ROPE
from draftwire_engine.models.family import Family
from draftwire_engine.models.hf_config import alike_layers, model_config, windows_by_type


class SmolLM3(Family):
    def _configure(self) -> ModelConfig:
        source = self.source
        # Despite its name, `no_rope_layers` has a 1 for each layer that does use rope.
        layers = [
            layer if source.no_rope_layers[index] else replace(layer, rope=NO_ROPE)
            for index, layer in enumerate(alike_layers(source, windows_by_type(source)))
        ]
        return model_config(source, layers)
