"""A loaded model with its KV cache."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from draftwire.errors import DeviceLost, StartupError
from draftwire.tree import MAX_DRAFT_NODES
from draftwire_engine import numerics, replacement
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.checkpoint.interface import Checkpoint, Weights, reading
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.checkpoint.unfinished import Stamp, stamps, unchanged
from draftwire_engine.footprint import Blueprint, Footprint, ModelT
from draftwire_engine.kernels import select_ops, select_rank_sum
from draftwire_engine.kernels.interface import AuxLayers, Ops
from draftwire_engine.kernels.recording import RecordingOps
from draftwire_engine.kv_cache.page_pool import PagePool
from draftwire_engine.kv_cache.rank_pools import Pool, RankPools
from draftwire_engine.kv_cache.window_pool import WindowPool
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, KvCache, window_pages
from draftwire_engine.layers.experts import unneeded_on
from draftwire_engine.layers.loader import Loader, WeightSizes
from draftwire_engine.layers.staging import StagedWeights, StagingLoader
from draftwire_engine.lora.adapter import AdaptedModel, Adapter, read_adapter, short_name
from draftwire_engine.lora.slots import LoraSlots
from draftwire_engine.memory import KvPlan, plan_kv, smaller_weights, usable_memory
from draftwire_engine.models.decoder import Decoder
from draftwire_engine.options import EngineOptions
from draftwire_engine.parallel.ranks import ALONE, Ranks
from draftwire_engine.platform import device as devices

logger = logging.getLogger(__name__)


class _Source(NamedTuple):
    """Tells which files a model's weights came from."""

    name: str
    folder: Path
    digest: str
    stamps: dict[Path, Stamp]


class Runtime(Generic[ModelT]):
    """A language model or a head, with its kernels and KV cache.

    Not thread-safe: a service keeps it on its model thread.
    """

    def __init__(
        self, blueprint: Blueprint[ModelT], options: EngineOptions, ranks: Ranks = ALONE
    ) -> None:
        self.options, self.config, self.ranks = options, blueprint.config, ranks
        self.device = devices.claim_device(options)
        ranks.connect(self.device, select_rank_sum(self.device))
        self.ops = select_ops(options, self.device, self.config.dtype)
        self.capture = None if options.enforce_eager else devices.graph_capture(self.device)
        self._online_quantization = blueprint.online_quantization(options, self.ops)
        footprint = blueprint.footprint(options, self.ops, ranks, self._online_quantization)
        self.weight_sizes, self.kv_sizes = footprint.weights, footprint.kv
        plan = self._plan_memory(blueprint, footprint)
        self.max_model_len = plan.max_model_len
        self._quant_method, self._unneeded = blueprint.checkpoint.quant_method, blueprint.unneeded
        self._staged: StagedWeights | None = None
        weights = blueprint.weights(options, self.device)
        if weights is not blueprint.checkpoint:
            name = blueprint.checkpoint.name
            logger.warning("running %s on random weights; its text means nothing", name)
        try:
            loader = self._new_loader(Loader, weights, self.ops)
            self.model, self._source = self._load(blueprint, loader)
            self.lora = None
            if options.has_lora_slots:
                self.lora = LoraSlots(loader.adaptable, self.ops, options, self.config.dtype)
            layouts = [each.sharded(ranks.shard) for each in blueprint.layouts]
            self.cache = KvCache(layouts, self.ops, plan.pages, plan.window_pages)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise StartupError(f"not enough memory to load {blueprint.checkpoint.name}") from error
        # A model may have zeros of its own, which are then no sign of a half-written file later.
        self._own_gaps = set(blueprint.checkpoint.gaps)
        pools = ranks.group.size if ranks.dp_attention else 1
        self._pools = [self._new_pool(plan, rank) for rank in range(pools)]
        self.pool: Pool = RankPools(self._pools) if ranks.dp_attention else self._pools[0]
        self.ops.tune()

    def _plan_memory(self, blueprint: Blueprint[ModelT], footprint: Footprint) -> KvPlan:
        options, ranks = self.options, self.ranks

        def quantized(method: str) -> WeightSizes:
            return blueprint.footprint(options, self.ops, ranks, method).weights

        is_quantized = blueprint.checkpoint.quant_method or self._online_quantization == "int4"
        plan = plan_kv(
            options,
            usable_memory(options, self.device, footprint.reserve, ranks.group.size),
            weight_bytes=footprint.weight_bytes,
            sizes=footprint.kv,
            max_positions=self.config.max_positions,
            shrink_weights=partial(
                smaller_weights,
                footprint.weights,
                None if is_quantized else quantized,
                ranks.group.size if self.device.type == "cuda" and not options.is_draft else None,
            ),
        )
        # Rank 0 allocates pages for all ranks, so each takes the plan with the smallest cache.
        size = footprint.kv.cache_bytes
        return min(ranks.share(plan), key=lambda each: (size(each.pages, each.window_pages), each))

    def _new_loader(self, kind: type[Loader], weights: Weights, ops: Ops) -> Loader:
        # A tree at the end of the context reaches a little past it.
        positions, online = self.max_model_len + MAX_DRAFT_NODES, self._online_quantization
        return kind(weights, ops, self.config.dtype, positions, self.ranks, online)

    def _load(self, blueprint: Blueprint[ModelT], loader: Loader) -> tuple[ModelT, _Source]:
        model = blueprint.build(loader)
        loader.weights.refuse_unread(unneeded_on(self.ranks.group, self.config, blueprint.unneeded))
        name, folder = blueprint.checkpoint.name, blueprint.checkpoint.folder
        digest = f"{loader.weights.digest} {self._online_quantization}"
        return model, _Source(name, folder, digest, stamps(folder))

    def replace_weights(self, blueprint: Blueprint[ModelT]) -> None:
        """Takes the weights of a like model, and drops all KV. A refusal changes nothing.

        It is for a runtime of one rank. A language model has `Engine.replace_model`.
        """
        if refusal := self._stage(blueprint.checkpoint.folder, lambda: blueprint):
            raise _refusal_of(blueprint.checkpoint.name, refusal)
        self.pool.clear()
        self._exchange()
        self._staged = None

    def _stage(self, folder: Path, describe: Callable[[], Blueprint[ModelT]]) -> str | None:
        """Loads new weights beside the old ones. Returns the first refusal among the ranks."""
        refusal = None
        try:
            with reading("them"), unchanged(folder) as files:
                replacement.require_one_save(files, self._source.stamps)
                self._staged, self._staged_source = self._read_staged(describe())
        except (StartupError, MemoryError) as error:
            refusal = str(error) or "there is not enough memory"
        finally:
            self.ops.tune()  # Until then, the kernels hold on to every matrix that they packed.
        if refusal := next(filter(None, self.ranks.share(refusal)), None):
            self._staged = None
        return refusal

    def _read_staged(self, blueprint: Blueprint[ModelT]) -> tuple[StagedWeights, _Source]:
        checkpoint, options = blueprint.checkpoint, replace(self.options, load_format="auto")
        replacement.require_same_model(self.config, blueprint.config)
        if (method := checkpoint.quant_method) != self._quant_method:
            raise StartupError(f"its quantization is {method}, and was {self._quant_method}")
        footprint = blueprint.footprint(options, self.ops, self.ranks, self._online_quantization)
        replacement.require_room(options, footprint, self.ranks.group.size)
        # A recording would keep the staged matrices alive.
        ops = self.ops.backend if isinstance(self.ops, RecordingOps) else self.ops
        model, source = self._load(blueprint, self._new_loader(StagingLoader, checkpoint, ops))
        if gaps := [gap for tensor, gap in checkpoint.gaps.items() if tensor not in self._own_gaps]:
            raise StartupError(gaps[0])
        return StagedWeights(self.model, model, shared=(self.ops, ops)), source

    def _exchange(self) -> None:
        assert self._staged
        self._staged.exchange()
        self._source, self._staged_source = self._staged_source, self._source
        self.ops.tune()  # A CPU's tapes hold the addresses of the former matrices.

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


class Engine(Runtime[Decoder]):
    """Runs a whole language model, or one rank's shard of it."""

    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, ranks: Ranks = ALONE
    ) -> None:
        super().__init__(Blueprint.of_model(checkpoint, options), options, ranks)
        # Every rank samples for itself, so all must compute the same bits.
        if len(kernels := set(ranks.share(self.ops.numerics))) > 1:
            raise StartupError(f"the ranks' devices differ: {' and '.join(sorted(kernels))}")
        names = ranks.share(devices.processor_names(self.device))
        self.processors = list(dict.fromkeys(chain.from_iterable(names)))
        self._digests = ranks.share(self._source.digest)
        self._staged_id: str | None = None  # The staged weights have one once they were tried.

    @cached_property
    def numerics_id(self) -> str:
        """Engines with equal ids give equal bits. Computing it takes two passes on every rank."""
        return self._identify(self._probe_all_ranks())

    def _probe_all_ranks(self) -> list[Tensor]:
        with self._borrowed() as pages, self.ranks.together("probe", pages):
            return self.probe(pages)

    @contextmanager
    def _borrowed(self) -> Iterator[list[list[int]]]:
        """Lends each rank a page that no sequence holds."""
        with ExitStack() as stack:
            pages = [stack.enter_context(each.borrowed(PAGE_TOKENS)) for each in self._pools]
            yield pages * (self.ranks.group.size // len(pages))

    @property
    def _can_borrow(self) -> bool:
        try:
            with self._borrowed():
                return True
        except StartupError:
            return False

    def _identify(self, results: Sequence[Tensor]) -> str:
        # Each rank adds a digest, so the id also depends on the tensor-parallel size.
        setup = [*self._digests, self.ranks.dp_attention, self.ops.name, self.ops.exact]
        return numerics.identify(setup, self.config, results)

    def probe(self, pages_by_rank: Sequence[Sequence[int]]) -> list[Tensor]:
        """Runs the model and the sampler on fixed inputs."""
        results, pages = [], pages_by_rank[self.ranks.group.rank]
        self.cache.clear_pages(pages)
        for batch in numerics.probe_batches(pages, self.config.vocab_size, self.device):
            logits, [final] = self.forward(batch, (len(self.config.layers),))
            sampled = self.ops.top_tokens(logits, batch.sampling, 1)
            results += [final.clone(), logits, *sampled, self.ops.log_normalizers(logits)]
        return results

    def read_adapter(self, name: str, revision: str | None = None) -> Adapter:
        """Reads a PEFT folder or repository, and checks it against the model, on any thread."""
        model = AdaptedModel(
            self._lora_slots().shapes,
            {short_name(module): table for module, table in self.model.tables.items()},
            self._open_again,
            self._unneeded,
            self.options.max_lora_rank,
        )
        return read_adapter(name, revision, model)

    def _open_again(self) -> Checkpoint:
        source = self._source
        if source.stamps.items() - stamps(source.folder).items():
            raise StartupError(
                f"the adapter's copies of the base's tables cannot be checked, since {source.name} "
                "has changed or is gone; save it with save_embedding_layers=False"
            )
        return open_checkpoint(source.name, replace(self.options, revision=None), source.folder)

    @property
    def adapters(self) -> Sequence[Adapter | None]:
        """Lists the adapter in each slot."""
        return tuple(self.lora.adapters) if self.lora else ()

    def set_adapter(self, slot: int, adapter: Adapter | None) -> None:
        slots = self._lora_slots()
        if slot not in range(len(slots.adapters)):
            raise StartupError(f"--max-loras {len(slots.adapters)} has no slot {slot}")
        with self.ranks.together("set_adapter", slot, adapter):
            slots.set(slot, adapter)

    def overflows(self, slot: int) -> bool:
        """Tries a slot's adapter on a test prompt, unless sequences hold the whole KV cache."""
        if not self._can_borrow:
            return False
        with self._borrowed() as pages, self.ranks.together("probe_slot", pages, slot):
            return not self.probe_slot(pages, slot).isfinite().all()

    def probe_slot(self, pages_by_rank: Sequence[Sequence[int]], slot: int) -> Tensor:
        pages = pages_by_rank[self.ranks.group.rank]
        return self.logits(numerics.slot_batch(pages, self.config.vocab_size, self.device, slot))

    def _lora_slots(self) -> LoraSlots:
        if not self.lora:
            raise StartupError("an adapter needs --enable-lora")
        return self.lora

    def replace_model(self, folder: str) -> None:
        """Takes a like model's weights on every rank, and drops all KV. After a refusal the old
        weights still serve."""
        self.stage_model(folder)
        self.take_staged_model()

    def stage_model(self, folder: str) -> None:
        """Reads and checks new weights, which then wait beside those that serve."""
        self._staged_id = None
        if refusal := self.read_model(folder):
            raise _refusal_of(folder, refusal)

    def try_staged_model(self) -> None:
        """Refuses staged weights that overflow, unless sequences hold the whole KV cache. It leaves
        the old weights and the sequences as they were."""
        if self._can_borrow:
            self._staged_id = self._exchange_if_sound()
            self.exchange_model()

    def take_staged_model(self, numerics_id: str = "") -> None:
        """Serves the staged weights, and drops all KV. If an id is given, they must have it."""
        if self._staged_id and numerics_id in ("", self._staged_id):
            self.exchange_model()
            self.numerics_id = self._staged_id
        else:
            if not self._can_borrow:
                self.pool.clear()
            self.numerics_id = self._exchange_if_sound(numerics_id)
        self.pool.clear()
        self.drop_staged_model()

    def _exchange_if_sound(self, expected_id: str = "") -> str:
        """Returns the staged weights' numerics id. Any failure brings the old weights back."""
        self.exchange_model()
        try:
            results, name = self._probe_all_ranks(), self._source.name
            if not all(each.isfinite().all() for each in results):
                raise _refusal_of(name, "they overflow on a test prompt")
            if expected_id not in ("", found := self._identify(results)):
                raise _refusal_of(name, "the files have changed since they were loaded")
        except DeviceLost:
            raise
        except Exception:
            self.exchange_model()
            self.drop_staged_model()
            raise
        return found

    def read_model(self, folder: str) -> str | None:
        """This and the next two are the steps of a replacement that every rank runs."""
        path = Path(folder).expanduser()

        def describe() -> Blueprint[Decoder]:
            if not path.is_dir():
                raise StartupError("there is no such folder")
            checkpoint = open_checkpoint(folder, replace(self.options, revision=None))
            return Blueprint.of_model(checkpoint, self.options)

        with self.ranks.together("read_model", folder):
            return self._stage(path, describe)

    def exchange_model(self) -> None:
        with self.ranks.together("exchange_model"):
            self._exchange()
            self._digests = self.ranks.share(self._source.digest)

    def drop_staged_model(self) -> None:
        with self.ranks.together("drop_staged_model"):
            self._staged = None

    @property
    def pass_bytes(self) -> int:
        """A pass of one token reads this many bytes of weights on this rank."""
        return self.weight_sizes.pass_bytes(self.config.tied_embeddings)

    def forward(self, batch: Batch, aux_layers: AuxLayers) -> tuple[Tensor, list[Tensor]]:
        return self.model.forward(batch, self.cache, aux_layers)

    def logits(self, batch: Batch) -> Tensor:
        """Runs one pass, which writes every row's KV. Returns [outputs, vocab]."""
        return self.forward(batch, ())[0]

    def keep_paths(self, batch: Batch, paths: Tensor) -> None:
        self.cache.keep_paths(batch, paths)

    def keep_own_paths(self, segments: Sequence[Segment], paths: Sequence[int]) -> None:
        """Calls `keep_paths` for the segments whose KV this rank holds."""
        if own := [i for i, each in enumerate(segments) if self.ranks.holds(each.rank)]:
            batch = build_batch([segments[i] for i in own], self.device)
            self.keep_paths(batch, torch.tensor([paths[i] for i in own], device=self.device))

    def read_kv(self, layer: int, pages: Sequence[int], positions: range, rank: int = 0) -> Tensor:
        """Returns a sequence's KV in bf16: [positions, all heads' keys and then their values]."""
        table = window_pages(pages) if self.config.page_layouts[layer].window else pages
        page_ids = [table[position // PAGE_TOKENS] for position in positions]
        offsets = [position % PAGE_TOKENS for position in positions]
        kv = self.cache.layers[layer]
        with self.ranks.together("read_kv", layer, pages, positions, rank):
            own = torch.stack([each[page_ids, :, offsets] for each in (kv.keys, kv.values)], dim=1)
            if self.ranks.dp_attention:
                counts = [len(own) * (each == rank) for each in range(self.ranks.group.size)]
                own = own[: counts[self.ranks.group.rank]]
                return self.ranks.gather(own.bfloat16(), counts).flatten(1)
            by_rank = self.ranks.stack(own.bfloat16())
        copies = max(len(by_rank) // self.config.kv_shapes[layer].heads, 1)
        return by_rank[::copies].movedim(0, 2).flatten(1)


def _refusal_of(name: str, cause: str) -> StartupError:
    return StartupError(f"cannot take the weights of {name}: {cause}")
