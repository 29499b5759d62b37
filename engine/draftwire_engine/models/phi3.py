"""Phi-3 and Phi-4: a Llama whose projections are stored fused, and which may use LongRoPE."""

import logging
from dataclasses import replace

from draftwire_engine.config import LayerConfig, ModelConfig
from draftwire_engine.layers.attention import AttentionStyle
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.mlp import Mlp
from draftwire_engine.layers.rotary import fix_long_rope
from draftwire_engine.models.family import Family
from draftwire_engine.models.hf_config import alike_layers, model_config

logger = logging.getLogger(__name__)


class Phi3(Family):
    style = AttentionStyle(is_fused=True)

    def _configure(self) -> ModelConfig:
        source = self.source
        context, window = source.max_position_embeddings, source.sliding_window or 0
        windows = [window if window < context else 0] * source.num_hidden_layers
        config = model_config(source, alike_layers(source, windows, partial_rotary=True))
        if (rope := config.layers[0].rope)["rope_type"] != "longrope":
            return config
        # As in vLLM, the long factors must be asked for, since they do worse on short texts.
        original = min(rope["original_max_position_embeddings"], context)
        is_long = (self.max_model_len or 0) > original
        if not self.max_model_len and original < context:
            logger.warning(
                "this model's context is %d tokens; a --max-model-len of up to %d lengthens it "
                "with LongRoPE's long factors, which change the text of short requests too",
                original,
                context,
            )
        rope = fix_long_rope(rope, context, is_long=is_long)
        layers = tuple(replace(layer, rope=rope) for layer in config.layers)
        return replace(config, layers=layers, max_positions=context if is_long else original)

    def mlp(self, loader: Loader, name: str, layer: LayerConfig) -> Mlp:
        return Mlp(
            loader, f"{name}.mlp", self.config, layer.intermediate_size, fused="gate_up_proj"
        )
