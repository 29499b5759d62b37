"""A loaded model with its KV cache."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from draftwire.errors import StartupError
from draftwire.tree import MAX_DRAFT_NODES
from draftwire_engine import device as devices
from draftwire_engine.batch import Batch
from draftwire_engine.checkpoint import Checkpoint, reading
from draftwire_engine.config import ModelConfig
from draftwire_engine.dummy_weights import DummyWeights
from draftwire_engine.kernels import select_ops
from draftwire_engine.kernels.interface import Taps
from draftwire_engine.loader import Census, Loader
from draftwire_engine.memory import plan_kv, usable_memory
from draftwire_engine.models import read_family
from draftwire_engine.models.family import Model
from draftwire_engine.options import EngineOptions
from draftwire_engine.page_pool import PagePool
from draftwire_engine.pages import KvCache, KvShape

logger = logging.getLogger(__name__)

ModelT = TypeVar("ModelT", covariant=True)


class Runtime(Generic[ModelT]):
    """Holds whatever `build` makes. Not thread-safe: a service keeps it on its model thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: EngineOptions,
        config: ModelConfig,
        kv_shapes: Sequence[KvShape],
        build: Callable[[Loader], ModelT],
    ) -> None:
        self.options, self.config = options, config
        self.device = devices.claim_device(options)
        self.ops = select_ops(options, self.device, config.dtype)
        self.capture = None if options.enforce_eager else devices.graph_capture(self.device)
        weights = DummyWeights(self.device) if options.load_format == "dummy" else checkpoint
        with reading(f"the config of {checkpoint.name}"):
            build(census := Census(weights, self.ops))
        table_bytes = census.bytes_per_position * (options.max_model_len or config.max_positions)
        plan = plan_kv(
            options,
            usable_memory(options, self.device, config.vocab_size),
            weight_bytes=int(census.count * self.ops.bytes_per_weight(config.dtype)) + table_bytes,
            token_bytes=sum(map(self.ops.kv_bytes_per_token, kv_shapes)),
            max_positions=config.max_positions,
        )
        self.max_model_len = plan.max_model_len

        if weights is not checkpoint:
            logger.warning("running %s on random weights; its text means nothing", checkpoint.name)
        try:
            # A tree at the end of the context reaches a little past it.
            positions = self.max_model_len + MAX_DRAFT_NODES
            self.model = build(Loader(weights, self.ops, config.dtype, positions))
            self.cache = KvCache(kv_shapes, partial(self.ops.new_kv, plan.pages))
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise StartupError(f"not enough memory to load {checkpoint.name}") from error
        self.pool = PagePool(
            plan.pages, self.cache.copy_page, caching=options.enable_prefix_caching
        )
        self._digest = weights.digest


class Engine(Runtime[Model]):
    """Runs a whole language model."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        family = read_family(checkpoint, options.dtype)
        super().__init__(checkpoint, options, family.config, family.config.kv_shapes, family.build)
        identity = f"{self._digest} {self.config} {self.ops.numerics}"
        self.numerics_id = hashlib.sha256(identity.encode()).hexdigest()[:16]

    def forward(self, batch: Batch, taps: Taps) -> tuple[Tensor, list[Tensor]]:
        return self.model.forward(batch, self.cache, taps)

    def logits(self, batch: Batch) -> Tensor:
        """Runs one pass, which writes every row's KV. Returns [outputs, vocab]."""
        return self.forward(batch, ())[0]

    def keep_paths(self, batch: Batch, paths: Tensor) -> None:
        for stack in self.cache.stacks:
            self.ops.keep_paths(batch, paths, stack)
