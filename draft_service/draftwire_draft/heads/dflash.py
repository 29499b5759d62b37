"""DFlash: one pass scores a block of masked positions, attending to auxiliary hidden states."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from draftwire.tree import MAX_DRAFT_NODES
from draftwire_draft.heads.interface import Extend, Fields, Guess, Head, HeadKind
from draftwire_draft.heads.layouts import (
    Layers,
    default_aux_layers,
    is_speculators,
    refuse_last_output,
    settings_of,
)
from draftwire_draft.heads.vocabulary import Vocabulary
from draftwire_engine.batch import Batch
from draftwire_engine.kv_layouts.pages import KvCache, LayerCache
from draftwire_engine.layers.attention import Attention
from draftwire_engine.layers.linear import load_linear
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.norm import Norm
from draftwire_engine.models.decoder import DecoderLayer, FeedForward
from draftwire_engine.models.family import Family
from draftwire_engine.models.gemma3 import Gemma3
from draftwire_engine.models.hf_config import windows_by_type
from draftwire_engine.models.qwen import Qwen3

# Takes rows of the block, and the token before each. Returns their scores, and any confidences.
Refine: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]


class DFlash(HeadKind):
    # This is the default of `sample_from_anchor`. If true, each row predicts the next token, and
    # otherwise its own masked one.
    predicts_next = False

    def __init__(self, fields: Fields, target: Family) -> None:
        super().__init__(fields, target)
        self.settings = settings = settings_of(fields)
        self.layers = Layers(fields, target)
        source = self.layers.source
        has_types = getattr(source, "layer_types", None)
        windows = windows_by_type(source) if has_types else [0] * source.num_hidden_layers
        # In speculators a block's rows share one window, which ends before the block.
        self.shares_window = is_speculators(fields)
        if is_speculators(fields):
            windows = [window and window + 1 for window in windows]
            named = settings.get("aux_hidden_state_layer_ids")
            self.state_layers = named or default_aux_layers(target)
            refuse_last_output(self.state_layers, target)
            is_causal = not settings.get("sliding_window_non_causal")
            self.causal = [is_causal and bool(window) for window in windows]
        else:
            named = settings.get("target_layer_ids")
            outputs = named or _spread(len(windows), len(target.config.layers))
            self.state_layers = [each + 1 for each in outputs]
            override = settings.get("is_causal", settings.get("causal"))
            self.causal = [bool(window if override is None else override) for window in windows]
        self.config = self.layers.config(windows)
        self.block_rows = settings.get("block_size", 8 if is_speculators(fields) else 16)
        predicts_next = settings.get("sample_from_anchor", self.predicts_next)
        self.block_depth = self.block_rows - (not predicts_next)
        if type(self.block_rows) is not int or not 2 <= self.block_rows <= MAX_DRAFT_NODES:
            raise ValueError(
                f"a block_size of {self.block_rows} is not from 2 to {MAX_DRAFT_NODES}"
            )
        self.mask_token = settings.get("mask_token_id", -1)
        if type(self.mask_token) is not int or not 0 <= self.mask_token < self.config.vocab_size:
            raise ValueError("it names no mask_token_id within the vocabulary")

    def embedding_scale(self, is_borrowed: bool) -> float:
        """Z Lab's heads take the output of the target's embedding module, which Gemma scales.
        speculators trains on a plain copy of its weights."""
        takes_module = is_borrowed and not is_speculators(self.fields)
        is_scaled = takes_module and isinstance(self.target, Gemma3)
        default = self.target.embedding_scale if is_scaled else self.layers.embedding_scale
        return float(self.settings.get("input_embedding_scale", default))

    def build(self, own: Loader, targets: Loader) -> Head:
        return BlockHead(self, own, targets)


def _spread(count: int, target_layers: int) -> list[int]:
    """Z Lab's default layer ids: one for each of the head's layers, evenly spaced."""
    if count == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)]


class BlockHead(Head):
    """A node's state is the index of the block row that scored its children."""

    def __init__(self, kind: DFlash, own: Loader, targets: Loader) -> None:
        config, self._kind, self._ops = kind.config, kind, own.ops
        self._vocabulary = Vocabulary(kind, own, targets)
        self._embedding_scale = kind.embedding_scale(not own.weights.has("embed_tokens.weight"))
        inputs = len(kind.state_layers) * kind.target.config.hidden_size
        self._fc = load_linear(own, "fc", inputs, config.hidden_size)
        self._context_norm = Norm(own, "hidden_norm", config)
        self._final_norm = Norm(own, "norm", config)
        self._layers = [self._layer(own, index) for index in range(len(config.layers))]

    def _layer(self, own: Loader, index: int) -> DecoderLayer[Attention]:
        return self._kind.layers.build(
            own, f"layers.{index}", self._kind.config, index, Qwen3.style
        )

    def _around_attention(self, index: int, attend: FeedForward, x: Tensor) -> Tensor:
        return attend(x)

    def read(self, batch: Batch, aux_hidden_states: Tensor, cache: KvCache) -> None:
        context = self._context_norm(self._fc(aux_hidden_states))
        for layer, kv in zip(self._layers, cache.layers, strict=True):
            layer.mixer.store(context, batch, kv)

    def begin(
        self, roots: Batch, aux_hidden_states: Tensor, cache: KvCache
    ) -> tuple[Guess, Extend]:
        kind, newest = self._kind, roots.token_ids[roots.output_rows]
        rows = self._run_block(roots, newest, aux_hidden_states, cache)
        blocks = rows.unflatten(0, (-1, kind.block_rows))
        states = blocks[:, -kind.block_depth :].flatten(0, 1).contiguous()
        scores = self._vocabulary.score(states)
        if (multiplier := kind.settings.get("output_multiplier", 1)) != 1:
            scores *= multiplier
        if cap := kind.settings.get("final_logit_softcapping"):
            self._ops.soft_cap(scores, float(cap))
        refine = self._refiner(scores, states)

        def guess(rows: Tensor, previous: Tensor) -> Guess:
            refined, confidences = refine(rows, previous)
            return Guess(self._vocabulary.widen(refined), rows, confidences)

        first_rows = torch.arange(len(newest), device=newest.device) * kind.block_depth
        return guess(first_rows, newest), lambda nodes, rows: guess(rows + 1, nodes.token_ids)

    def _refiner(self, scores: Tensor, states: Tensor) -> Refine:
        return lambda rows, previous: (scores[rows], None)

    def _run_block(
        self, roots: Batch, newest: Tensor, aux_hidden_states: Tensor, cache: KvCache
    ) -> Tensor:
        """The new context rows share each layer's QKV matmul with the block's rows."""
        kind, context = self._kind, self._context_norm(self._fc(aux_hidden_states))
        token_ids = newest.new_full((len(newest), kind.block_rows), kind.mask_token)
        token_ids[:, 0] = newest
        nodes = torch.arange(1, kind.block_rows + 1, device=newest.device)
        up_to_itself = (torch.full_like(token_ids, 2) << nodes) - 1
        causal = self._ops.below_roots(
            roots, token_ids, 1, nodes.expand_as(token_ids), up_to_itself
        )
        positions = torch.cat([roots.positions, causal.positions])
        both = replace(roots, positions=positions, slots=torch.cat([roots.slots, causal.slots]))
        if kind.shares_window:
            causal = replace(causal, positions=causal.tree_starts + 1)
        whole = replace(
            causal, ancestors=torch.full_like(causal.ancestors, (2 << kind.block_rows) - 1)
        )

        def attend(attention: Attention, seen: Batch, kv: LayerCache, x: Tensor) -> Tensor:
            queries = attention.store(torch.cat([context, x]), both, kv)
            return attention.attend(queries[len(context) :], seen, kv)

        x = self._vocabulary.embed(causal.token_ids) * self._embedding_scale
        for index, (layer, kv) in enumerate(zip(self._layers, cache.layers, strict=True)):
            run = partial(attend, layer.mixer, causal if kind.causal[index] else whole, kv)
            x = layer.output(x, self._around_attention(index, run, layer.input_norm(x)))
        return self._final_norm(x)
