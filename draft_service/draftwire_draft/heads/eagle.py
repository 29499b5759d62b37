"""EAGLE: a layer that guesses the target's next final state from its last one and a token."""

from abc import abstractmethod
from functools import partial

import torch
from torch import Tensor

from draftwire_draft.heads.interface import Extend, Fields, Guess, Head, HeadKind
from draftwire_draft.heads.layouts import layer_config, style_of
from draftwire_draft.heads.vocabulary import Vocabulary
from draftwire_engine.batch import Batch
from draftwire_engine.config import ModelConfig, alike_layers
from draftwire_engine.loader import Loader
from draftwire_engine.models.family import Family
from draftwire_engine.models.layers import Block, Linear
from draftwire_engine.pages import KvCache


class Eagle(HeadKind):
    def __init__(self, fields: Fields, target: Family) -> None:
        super().__init__(fields, target)
        source = layer_config(fields, target)
        # Some configs keep the target's count of layers. A second layer's tensors would be refused.
        is_sliding = "sliding_attention" in (getattr(source, "layer_types", None) or ())[:1]
        window = source.sliding_window if is_sliding else 0
        self.config = ModelConfig.of(source, alike_layers(source, [window]))
        self.state_layers = [len(target.config.layers)]

    def build(self, own: Loader, targets: Loader) -> Head:
        return _Eagle(self, own, targets)


class OneLayer(Head):
    """A row's input is a token and a state: the target's where that is known, else its own last."""

    _block: Block

    @abstractmethod
    def _first_states(self, features: Tensor) -> Tensor: ...

    @abstractmethod
    def _inputs(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """The residual, and what the attention takes."""

    @abstractmethod
    def _guess(self, output: Tensor) -> Guess: ...

    def read(self, batch: Batch, features: Tensor, cache: KvCache) -> None:
        _, x = self._inputs(batch.token_ids, self._first_states(features))
        self._block.attention.store(x, batch, cache.layers[0])

    def begin(self, roots: Batch, features: Tensor, cache: KvCache) -> tuple[Guess, Extend]:
        return self._step(cache, roots, self._first_states(features)), partial(self._step, cache)

    def _step(self, cache: KvCache, batch: Batch, states: Tensor) -> Guess:
        residual, x = self._inputs(batch.token_ids, states)
        attended = self._block.attention(x, batch, cache.layers[0])[batch.output_rows]
        residual = residual[batch.output_rows].float()
        delta = self._block.feed_forward(residual, attended)
        return self._guess(residual + delta)


class _Eagle(OneLayer):
    def __init__(self, kind: Eagle, own: Loader, targets: Loader) -> None:
        config, hidden = kind.config, kind.config.hidden_size
        self._vocabulary = Vocabulary(kind, own, targets)
        self._mix = Linear(own, "fc", 2 * hidden, hidden, has_bias=own.weights.has("fc.bias"))
        self._block = Block(own, "layers.0", config, config.layers[0], style_of(own, "layers.0"))

    def _first_states(self, features: Tensor) -> Tensor:
        return features

    def _inputs(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x = self._mix(torch.cat([self._vocabulary.embed(token_ids), states], dim=1))
        return x, x

    def _guess(self, output: Tensor) -> Guess:
        return Guess(self._vocabulary.widen(self._vocabulary.score(output)), output)
