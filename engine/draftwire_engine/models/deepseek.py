"""DeepSeek V3 and R1, and the models of their architecture: Kimi K2, DeepSeek V3.2 and GLM-5."""

import logging
import math
from dataclasses import replace

from draftwire_engine.config import LayerConfig, ModelConfig
from draftwire_engine.kv_layouts.latent import Latent
from draftwire_engine.kv_layouts.pages import KvShape
from draftwire_engine.layers.latent_attention import LatentAttention, LatentStyle
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models.decoder import Mixer
from draftwire_engine.models.glm4_moe import Glm4Moe
from draftwire_engine.models.hf_config import model_config
from draftwire_engine.unsupported import refuse_if

logger = logging.getLogger(__name__)

# DeepSeek's own code reads these. transformers does not, and always acts as with these values.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


class DeepseekV3(Glm4Moe):
    """It differs from GLM-4.5 only in its attention."""

    def _configure(self) -> ModelConfig:
        source = self.source
        for name, fixed in _FIXED.items():
            value = getattr(source, name, fixed)
            refuse_if(f"{name} {value}", value != fixed)
        pages = Latent(source.kv_lora_rank, source.qk_rope_head_dim)
        kv, rope = KvShape(1, pages.rank + pages.rope_dim), dict(source.rope_parameters)
        rope["interleaves"] = getattr(source, "rope_interleave", True)
        layers = [
            LayerConfig(kv, source.intermediate_size, rope, pages=pages, moe=self._moe(index))
            for index in range(source.num_hidden_layers)
        ]
        return model_config(source, layers)

    def mixer(self, loader: Loader, name: str, layer: LayerConfig) -> Mixer:
        source, rope = self.source, layer.rope
        scale = (source.qk_nope_head_dim + source.qk_rope_head_dim) ** -0.5
        if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
            scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
        sizes = source.q_lora_rank, source.qk_nope_head_dim, source.v_head_dim
        style = LatentStyle(*sizes, scale, interleaves=rope["interleaves"])
        return LatentAttention(loader, f"{name}.self_attn", self.config, layer, style)


class KimiK25(DeepseekV3):
    """The text model of Kimi K2.5 and its successors."""

    prefix, output_name = "language_model.model", "language_model.lm_head"

    @property
    def unneeded(self) -> str:
        return rf"{super().unneeded}|^(model\.)?(vision_tower|mm_projector)\."


class DeepseekV32(DeepseekV3):
    """Sparse attention, as in GLM-5 too: an indexer lets a row see its best `index_topk` tokens.

    Up to that length it sees them all. So the context ends there, and the indexer is never run.
    """

    def _configure(self) -> ModelConfig:
        source, config = self.source, super()._configure()
        refuse_if("rope_interleave false", not getattr(source, "rope_interleave", True))
        for kind in source.layer_types:
            refuse_if(kind, kind != "indexed_attention")
        kinds = ["sparse" if layer.moe else "dense" for layer in config.layers]
        refuse_if(
            "mlp_layer_types that first_k_dense_replace does not give",
            source.mlp_layer_types[: len(kinds)] != kinds,
        )
        if source.index_topk < config.max_positions:
            logger.warning(
                "this model's context is limited to %d of %d tokens (index_topk): past that its "
                "attention is sparse, which draftwire does not support",
                source.index_topk,
                config.max_positions,
            )
        return replace(config, max_positions=min(config.max_positions, source.index_topk))

    @property
    def unneeded(self) -> str:
        return rf"{super().unneeded}|\.self_attn\.indexer\."
