"""An upper bound on the memory that an eager pass takes, apart from its logits."""

from draftwire.tree import MAX_DRAFT_NODES
from draftwire_engine.config import LayerConfig, ModelConfig
from draftwire_engine.kernels.triton import attention, indexer, sparse_attention
from draftwire_engine.kv_layouts.delta_net import DeltaShape
from draftwire_engine.kv_layouts.latent import latent_of
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS
from draftwire_engine.parallel.shards import Shard

# These are the bytes for each value of a row, summed over the copies that can be alive at once.
_HIDDEN = 32  # The residual, what is added to it, and auxiliary hidden states.
_INNER = 10  # An MLP's gate and up in f32, and their product in 16 bits.
_UNGATED_INNER = 6  # An MLP without a gate holds only its up and the result.
_HEAD = 12  # Queries, keys and values, before and after rotation, and the result.
_LATENT_HEAD = 6  # Latent attention holds no keys and values for each head.
_RECURRENT = 7  # The projections in 16 bits, and the convolution's result and the output in f32.
_F32 = 4


def pass_bytes(config: ModelConfig, shard: Shard, rows: int, context: int) -> int:
    """The worst pass mixes trees with a prompt's chunk, since its rows then save their splits."""
    widest = max(
        max(_mixer(config, layer, shard, rows), rows * _feed_forward(config, layer, shard))
        for layer in config.layers
    )
    return rows * _HIDDEN * config.hidden_size + max(widest, indexer_bytes(config, rows, context))


def indexer_bytes(config: ModelConfig, rows: int, context: int) -> int:
    """Counts an indexer's queries and scores, which are freed before its layer attends."""
    return max(
        (
            rows * _LATENT_HEAD * each.heads * each.head_dim
            + indexer.scratch_bytes(rows, each.top_k, context + MAX_DRAFT_NODES + PAGE_TOKENS)
            for each in {layer.indexer for layer in config.layers}
            if each
        ),
        default=0,
    )


def _mixer(config: ModelConfig, layer: LayerConfig, shard: Shard, rows: int) -> int:
    if isinstance(shape := layer.pages, DeltaShape):
        # Ranks that share a Mamba group gather its whole output, and copy that once.
        gathered = 2 * _F32 * shape.value_width * (shard.size > shape.key_heads)
        return rows * (_RECURRENT * sum(shape.sharded(shard).projected_parts) + gathered)
    return _attention(config, layer, shard, rows) if layer.has_mixer else 0


def _attention(config: ModelConfig, layer: LayerConfig, shard: Shard, rows: int) -> int:
    heads, pages = shard.width(config.query_heads), latent_of(layer.pages)
    if pages and layer.indexer:  # Only a pass of few rows saves states, which are then most of it.
        states = sparse_attention.scratch_bytes(rows, heads, pages.rank)
        return max(
            rows * (_LATENT_HEAD * heads * pages.rank + _F32 * layer.indexer.top_k), 2 * states
        )
    if pages:  # Hopper's larger tiles make the most splits.
        shape = attention.shape_of(heads, 1, pages.rank, pages.rope_dim, on_hopper=True)
    else:
        shape = attention.shape_of(heads, shard.width(layer.kv.heads), layer.kv.head_dim)
    states = attention.rows_at_once(shape, rows) * shape.splits * (shape.dim + 2) * _F32
    return heads * (rows * (_LATENT_HEAD if shape.rope else _HEAD) * shape.dim + states)


def _feed_forward(config: ModelConfig, layer: LayerConfig, shard: Shard) -> int:
    inner = _INNER if config.activation.is_gated else _UNGATED_INNER
    if not (moe := layer.moe):
        return inner * shard.width(layer.intermediate_size)
    hidden = moe.latent_size or config.hidden_size
    routed = moe.top_k * (inner * moe.intermediate_size + _F32 * hidden)
    return routed + inner * shard.width(moe.shared_size)
