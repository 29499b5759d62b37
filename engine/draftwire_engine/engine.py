"""A loaded model with its KV cache."""

import hashlib
import time

import torch

from draftwire.errors import StartupError
from draftwire.sampling import SamplingOptions
from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire_engine.batch import Batch, Segment, build_batch
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.config import ModelConfig
from draftwire_engine.kernels import select_ops
from draftwire_engine.memory import free_host_memory, plan_kv
from draftwire_engine.models import model_class
from draftwire_engine.options import EngineOptions
from draftwire_engine.pages import PagePool


class Engine:
    """Not thread-safe: a service keeps it on its model thread."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        family = model_class(checkpoint)
        self.config = ModelConfig.read(checkpoint, options.dtype)
        self.ops = select_ops(options)
        plan = plan_kv(
            options,
            free=free_host_memory(),
            weight_bytes=family.weight_bytes(self.config),
            token_bytes=self.ops.kv_bytes_per_token(self.config),
            max_positions=self.config.max_positions,
        )
        self.max_model_len = plan.max_model_len
        self.pool = PagePool(plan.pages)
        try:
            self.cache = self.ops.new_cache(self.config, plan.pages)
            # A tree at the end of the context reaches a little past it.
            positions = self.max_model_len + MAX_DRAFT_NODES
            self._model = family(self.config, checkpoint, self.ops, positions)
        except MemoryError as error:
            raise StartupError(f"not enough memory to load {checkpoint.name}") from error

        identity = f"{checkpoint.digest} {self.config} {self.ops.numerics}"
        self.numerics_id = hashlib.sha256(identity.encode()).hexdigest()[:16]

    def logits(self, batch: Batch) -> torch.Tensor:
        """Runs one pass, which writes every row's KV. Returns [outputs, vocab], f32."""
        return self._model.forward(batch, self.cache)

    def warm_up(self) -> float:
        """Runs a plain step on a free page, and returns how long it took."""
        self.pool.reserve(self, 1)
        segment = Segment(self.pool.pages_of(self), 0, [0], TokenTree(), SamplingOptions())
        started = time.perf_counter()
        self.logits(build_batch([segment]))
        self.pool.release(self)
        return time.perf_counter() - started
