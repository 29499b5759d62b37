"""EAGLE: one layer that predicts the target's next hidden state from its last one and a token."""

from abc import abstractmethod
from functools import partial

import torch
from torch import Tensor

from draftwire_draft.heads.interface import Extend, Fields, Guess, Head, HeadKind
from draftwire_draft.heads.layouts import Layers, llama_layer, style_of
from draftwire_draft.heads.vocabulary import Vocabulary
from draftwire_engine.batch import Batch
from draftwire_engine.kv_layouts.pages import KvCache
from draftwire_engine.layers.attention import Attention
from draftwire_engine.layers.linear import load_linear
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models.decoder import DecoderLayer
from draftwire_engine.models.family import Family


class Eagle(HeadKind):
    def __init__(self, fields: Fields, target: Family) -> None:
        super().__init__(fields, target)
        self.layers = Layers(fields, target)
        source = self.layers.source
        # Some configs keep the target's num_hidden_layers, so only the first layer is read. The
        # tensors of a real second layer are refused as unused.
        is_sliding = "sliding_attention" in (getattr(source, "layer_types", None) or ())[:1]
        window = source.sliding_window if is_sliding else 0
        self.config = self.layers.config([window])
        self.state_layers = [len(target.config.layers)]

    def build(self, own: Loader, targets: Loader) -> Head:
        return _Eagle(self, own, targets)


class OneLayer(Head):
    """A row takes a token and a hidden state: the target's if known, else the head's last."""

    _layer: DecoderLayer[Attention]

    @abstractmethod
    def _first_states(self, aux_hidden_states: Tensor) -> Tensor: ...

    @abstractmethod
    def _inputs(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the residual, and the attention's input."""

    @abstractmethod
    def _guess(self, output: Tensor) -> Guess: ...

    def read(self, batch: Batch, aux_hidden_states: Tensor, cache: KvCache) -> None:
        _, x = self._inputs(batch.token_ids, self._first_states(aux_hidden_states))
        self._layer.mixer.store(x, batch, cache.layers[0])

    def begin(
        self, roots: Batch, aux_hidden_states: Tensor, cache: KvCache
    ) -> tuple[Guess, Extend]:
        step = partial(self._step, cache)
        return step(roots, self._first_states(aux_hidden_states)), step

    def _step(self, cache: KvCache, batch: Batch, states: Tensor) -> Guess:
        residual, x = self._inputs(batch.token_ids, states)
        attended = self._layer.mixer(x, batch, cache.layers[0])[batch.output_rows]
        return self._guess(self._layer.output(residual[batch.output_rows].float(), attended))


class _Eagle(OneLayer):
    def __init__(self, kind: Eagle, own: Loader, targets: Loader) -> None:
        config, hidden = kind.config, kind.config.hidden_size
        self._vocabulary = Vocabulary(kind, own, targets)
        self._fc = load_linear(own, "fc", 2 * hidden, hidden, has_bias=own.weights.has("fc.bias"))
        style = style_of(own, "layers.0")
        # EAGLE leaves out the norm before attention.
        self._layer = llama_layer(own, "layers.0", config, 0, style, input_norm=lambda x: x)

    def _first_states(self, aux_hidden_states: Tensor) -> Tensor:
        return aux_hidden_states

    def _inputs(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x = self._fc(torch.cat([self._vocabulary.embed(token_ids), states], dim=1))
        return x, self._layer.input_norm(x)

    def _guess(self, output: Tensor) -> Guess:
        return Guess(self._vocabulary.widen(self._vocabulary.score(output)), output)
