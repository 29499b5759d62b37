"""DeepSeek V3 and R1, and the models of their architecture: Kimi K2, DeepSeek V3.2 and GLM-5."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import cast

from draftwire_engine.config import IndexerConfig, LayerConfig, ModelConfig
from draftwire_engine.kv_layouts.latent import IndexedLatent, Latent
from draftwire_engine.kv_layouts.pages import KvShape
from draftwire_engine.layers.latent_attention import LatentAttention, LatentStyle
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.sparse_attention import SparseAttention
from draftwire_engine.models.decoder import DecoderLayer, Mixer
from draftwire_engine.models.family import LLAVA_PREFIX, WRAPPED_PREFIX
from draftwire_engine.models.glm4_moe import Glm4Moe
from draftwire_engine.models.hf_config import model_config
from draftwire_engine.models.mtp import MtpLayout
from draftwire_engine.unsupported import refuse_if

# DeepSeek's own code reads these. transformers does not, and always acts as with these values.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
# The kernels assume these sizes without checking them.
_LATENT_SIZES = {"kv_lora_rank": (32, 64, 128, 256, 512), "qk_rope_head_dim": (16, 32, 64)}
_MAX_TOP_K, _MAX_INDEX_HEADS, _MAX_INDEX_DIM = 4096, 128, 128


def _require_sizes(source: object, allowed: Mapping[str, Container[int]]) -> None:
    for name, sizes in allowed.items():
        size = getattr(source, name)
        refuse_if(f"{name} {size}", size not in sizes)


class DeepseekV3(Glm4Moe):
    """It differs from GLM-4.5 only in its attention."""

    def _configure(self) -> ModelConfig:
        source = self.source
        for name, fixed in _FIXED.items():
            value = getattr(source, name, fixed)
            refuse_if(f"{name} {value}", value != fixed)
        _require_sizes(source, _LATENT_SIZES)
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
        kind = SparseAttention if layer.indexer else LatentAttention
        return kind(loader, f"{name}.self_attn", self.config, layer, style)


class KimiK25(DeepseekV3):
    """The text model of Kimi K2.5 and its successors."""

    prefix, other_prefix = LLAVA_PREFIX, WRAPPED_PREFIX

    @property
    def unneeded(self) -> str:
        return rf"{super().unneeded}|^(model\.)?(vision_tower|mm_projector)\."


class DeepseekV32(DeepseekV3):
    """Its attention is sparse: a row sees only the `index_topk` tokens that an indexer chooses."""

    indexer_interleaves = False

    def _configure(self) -> ModelConfig:
        source, config = self.source, super()._configure()
        refuse_if("rope_interleave false", not getattr(source, "rope_interleave", True))
        refuse_if("an indexer without q_lora_rank", not source.q_lora_rank)
        for kind in source.layer_types:
            refuse_if(kind, kind != "indexed_attention")
        kinds = ["sparse" if layer.moe else "dense" for layer in config.layers]
        refuse_if(
            "mlp_layer_types that first_k_dense_replace does not give",
            source.mlp_layer_types[: len(kinds)] != kinds,
        )
        sizes = {
            "index_topk": range(1, _MAX_TOP_K + 1),
            "index_n_heads": range(1, _MAX_INDEX_HEADS + 1),
            "index_head_dim": range(source.qk_rope_head_dim + 16, _MAX_INDEX_DIM + 1, 16),
        }
        _require_sizes(source, sizes)
        indexer = IndexerConfig(
            source.index_topk,
            source.index_n_heads,
            source.index_head_dim,
            getattr(source, "indexer_rope_interleave", self.indexer_interleaves),
        )
        layers = (
            replace(layer, indexer=indexer, pages=self._indexed() if is_own else layer.pages)
            for layer, is_own in zip(config.layers, self._own_indexers(), strict=True)
        )
        return replace(config, layers=tuple(layers))

    def _own_indexers(self) -> list[bool]:
        """Tells for each layer whether it has an indexer."""
        count = self.source.num_hidden_layers
        kinds = (getattr(self.source, "indexer_types", None) or ["full"] * count)[:count]
        for kind in kinds:
            refuse_if(f"the indexer type {kind}", kind not in ("full", "shared"))
        refuse_if(f"{len(kinds)} indexer_types for {count} layers", len(kinds) < count)
        refuse_if("indexer_types that begin with shared", kinds[0] == "shared")
        return [kind == "full" for kind in kinds]

    def _indexed(self) -> IndexedLatent:
        source, rope_dim = self.source, self.source.qk_rope_head_dim
        keys = Latent(source.index_head_dim - rope_dim, rope_dim)
        return IndexedLatent(Latent(source.kv_lora_rank, rope_dim), keys)

    def load_layers(self, loader: Loader) -> list[DecoderLayer[Mixer | None]]:
        layers = super().load_layers(loader)
        for earlier, later in pairwise(cast(SparseAttention, each.mixer) for each in layers):
            later.selection = earlier.selection
        return layers

    def mtp(self) -> MtpLayout:
        """The MTP layer always has an indexer of its own."""
        layout = super().mtp()
        return replace(
            layout,
            layer=replace(layout.layer, pages=self._indexed()),
            shares_selection=getattr(self.source, "index_share_for_mtp_iteration", False),
        )

    @property
    def unneeded(self) -> str:
        """A layer that shares an indexer may still store one."""
        sharing = (str(index) for index, is_own in enumerate(self._own_indexers()) if not is_own)
        return rf"{super().unneeded}|\.layers\.({'|'.join(sharing)})\.self_attn\.indexer\."


class Glm5(DeepseekV32):
    indexer_interleaves = True
