"""The Llama family, which Mistral and Qwen vary only a little."""

from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.config import ModelConfig, alike_layers, refuse_if
from draftwire_engine.kernels.interface import AuxLayers
from draftwire_engine.loader import Loader
from draftwire_engine.models.family import Family, Model
from draftwire_engine.models.layers import AttentionStyle, Block, Norm
from draftwire_engine.pages import KvCache
from draftwire_engine.rotary import scaled_context


class Llama(Family):
    style = AttentionStyle()

    def _configure(self) -> ModelConfig:
        return ModelConfig.of(self.source, alike_layers(self.source, self._windows()))

    def _windows(self) -> list[int]:
        source = self.source
        # transformers' Llama ignores these in a prefill, but its KV cache then obeys them.
        context = scaled_context(source.rope_parameters, source.max_position_embeddings)
        for name in ("sliding_window", "attention_chunk_size"):
            span = getattr(source, "use_sliding_window", True) and getattr(source, name, None)
            refuse_if(f"{name} in a Llama", span and span < context)
        return [0] * int(source.num_hidden_layers)

    def build(self, loader: Loader) -> Model:
        return _Decoder(self, loader)


class _Decoder(Model):
    def __init__(self, family: Llama, loader: Loader) -> None:
        config, self._ops = family.config, loader.ops
        self._is_alone = loader.ranks.shard.size == 1
        self._embedding = family.load_embedding(loader)
        self._output = family.load_output(loader, self._embedding)
        self._final_norm = Norm(loader, "model.norm", config)
        self._layers = [
            (
                Norm(loader, f"model.layers.{index}.input_layernorm", config),
                Block(loader, f"model.layers.{index}", config, layer, family.style),
            )
            for index, layer in enumerate(config.layers)
        ]

    def forward(
        self, batch: Batch, cache: KvCache, aux_layers: AuxLayers
    ) -> tuple[Tensor, list[Tensor]]:
        if self._is_alone:
            *states, final = self._ops.run_layers(self._states, batch, cache, aux_layers)
        else:  # `run_layers` replays recorded ops, and cannot record collectives.
            *states, final = self._states(batch, cache, aux_layers)
        logits = self._output(final.index_select(0, batch.output_rows))
        return logits, [*states, final][: len(aux_layers)]

    def _states(self, batch: Batch, cache: KvCache, aux_layers: AuxLayers) -> list[Tensor]:
        """The auxiliary hidden states, and then the final one."""
        residual, delta, states = self._embedding.rows(batch.token_ids), None, []
        for index, (norm, block) in enumerate(self._layers):
            x = norm(residual, delta)
            if index in aux_layers:
                states.append(self._ops.copy(residual))
            delta = block.feed_forward(residual, block.attention(x, batch, cache.layers[index]))
        return [*states, self._final_norm(residual, delta)]
