"""Gemma 4's assistant (frozen-KV MTP), which attends to a copy of two target layers' KV."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from draftwire_draft.heads.interface import Extend, Fields, Guess, Head, HeadKind, require_same
from draftwire_draft.heads.vocabulary import check_token_ids
from draftwire_engine.batch import Batch
from draftwire_engine.kv_layouts.pages import KvCache, KvShape
from draftwire_engine.layers.linear import Linear, load_linear
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.norm import Norm
from draftwire_engine.models.family import Family
from draftwire_engine.models.gemma4 import Gemma4


class _Assistant(Gemma4):
    def __init__(self, source: PreTrainedConfig, target: Gemma4) -> None:
        self._target = target
        super().__init__(source)
        # Its queries are one position past the newest key, and transformers' mask for them covers
        # `sliding_window` + 1 keys.
        layers = (
            replace(each, window=each.window and each.window + 2) for each in self.config.layers
        )
        self.config = replace(self.config, layers=tuple(layers))

    def last_layer_with_kv(self, kind: str) -> int:
        return self._target.last_layer_with_kv(kind)


class GemmaAssistant(HeadKind):
    def __init__(self, fields: Fields, target: Family) -> None:
        super().__init__(fields, target)
        if not isinstance(target, Gemma4):
            raise ValueError(f"it reads the KV of a Gemma 4, not of a {target.config.family}")
        self.source = AutoConfig.for_model(**fields)
        self.family = _Assistant(self.source, target)
        self.config, self.state_layers = self.family.config, [len(target.config.layers)]
        self.sources = [layer.kv_source or 0 for layer in self.config.layers]
        self.kv_layers = sorted(set(self.sources))
        require_same("hidden size", self.source.backbone_hidden_size, target.config.hidden_size)
        require_same("vocabulary", self.config.vocab_size, target.config.vocab_size)
        for layer, source in zip(self.config.layers, self.sources, strict=True):
            require_same(f"layer {source}", layer.kv, target.config.layers[source].kv)

    @property
    def page_layouts(self) -> list[KvShape]:
        return [self.target.config.layers[index].kv for index in self.kv_layers]

    def build(self, own: Loader, targets: Loader) -> Head:
        return _AssistantHead(self, own, targets)


class _AssistantHead(Head):
    def __init__(self, kind: GemmaAssistant, own: Loader, targets: Loader) -> None:
        config, self._wide = kind.config, kind.target.config.hidden_size
        self._ops, self._kind = own.ops, kind
        self._embedding = kind.target.load_embedding(targets)
        self._down = load_linear(own, "pre_projection", 2 * self._wide, config.hidden_size)
        self._up = load_linear(own, "post_projection", config.hidden_size, self._wide)
        self._layers = [
            kind.family.load_layer(own, f"model.layers.{index}", layer)
            for index, layer in enumerate(config.layers)
        ]
        self._norm = Norm(own, "model.norm", config)
        self._output = kind.family.load_output(own)
        self._clusters = (
            _Clusters(kind, own, self._output) if kind.source.use_ordered_embeddings else None
        )
        cos_sin = torch.tensor([[1.0, 0.0]], device=own.ops.device)
        self._no_rotation = [
            cos_sin.repeat_interleave(dim // 2, dim=1) for _, dim in kind.page_layouts
        ]
        self._scale = kind.target.embedding_scale

    def read(self, batch: Batch, aux_hidden_states: Tensor, cache: KvCache) -> None:
        """The target has applied RoPE to the keys, so they are stored with no rotation."""
        unrotated = replace(batch, positions=torch.zeros_like(batch.positions))
        widths = [2 * heads * dim for heads, dim in self._kind.page_layouts]
        by_layer = aux_hidden_states[:, self._wide :].split(widths, dim=1)
        for kv, rotary, layer in zip(by_layer, self._no_rotation, cache.layers, strict=True):
            stand_in_queries = kv[:, : kv.shape[1] // 2]
            self._ops.rotate_and_store(
                torch.cat([stand_in_queries, kv], dim=1), rotary, unrotated, layer
            )

    def begin(
        self, roots: Batch, aux_hidden_states: Tensor, cache: KvCache
    ) -> tuple[Guess, Extend]:
        self.read(roots, aux_hidden_states, cache)
        newest = roots.token_ids[roots.output_rows, None]
        zeros = torch.zeros_like(newest)
        first = self._ops.below_roots(roots, newest, 0, zeros, zeros)
        step = partial(self._step, cache)
        return step(first, aux_hidden_states[roots.output_rows, : self._wide]), step

    def _step(self, cache: KvCache, nodes: Batch, states: Tensor) -> Guess:
        """Every node is at the newest token's position, and sees the target's KV alone."""
        nodes = replace(
            nodes, positions=nodes.tree_starts + 1, ancestors=torch.ones_like(nodes.ancestors)
        )
        embedded = self._embedding.rows(nodes.token_ids) * self._scale
        x = self._down(torch.cat([embedded, states], dim=1)).float()
        for layer, source in zip(self._layers, self._kind.sources, strict=True):
            kv = cache.layers[self._kind.kv_layers.index(source)]
            x = layer.output(x, layer.mixer(layer.input_norm(x), nodes, kv))
        x = self._norm(x)
        return Guess((self._clusters or self._output)(x), self._up(x).float())


class _Clusters:
    """Scores only the tokens of the few clusters whose centroids score highest."""

    def __init__(self, kind: GemmaAssistant, loader: Loader, output: Linear) -> None:
        config, count = kind.config, kind.source.num_centroids
        self._output, self._chosen = output, kind.source.centroid_intermediate_top_k
        self._centroids = load_linear(
            loader, "masked_embedding.centroids", config.hidden_size, count
        )
        ordering = loader.integers("masked_embedding.token_ordering", config.vocab_size)
        self._members = check_token_ids(
            "masked_embedding.token_ordering", ordering, config.vocab_size
        ).view(count, -1)

    def __call__(self, x: Tensor) -> Tensor:
        token_ids = self._members[self._centroids(x).topk(self._chosen).indices].flatten(1)
        rows = self._output.rows(token_ids.flatten()).unflatten(0, token_ids.shape)
        scores: Tensor = (rows * x[:, None]).sum(2)
        logits = scores.new_full((len(x), self._members.numel()), -torch.inf)
        return logits.scatter_(1, token_ids, scores)
