"""MiniMax-M2: experts in Mixtral's layout, and a norm across all of a row's heads."""

from dataclasses import replace

from torch import Tensor

from draftwire_engine.config import LayerConfig, ModelConfig, MoeConfig
from draftwire_engine.layers.attention import Attention, AttentionStyle
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models.decoder import Mixer
from draftwire_engine.models.hf_config import local_experts
from draftwire_engine.models.llama import Llama
from draftwire_engine.models.mistral import Mixtral
from draftwire_engine.parallel.shards import length, locate
from draftwire_engine.unsupported import refuse_if


class MiniMaxM2(Llama):
    partial_rotary = True
    moe_name = Mixtral.moe_name
    moe_layout = replace(Mixtral.moe_layout, choice_bias="e_score_correction_bias")

    def _moe(self, index: int) -> MoeConfig:
        scoring = getattr(self.source, "scoring_func", "sigmoid")  # Only vLLM reads it.
        refuse_if(f"the scoring_func {scoring}", scoring != "sigmoid")
        return replace(local_experts(self.source), is_sigmoid=True, has_bias=True)

    def mixer(self, loader: Loader, name: str, layer: LayerConfig) -> Mixer:
        return _RowNormAttention(loader, f"{name}.self_attn", self.config, layer)


class _RowNormAttention(Attention):
    def __init__(self, loader: Loader, name: str, config: ModelConfig, layer: LayerConfig) -> None:
        super().__init__(loader, name, config, layer, AttentionStyle())
        dim, counts = layer.kv.head_dim, (config.query_heads, layer.kv.heads)
        self._own = [loader.ranks.shard.heads(count, dim) for count in counts]
        self._weights = [
            loader.floats(f"{name}.{part}_norm.weight", count * dim)[None]
            for part, count in zip("qk", counts, strict=True)
        ]

    def _norm(self, qkv: Tensor) -> None:
        if self._ranks.shard.size > 1:
            self._norm_across_ranks(qkv)
            return
        queries, keys = self._weights
        self._ops.norm_heads(qkv, queries, self._epsilon)
        self._ops.norm_heads(qkv, keys, self._epsilon, start=queries.numel())

    def _norm_across_ranks(self, qkv: Tensor) -> None:
        """Each rank norms the whole rows, since torch's sums of squares depend on the batch."""
        widths = [length(each) for each in self._own]
        both = qkv[:, : sum(widths)]
        parts = both.split(widths, dim=1), self._ranks.stack(both).split(widths, dim=2)
        for own, by_rank, extent, weights in zip(*parts, self._own, self._weights, strict=True):
            # Ranks may replicate a KV head.
            copies = len(by_rank) * length(extent) // weights.numel()
            whole = by_rank[::copies].movedim(0, 1).flatten(1).contiguous()
            self._ops.norm_heads(whole, weights, self._epsilon)
            _, (columns,) = locate((extent,))
            own.copy_(whole[:, columns])
