"""EAGLE-3: EAGLE's one layer, fed several auxiliary hidden states, with its own lm_head."""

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
from draftwire_engine.layers.linear import load_linear
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.norm import Norm
from draftwire_engine.models.family import Family

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3(Eagle):
    def __init__(self, fields: Fields, target: Family) -> None:
        super().__init__(fields, target)
        # SpecForge's and DeepSpec's ids name a layer's output, and vLLM's top-level ones its input.
        nested = (fields.get("eagle_config") or {}).get(_LAYER_IDS)
        outputs = nested or fields.get("target_layer_ids") or ()
        self.state_layers = (
            [each + 1 for each in outputs] or fields.get(_LAYER_IDS) or default_aux_layers(target)
        )
        refuse_last_output(self.state_layers, target)

    def build(self, own: Loader, targets: Loader) -> Head:
        return _Eagle3(self, own, targets)


class _Eagle3(OneLayer):
    def __init__(self, kind: Eagle3, own: Loader, targets: Loader) -> None:
        config, settings, count = kind.config, settings_of(kind.fields), len(kind.state_layers)
        hidden, wide = config.hidden_size, kind.target.config.hidden_size
        self._vocabulary = Vocabulary(kind, own, targets)
        self._aux_norms = []
        if settings.get("norm_before_fc"):
            self._aux_norms = [Norm(own, "input_norm", config, count * wide)]
        elif settings.get("fc_norm"):
            self._aux_norms = [Norm(own, f"fc_norm.{i}", config, wide) for i in range(count)]
        self._fc = load_linear(own, "fc", count * wide, hidden)
        is_listed = is_speculators(kind.fields) or own.weights.has("layers.0.hidden_norm.weight")
        name = "layers.0" if is_listed else "midlayer"
        self._state_norm = Norm(own, f"{name}.hidden_norm", config)
        self._layer = kind.layers.build(own, name, config, 0, style_of(own, name), 2 * hidden)
        self._final_norm = Norm(own, "norm", config)
        self._ops, self._logit_cap = own.ops, config.logit_cap
        self._embedding_scale = kind.layers.embedding_scale
        self._norms_residual = settings.get("norm_before_residual", False)
        self._norms_fed_back = settings.get("norm_output", False)

    def _first_states(self, aux_hidden_states: Tensor) -> Tensor:
        if norms := self._aux_norms:
            parts = zip(norms, aux_hidden_states.chunk(len(norms), dim=1), strict=True)
            aux_hidden_states = torch.cat([norm(part.contiguous()) for norm, part in parts], dim=1)
        return self._fc(aux_hidden_states)

    def _inputs(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._state_norm(states)
        embedded = self._vocabulary.embed(token_ids)
        if self._embedding_scale != 1:
            embedded = embedded * self._embedding_scale
        x = torch.cat([self._layer.input_norm(embedded), normed], dim=1)
        return normed if self._norms_residual else states, x

    def _guess(self, output: Tensor) -> Guess:
        normed = self._final_norm(output)
        scores = self._vocabulary.score(normed)
        if self._logit_cap:
            self._ops.soft_cap(scores, float(self._logit_cap))
        return Guess(self._vocabulary.widen(scores), normed if self._norms_fed_back else output)
