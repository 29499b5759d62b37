"""A target's embedding and lm_head. Each has LoRA slots of its own, even if the two are tied."""

import copy
from typing import TypeAlias

from torch import Tensor

from draftwire_engine.kernels.lora import Lora
from draftwire_engine.layers.linear import Linear, ModuleSlice
from draftwire_engine.layers.loader import Loader
from draftwire_engine.parallel.shards import locate

# Adapters name the two modules so, unless a family has its own name for the embedding.
EMBEDDING, OUTPUT = "embed_tokens", "lm_head"


class Embedding:
    """To an adapter, it is a linear module whose input is a token's one-hot vector."""

    def __init__(self, loader: Loader, table: Linear) -> None:
        self._ops, self._table, self._row_slots = loader.ops, table, loader.row_slots
        [(stored, _)] = table.slices
        # Of two tied tensors, a checkpoint may keep either.
        self.name = EMBEDDING if stored.module.endswith(OUTPUT) else stored.module
        # Every rank adds the whole adapter, after the ranks' rows have been summed.
        (vocab, width), _ = locate((stored.outputs, stored.inputs))
        self.slices = [(ModuleSlice(self.name, vocab, width, slice(None)), slice(0, width))]
        self.lora: Lora | None = None
        loader.adaptable.append(self)

    def __call__(self, token_ids: Tensor) -> Tensor:
        rows = self._table.rows(token_ids)
        if self.lora:
            assert self._row_slots.current is not None
            self._ops.lora_embed(rows, token_ids, self.lora, self._row_slots.current)
        return rows


def adaptable_output(loader: Loader, table: Linear) -> Linear:
    """Returns a layer that shares the table's matrix."""
    output, [(stored, columns)] = copy.copy(table), table.slices
    output.slices = [(stored._replace(module=OUTPUT), columns)]
    loader.adaptable.append(output)
    return output


Adaptable: TypeAlias = Linear | Embedding
