"""An upper bound on the memory that an eager pass takes, apart from its logits."""

from draftwire_engine.config import LayerConfig, ModelConfig
from draftwire_engine.kernels.triton import attention
from draftwire_engine.kv_layouts.latent import Latent
from draftwire_engine.parallel.shards import Shard

# Bytes for each value of a row. Each is the sum of the copies that can be alive at once.
_HIDDEN = 32  # The residual, what is added to it, and auxiliary hidden states.
_INNER = 10  # An MLP's gate and up in f32, and their product in 16 bits.
_HEAD = 12  # Queries, keys and values, before and after rotation, and the result.
_LATENT_HEAD = 8  # The same, less keys and values, which all heads share.
_F32 = 4


def pass_bytes(config: ModelConfig, shard: Shard, rows: int) -> int:
    """The worst pass mixes trees with a prompt's chunk, since its rows then save their splits."""
    widest = max(
        max(_attention(config, layer, shard, rows), rows * _feed_forward(config, layer, shard))
        for layer in config.layers
    )
    return rows * _HIDDEN * config.hidden_size + widest


def _attention(config: ModelConfig, layer: LayerConfig, shard: Shard, rows: int) -> int:
    heads, pages = shard.width(config.query_heads), layer.pages
    if isinstance(pages, Latent):  # Hopper's larger tiles make the most splits.
        shape = attention.shape_of(heads, 1, pages.rank, pages.rope_dim, on_hopper=True)
    else:
        shape = attention.shape_of(heads, shard.width(layer.kv.heads), layer.kv.head_dim)
    states = attention.rows_at_once(shape, rows) * shape.splits * (shape.dim + 2) * _F32
    return heads * (rows * (_LATENT_HEAD if shape.rope else _HEAD) * shape.dim + states)


def _feed_forward(config: ModelConfig, layer: LayerConfig, shard: Shard) -> int:
    if not (moe := layer.moe):
        return _INNER * shard.width(layer.intermediate_size)
    routed = moe.top_k * (_INNER * moe.intermediate_size + _F32 * config.hidden_size)
    return routed + _INNER * shard.width(moe.shared_size)
