"""The memory that a model needs, from its config alone, and how two models divide one GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch

from draftwire_engine.checkpoint.dummy_weights import DummyWeights
from draftwire_engine.checkpoint.interface import Checkpoint, Weights, reading
from draftwire_engine.config import ModelConfig
from draftwire_engine.kernels import select_ops
from draftwire_engine.kernels.interface import Ops
from draftwire_engine.kv_cache.sizes import KvSizes
from draftwire_engine.kv_layouts.pages import PageLayout
from draftwire_engine.layers.loader import Loader, WeightCounter, WeightSizes
from draftwire_engine.lora.slots import slot_bytes
from draftwire_engine.memory import MAX_USEFUL_CONTEXTS, gpu_reserve
from draftwire_engine.models import read_family
from draftwire_engine.models.decoder import Decoder
from draftwire_engine.options import EngineOptions
from draftwire_engine.parallel.ranks import ALONE, Ranks
from draftwire_engine.quantization.online import choose_online_quantization

# The draft gets less, since a full draft cache only stops drafting, while a target must preempt.
_MAX_DRAFT_SHARE_OF_KV = 0.25
_LEAST_DRAFT_TOKENS = 4096

ModelT = TypeVar("ModelT", covariant=True)


@dataclass(frozen=True)
class Blueprint(Generic[ModelT]):
    """A language model or a head, before any of it is loaded."""

    checkpoint: Checkpoint
    config: ModelConfig
    layouts: Sequence[PageLayout]
    build: Callable[[Loader], ModelT]
    unneeded: str  # This regex matches the tensors that `build` may leave unread.
    # A head's rows may read from other positions than their own, so it keeps all its pages.
    frees_window_pages: bool = False

    @staticmethod
    def of_model(checkpoint: Checkpoint, options: EngineOptions) -> "Blueprint[Decoder]":
        family = read_family(checkpoint, options)
        config, layouts = family.config, family.config.page_layouts
        return Blueprint(
            checkpoint, config, layouts, family.build, family.unneeded, frees_window_pages=True
        )

    def weights(self, options: EngineOptions, device: torch.device) -> Weights:
        if options.load_format == "dummy":
            return DummyWeights(device, self.checkpoint.quantization)
        return self.checkpoint

    def online_quantization(self, options: EngineOptions, ops: Ops) -> str | None:
        name, method = self.checkpoint.name, self.checkpoint.quant_method
        return choose_online_quantization(options, name, method, ops.draft_quantization)

    def footprint(
        self, options: EngineOptions, ops: Ops, ranks: Ranks, online_quantization: str | None
    ) -> "Footprint":
        config, weights = self.config, self.weights(options, ops.device)
        counter = WeightCounter(weights, ops, ranks, config.dtype, online_quantization)
        with reading(f"the config of {self.checkpoint.name}"):
            self.build(counter)
        length = options.max_model_len or config.max_positions
        rows = options.max_num_batched_tokens or ops.default_pass_rows
        layouts = [each.sharded(ranks.shard) for each in self.layouts]
        kv = KvSizes.of(layouts, ops, rows if self.frees_window_pages else None)
        reserve = 0 if ops.device.type == "cpu" else gpu_reserve(options, config, ranks.shard, rows)
        tables = counter.bytes_per_position * length
        lora_bytes = slot_bytes(counter.adaptable, options) if options.has_lora_slots else 0
        return Footprint(counter.sizes, tables, reserve, kv, length, lora_bytes)

    def gpu_footprint(self, options: EngineOptions, ranks: Ranks = ALONE) -> "Footprint":
        """Counts on torch's meta device, so it needs no GPU."""
        meta = torch.device("meta")
        ops = select_ops(replace(options, kernels="triton", exact=False), meta, self.config.dtype)
        return self.footprint(options, ops, ranks, self.online_quantization(options, ops))


@dataclass(frozen=True)
class Footprint:
    """The memory that one rank needs."""

    weights: WeightSizes
    table_bytes: int  # These bytes hold the rotary tables.
    reserve: int  # These bytes are kept free for passes and graphs.
    kv: KvSizes
    length: int  # This is the context length, if memory allows.
    lora_bytes: int = 0

    @property
    def weight_bytes(self) -> int:
        return self.weights.nbytes + self.table_bytes + self.lora_bytes

    @property
    def fixed_bytes(self) -> int:
        return self.weight_bytes + self.reserve


def draft_bytes(budget: int, target: Footprint, draft: Footprint, options: EngineOptions) -> int:
    """Returns the draft's part of one GPU's `budget`. `options` are the target's.

    What the weights and reserves leave is divided so that both caches hold as many tokens.
    """
    if options.kv_cache_memory_bytes:
        return draft.fixed_bytes + options.kv_cache_memory_bytes
    room = budget - target.fixed_bytes - draft.fixed_bytes
    ours = draft.kv.context_bytes(min(draft.length, target.length))
    theirs = target.kv.context_bytes(target.length)
    kv = min(room * min(ours / (ours + theirs), _MAX_DRAFT_SHARE_OF_KV), MAX_USEFUL_CONTEXTS * ours)
    if options.max_model_len:
        kv = min(kv, room - theirs)
    least = draft.kv.context_bytes(min(draft.length, _LEAST_DRAFT_TOKENS))
    return draft.fixed_bytes + max(int(kv), least)
