"""A loaded model with its KV cache."""

import hashlib
import logging

import torch

from draftwire.errors import StartupError
from draftwire.tree import MAX_DRAFT_NODES
from draftwire_engine import device as devices
from draftwire_engine.batch import Batch
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.config import ModelConfig
from draftwire_engine.dummy_weights import DummyWeights
from draftwire_engine.kernels import select_ops
from draftwire_engine.memory import plan_kv, usable_memory
from draftwire_engine.models import model_class
from draftwire_engine.options import EngineOptions
from draftwire_engine.page_pool import PagePool

logger = logging.getLogger(__name__)


class Engine:
    """Not thread-safe: a service keeps it on its model thread."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        family = model_class(checkpoint)
        self.options = options
        self.config = ModelConfig.read(checkpoint, options.dtype)
        self.device = devices.claim_device(options)
        self.ops = select_ops(options, self.device, self.config.dtype)
        self.capture = None if options.enforce_eager else devices.graph_capture(self.device)
        bytes_per_weight = self.ops.bytes_per_weight(self.config.dtype)
        plan = plan_kv(
            options,
            usable_memory(options, self.device, self.config.vocab_size),
            weight_bytes=int(family.weight_count(self.config) * bytes_per_weight),
            token_bytes=self.ops.kv_bytes_per_token(self.config),
            max_positions=self.config.max_positions,
        )
        self.max_model_len = plan.max_model_len

        weights = DummyWeights(self.device) if options.load_format == "dummy" else checkpoint
        if weights is not checkpoint:
            logger.warning("running %s on random weights; its text means nothing", checkpoint.name)
        try:
            # A tree at the end of the context reaches a little past it.
            positions = self.max_model_len + MAX_DRAFT_NODES
            self._model = family(self.config, weights, self.ops, positions)
            self.cache = self.ops.new_cache(self.config, plan.pages)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise StartupError(f"not enough memory to load {checkpoint.name}") from error
        self.pool = PagePool(
            plan.pages, self.cache.copy_page, caching=options.enable_prefix_caching
        )

        identity = f"{weights.digest} {self.config} {self.ops.numerics}"
        self.numerics_id = hashlib.sha256(identity.encode()).hexdigest()[:16]

    def logits(self, batch: Batch) -> torch.Tensor:
        """Runs one pass, which writes every row's KV. Returns [outputs, vocab]."""
        return self._model.forward(batch, self.cache)
