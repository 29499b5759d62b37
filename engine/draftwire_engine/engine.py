"""A loaded model with its KV cache."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Generic, TypeVar

import torch
from torch import Tensor

from draftwire.errors import StartupError
from draftwire.tree import MAX_DRAFT_NODES
from draftwire_engine import numerics
from draftwire_engine.batch import Batch, Segment, build_batch
from draftwire_engine.checkpoint.reader import Checkpoint
from draftwire_engine.config import ModelConfig
from draftwire_engine.footprint import Blueprint
from draftwire_engine.kernels import select_ops
from draftwire_engine.kernels.interface import AuxLayers
from draftwire_engine.kv_cache.page_pool import PagePool
from draftwire_engine.kv_cache.rank_pools import Pool, RankPools
from draftwire_engine.kv_cache.window_pool import WindowPool
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, KvCache, PageLayout, window_pages
from draftwire_engine.layers.experts import unneeded_on
from draftwire_engine.layers.loader import Loader
from draftwire_engine.memory import KvPlan, plan_kv, smaller_weights, usable_memory
from draftwire_engine.models import read_family
from draftwire_engine.models.family import Model
from draftwire_engine.options import EngineOptions
from draftwire_engine.parallel.ranks import ALONE, Ranks
from draftwire_engine.platform import device as devices
from draftwire_engine.quantization.online import choose_rounding

logger = logging.getLogger(__name__)

ModelT = TypeVar("ModelT", covariant=True)


class Runtime(Generic[ModelT]):
    """A language model or a head, with its kernels and KV cache.

    Not thread-safe: a service keeps it on its model thread.
    """

    # A head's rows may read from other positions than their own, so it keeps all its pages.
    _frees_window_pages = False

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: EngineOptions,
        config: ModelConfig,
        layouts: Sequence[PageLayout],
        build: Callable[[Loader], ModelT],
        unneeded: str,
        ranks: Ranks = ALONE,
    ) -> None:
        """`unneeded` is a regex for the checkpoint's tensors that `build` may leave unread."""
        self.options, self.config, self.ranks = options, config, ranks
        self.device = devices.claim_device(options)
        ranks.connect(self.device)
        self.ops = select_ops(options, self.device, config.dtype)
        self.capture = None if options.enforce_eager else devices.graph_capture(self.device)
        blueprint = Blueprint(checkpoint, config, layouts, build, self._frees_window_pages)
        weights = blueprint.weights(options, self.device)
        on_c_kernels = self.ops.name.startswith("cpu-")
        rounding = choose_rounding(options, checkpoint.name, checkpoint.quant_method, on_c_kernels)
        count = partial(blueprint.footprint, options, weights, self.ops, ranks)
        footprint = count(rounding)
        self.weight_sizes, self.kv_sizes = footprint.weights, footprint.kv
        is_quantized = checkpoint.quant_method or rounding == "int4"
        plan = plan_kv(
            options,
            usable_memory(options, self.device, footprint.reserve, ranks.group.size),
            weight_bytes=footprint.weight_bytes,
            sizes=self.kv_sizes,
            max_positions=config.max_positions,
            shrink_weights=partial(
                smaller_weights,
                footprint.weights,
                None if is_quantized else lambda each: count(each).weights,
                ranks.group.size if self.device.type == "cuda" and not options.is_draft else None,
            ),
        )
        # Rank 0 hands out pages for all. With two groups, fewer of one may mean more of the other.
        size = self.kv_sizes.cache_bytes
        plan = min(ranks.share(plan), key=lambda each: (size(each.pages, each.window_pages), each))
        self.max_model_len = plan.max_model_len

        if weights is not checkpoint:
            logger.warning("running %s on random weights; its text means nothing", checkpoint.name)
        try:
            # A tree at the end of the context reaches a little past it.
            positions = self.max_model_len + MAX_DRAFT_NODES
            self.model = build(Loader(weights, self.ops, config.dtype, positions, ranks, rounding))
            layouts = [each.sharded(ranks.shard) for each in layouts]
            self.cache = KvCache(layouts, self.ops, plan.pages, plan.window_pages)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise StartupError(f"not enough memory to load {checkpoint.name}") from error
        weights.refuse_unread(unneeded)
        self.pool: Pool = (
            RankPools([self._new_pool(plan, rank) for rank in range(ranks.group.size)])
            if ranks.dp_attention
            else self._new_pool(plan, 0)
        )
        self._digest = f"{weights.digest} {rounding}"
        self.ops.tune()

    def _new_pool(self, plan: KvPlan, rank: int) -> PagePool:
        sizes, windows = self.kv_sizes, None
        if sizes.window and plan.window_pages:
            copy = partial(self.copy_page, rank, windowed=True)
            windows = WindowPool(sizes.window, plan.window_pages, sizes.pass_rows, copy)
        caching = self.options.enable_prefix_caching
        return PagePool(plan.pages, partial(self.copy_page, rank), caching=caching, windows=windows)

    def copy_page(self, rank: int, source: int, goal: int, windowed: bool = False) -> None:
        with self.ranks.together("copy_page", rank, source, goal, windowed):
            if self.ranks.holds(rank):
                self.cache.copy_page(source, goal, windowed=windowed)


class Engine(Runtime[Model]):
    """Runs a whole language model, or one rank's shard of it."""

    _frees_window_pages = True

    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, ranks: Ranks = ALONE
    ) -> None:
        family = read_family(checkpoint, options.dtype)
        config = family.config
        unneeded = unneeded_on(ranks.group, config, family.unneeded)
        super().__init__(
            checkpoint, options, config, config.page_layouts, family.build, unneeded, ranks
        )
        # Every rank samples for itself, so all must compute the same bits.
        if len(kernels := set(ranks.share(self.ops.numerics))) > 1:
            raise StartupError(f"the ranks' devices differ: {' and '.join(sorted(kernels))}")
        names = ranks.share(devices.processor_names(self.device))
        self.processors = list(dict.fromkeys(chain.from_iterable(names)))
        self._digests = ranks.share(self._digest)

    @cached_property
    def numerics_id(self) -> str:
        """Equal wherever a request gives the same bits. It takes two passes, on every rank."""
        with self.pool.borrowed(PAGE_TOKENS) as pages, self.ranks.together("probe", pages):
            results = self.probe(pages)
        # One digest for each rank, so the id also depends on the tensor-parallel size.
        setup = [*self._digests, self.ranks.dp_attention, self.ops.name, self.ops.exact]
        return numerics.identify(setup, self.config, results)

    def probe(self, pages: Sequence[int]) -> list[Tensor]:
        """What the model and the sampler make of fixed inputs."""
        results = []
        for batch in numerics.probe_batches(pages, self.config.vocab_size, self.device):
            logits, [final] = self.forward(batch, (len(self.config.layers),))
            sampled = self.ops.top_tokens(logits, batch.sampling, 1)
            results += [final.clone(), logits, *sampled, self.ops.log_normalizers(logits)]
        return results

    @property
    def pass_bytes(self) -> int:
        """Bytes of weights that a pass of one token reads on this rank."""
        return self.weight_sizes.pass_bytes(self.config.tied_embeddings)

    def forward(self, batch: Batch, aux_layers: AuxLayers) -> tuple[Tensor, list[Tensor]]:
        return self.model.forward(batch, self.cache, aux_layers)

    def logits(self, batch: Batch) -> Tensor:
        """Runs one pass, which writes every row's KV. Returns [outputs, vocab]."""
        return self.forward(batch, ())[0]

    def keep_paths(self, batch: Batch, paths: Tensor) -> None:
        self.cache.keep_paths(batch, paths)

    def keep_own_paths(self, segments: Sequence[Segment], paths: Sequence[int]) -> None:
        """`keep_paths`, for those of the segments whose KV this rank holds."""
        if own := [i for i, each in enumerate(segments) if self.ranks.holds(each.rank)]:
            batch = build_batch([segments[i] for i in own], self.device)
            self.keep_paths(batch, torch.tensor([paths[i] for i in own], device=self.device))

    def read_kv(self, layer: int, pages: Sequence[int], positions: range, rank: int = 0) -> Tensor:
        """One sequence's KV: [positions, all heads' keys and then all heads' values], bf16."""
        table = window_pages(pages) if self.config.page_layouts[layer].window else pages
        held = [table[position // PAGE_TOKENS] for position in positions]
        offsets = [position % PAGE_TOKENS for position in positions]
        kv = self.cache.layers[layer]
        with self.ranks.together("read_kv", layer, pages, positions, rank):
            own = torch.stack([each[held, :, offsets] for each in (kv.keys, kv.values)], dim=1)
            if self.ranks.dp_attention:
                counts = [len(own) * (each == rank) for each in range(self.ranks.group.size)]
                own = own[: counts[self.ranks.group.rank]]
                return self.ranks.gather(own.bfloat16(), counts).flatten(1)
            by_rank = self.ranks.stack(own.bfloat16())
        copies = max(len(by_rank) // self.config.kv_shapes[layer].heads, 1)
        return by_rank[::copies].movedim(0, 2).flatten(1)
