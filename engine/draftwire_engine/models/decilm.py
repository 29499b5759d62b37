"""Llama Nemotron Super (DeciLM): a Llama whose layers have their own sizes, and may lack attention.

transformers lacks it, so its config is read as a Llama's with one more field, `block_configs`.
"""

from dataclasses import replace
from typing import Any

from draftwire_engine.config import LayerConfig, ModelConfig
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models.decoder import DecoderLayer, Mixer
from draftwire_engine.models.hf_config import alike_layers, model_config
from draftwire_engine.models.llama import Llama
from draftwire_engine.unsupported import refuse_if

_MLP_MULTIPLE = 256
_READ = {"attention": ("no_op", "n_heads_in_group"), "ffn": ("ffn_mult",)}


class DeciLm(Llama):
    def _configure(self) -> ModelConfig:
        source = self.source
        kind = getattr(source, "position_embedding_type", "rope")
        refuse_if(f"the position_embedding_type {kind}", kind != "rope")
        blocks = zip(alike_layers(source, self._windows()), source.block_configs, strict=True)
        return model_config(source, [self._layer(*each) for each in blocks])

    def _layer(self, layer: LayerConfig, block: dict[str, dict[str, Any]]) -> LayerConfig:
        for part, settings in block.items():
            for key, value in settings.items():
                refuse_if(f"{key} in a block's {part}", value and key not in _READ.get(part, ()))
        size = int(2 * block["ffn"]["ffn_mult"] * self.source.hidden_size / 3)
        layer = replace(layer, intermediate_size=size + -size % _MLP_MULTIPLE)
        if block["attention"].get("no_op"):
            return replace(layer, has_mixer=False)
        heads = self.source.num_attention_heads // block["attention"]["n_heads_in_group"]
        return replace(layer, kv=layer.kv._replace(heads=heads))

    def load_layer(
        self, loader: Loader, name: str, layer: LayerConfig
    ) -> DecoderLayer[Mixer | None]:
        if layer.has_mixer:
            return super().load_layer(loader, name, layer)
        return DecoderLayer(
            ops=loader.ops,
            input_norm=self.norm(loader, f"{name}.post_attention_layernorm"),
            mixer=None,
            mlp=self.mlp(loader, name, layer),
        )
