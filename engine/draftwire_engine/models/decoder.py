"""The decoder of every family. A family chooses the modules that its layers are made of.

A module's output, the delta, is added into the residual stream by the norm that follows it, since
one kernel does both.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.config import ModelConfig
from draftwire_engine.kernels.interface import AuxLayers, Ops
from draftwire_engine.kv_layouts.pages import KvCache
from draftwire_engine.layers.linear import Linear
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.norm import Norm
from draftwire_engine.layers.tables import OUTPUT, Embedding, adaptable_output

# A mixer is attention or a recurrent layer. It takes the rows, the batch and the layer's cache.
Mixer: TypeAlias = Callable[[Tensor, Batch, Any], Tensor]
FeedForward: TypeAlias = Callable[[Tensor], Tensor]
# It takes the token ids and their embeddings, and returns an extra input for each layer.
LayerInputs: TypeAlias = Callable[[Tensor, Tensor], Sequence[Tensor]]

MixerT = TypeVar("MixerT", bound=Mixer | None, covariant=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class DecoderLayer(Generic[MixerT]):
    """A mixer and then an MLP, either of which may be absent. `input_norm` feeds the first."""

    ops: Ops
    input_norm: Callable[..., Tensor]
    mixer: MixerT
    post_mixer_norm: Norm | None = None
    mlp_norm: Norm | None = None
    mlp: FeedForward | None = None
    # Experts beside the MLP take the residual and the MLP's output, and return the joint output.
    parallel_experts: Callable[[Tensor, Tensor], Tensor] | None = None
    post_mlp_norm: Norm | None = None
    delta_scale: Tensor | None = None
    # It takes the residual and the layer's extra input, and returns one more delta.
    layer_input_mlp: Callable[[Tensor, Tensor], Tensor] | None = None
    output_scale: Tensor | None = None  # It multiplies the whole residual stream.

    def __call__(
        self, residual: Tensor, x: Tensor, batch: Batch, cache: Any, extra: Tensor | None = None
    ) -> Tensor | None:
        """`x` is the output of `input_norm`. Returns any delta that is not yet in `residual`."""
        mixer: Mixer | None = self.mixer
        if mixer is None:
            return self._feed_forward(residual, x, extra)
        return self.after_mixer(residual, mixer(x, batch, cache), extra)

    def after_mixer(
        self, residual: Tensor, mixed: Tensor, extra: Tensor | None = None
    ) -> Tensor | None:
        """Runs the rest of the layer, for a draft head that runs the mixer in its own way."""
        delta = self._delta(mixed, self.post_mixer_norm)
        if self.mlp_norm is None:
            return delta
        return self._feed_forward(residual, self.mlp_norm(residual, delta), extra)

    def output(self, residual: Tensor, mixed: Tensor) -> Tensor:
        """Like `after_mixer`, but returns the layer's whole output. It overwrites `residual`."""
        delta = self.after_mixer(residual, mixed)
        return residual if delta is None else residual + delta

    def _feed_forward(self, residual: Tensor, x: Tensor, extra: Tensor | None) -> Tensor | None:
        assert self.mlp
        delta = self.mlp(x)
        if self.parallel_experts:
            delta = self.parallel_experts(residual, delta)
        delta = self._delta(delta, self.post_mlp_norm)
        if self.layer_input_mlp and extra is not None:
            self.ops.add(residual, delta)
            delta = self.layer_input_mlp(residual, extra)
        if self.output_scale is None:
            return delta
        self.ops.add(residual, delta)
        self.ops.multiply(residual, self.output_scale)
        return None

    def _delta(self, output: Tensor, norm: Norm | None) -> Tensor:
        delta = norm(output) if norm else output
        if self.delta_scale is not None:
            self.ops.multiply(delta, self.delta_scale)
        return delta


class Decoder:
    def __init__(
        self,
        loader: Loader,
        config: ModelConfig,
        *,
        embedding: Linear,
        embedding_scale: float,
        lm_head: Linear,
        final_norm: Norm,
        layers: Sequence[DecoderLayer[Mixer | None]],
        layer_inputs: LayerInputs | None,
    ) -> None:
        self._ops, self._embedding = loader.ops, Embedding(loader, embedding)
        self._lm_head = adaptable_output(loader, lm_head)
        # It maps an adapter's name for each table to where the checkpoint stores it.
        self.tables = {self._embedding.name: embedding.slices[0][0], OUTPUT: lm_head.slices[0][0]}
        self._final_norm, self._layer_inputs = final_norm, layer_inputs
        self._layers = list(zip(layers, config.cache_indices, strict=True))
        self._embedding_scale = loader.factor(embedding_scale)
        self._logit_scale = loader.factor(config.multipliers.logits)
        self._logit_cap, self._row_slots = config.logit_cap, loader.row_slots
        # `run_layers` replays only the backend's ops. Collectives, per-layer inputs and layers
        # that share KV also call torch.
        shares_kv = any(layer.kv_source is not None for layer in config.layers)
        self._is_replayable = loader.ranks.group.size == 1 and not (layer_inputs or shares_kv)

    def forward(
        self, batch: Batch, cache: KvCache, aux_layers: AuxLayers
    ) -> tuple[Tensor, list[Tensor]]:
        """Writes every row's KV. Returns the logits [outputs, vocab] and the aux hidden states."""
        if self._is_replayable:
            hidden_states = self._ops.run_layers(self._hidden_states, batch, cache, aux_layers)
        else:
            hidden_states = self._hidden_states(batch, cache, aux_layers)
        if self._lm_head.lora and batch.lora_slots is not None:
            self._row_slots.current = batch.lora_slots.index_select(0, batch.output_rows)
        logits = self._lm_head(hidden_states[-1].index_select(0, batch.output_rows))
        if self._logit_scale is not None:
            self._ops.multiply(logits, self._logit_scale)
        if self._logit_cap:
            self._ops.soft_cap(logits, float(self._logit_cap))
        return logits, hidden_states[: len(aux_layers)]

    def _hidden_states(self, batch: Batch, cache: KvCache, aux_layers: AuxLayers) -> list[Tensor]:
        """Returns the inputs of `aux_layers`, and then the final norm's output."""
        self._row_slots.current = batch.lora_slots
        residual, delta, aux_hidden_states = self._embedding(batch.token_ids), None, []
        if self._embedding_scale is not None:
            self._ops.multiply(residual, self._embedding_scale)
        extras = self._layer_inputs(batch.token_ids, residual) if self._layer_inputs else None
        for index, (layer, cache_index) in enumerate(self._layers):
            x = layer.input_norm(residual, delta)
            if index in aux_layers:
                aux_hidden_states.append(self._ops.copy(residual))
            pages = None if cache_index is None else cache.layers[cache_index]
            delta = layer(residual, x, batch, pages, extras[index] if extras else None)
        return [*aux_hidden_states, self._final_norm(residual, delta)]
