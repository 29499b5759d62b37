"""EAGLE-3: EAGLE's one layer, fed a mix of several layers' states, with its own output matrix."""

import torch
from torch import Tensor

from draftwire_draft.heads.eagle import Eagle, OneLayer
from draftwire_draft.heads.interface import Fields, Guess, Head
from draftwire_draft.heads.layouts import (
    default_aux_layers,
    is_speculators,
    refuse_last_output,
    settings_of,
    style_of,
)
from draftwire_draft.heads.vocabulary import Vocabulary
from draftwire_engine.loader import Loader
from draftwire_engine.models.family import Family
from draftwire_engine.models.layers import Block, Linear, Norm

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3(Eagle):
    def __init__(self, fields: Fields, target: Family) -> None:
        super().__init__(fields, target)
        # Under `eagle_config` an id names a layer's output, and at the top level its input.
        outputs = (fields.get("eagle_config") or {}).get(_LAYER_IDS) or ()
        self.state_layers = (
            [each + 1 for each in outputs] or fields.get(_LAYER_IDS) or default_aux_layers(target)
        )
        refuse_last_output(self.state_layers, target)

    def build(self, own: Loader, targets: Loader) -> Head:
        return _Eagle3(self, own, targets)


class _Eagle3(OneLayer):
    def __init__(self, kind: Eagle3, own: Loader, targets: Loader) -> None:
        config, settings, aux_layers = kind.config, settings_of(kind.fields), len(kind.state_layers)
        hidden, wide = config.hidden_size, kind.target.config.hidden_size
        self._vocabulary = Vocabulary(kind, own, targets)
        self._feature_norms = []
        if settings.get("norm_before_fc"):
            self._feature_norms = [Norm(own, "input_norm", config, aux_layers * wide)]
        elif settings.get("fc_norm"):
            self._feature_norms = [
                Norm(own, f"fc_norm.{i}", config, wide) for i in range(aux_layers)
            ]
        self._mix = Linear(own, "fc", aux_layers * wide, hidden)
        is_listed = is_speculators(kind.fields) or own.weights.has("layers.0.hidden_norm.weight")
        name = "layers.0" if is_listed else "midlayer"
        self._token_norm = Norm(own, f"{name}.input_layernorm", config)
        self._state_norm = Norm(own, f"{name}.hidden_norm", config)
        self._block = Block(own, name, config, config.layers[0], style_of(own, name), 2 * hidden)
        self._final_norm = Norm(own, "norm", config)
        self._norms_residual = settings.get("norm_before_residual", False)
        self._norms_fed_back = settings.get("norm_output", False)

    def _first_states(self, features: Tensor) -> Tensor:
        if norms := self._feature_norms:
            parts = zip(norms, features.chunk(len(norms), dim=1), strict=True)
            features = torch.cat([norm(part.contiguous()) for norm, part in parts], dim=1)
        return self._mix(features)

    def _inputs(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._state_norm(states)
        x = torch.cat([self._token_norm(self._vocabulary.embed(token_ids)), normed], dim=1)
        return normed if self._norms_residual else states, x

    def _guess(self, output: Tensor) -> Guess:
        normed = self._final_norm(output)
        scores = self._vocabulary.score(normed)
        return Guess(self._vocabulary.widen(scores), normed if self._norms_fed_back else output)
