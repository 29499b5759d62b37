"""Decides whether a model fits, and how large its KV cache is."""

import logging
import math
import resource
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from draftwire.errors import StartupError
from draftwire_engine.config import ModelConfig
from draftwire_engine.kv_cache.sizes import KvSizes
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS
from draftwire_engine.layers.loader import WeightSizes
from draftwire_engine.options import ONLINE_QUANTIZATIONS, EngineOptions
from draftwire_engine.parallel.shards import Shard
from draftwire_engine.platform.device import EAGER_PASS_BYTES

logger = logging.getLogger(__name__)

# This leaves room for the other worker, which often shares the machine.
_KV_SHARE_OF_FREE_MEMORY = 0.4
MAX_USEFUL_CONTEXTS = 64
# The graphs' output buffer, their memory pool and eager passes each hold logits. The rest of this
# allowance is for the CUDA context.
_LOGIT_COPIES = 8
# A quantization of fewer bits a weight, scales included, harms the text too much to suggest.
_LEAST_BITS = 4.25
_CGROUP_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


@dataclass(frozen=True, order=True)
class KvPlan:
    pages: int
    max_model_len: int
    window_pages: int = 0


@dataclass(frozen=True)
class Memory:
    free: int  # The weights and the KV cache can use this many bytes.
    kv_share: float  # The KV cache gets this share of what the weights leave free.
    where: str = "is free"


def gpu_reserve(options: EngineOptions, config: ModelConfig, shard: Shard, rows: int) -> int:
    """Returns the bytes to keep for the graphs, and for eager passes of up to `rows`."""
    from draftwire_engine.kernels.triton.scratch import indexer_bytes, pass_bytes

    captured = options.max_cudagraph_capture_size
    context = options.max_model_len or config.max_positions
    logit_bytes = captured * config.vocab_size * torch.float32.itemsize
    graph_bytes = _LOGIT_COPIES * logit_bytes + indexer_bytes(config, captured, context)
    return max(EAGER_PASS_BYTES, pass_bytes(config, shard, rows, context)) + graph_bytes


def usable_memory(options: EngineOptions, device: torch.device, reserve: int, ranks: int) -> Memory:
    """Measures one rank's memory. Call it before any rank has loaded its weights."""
    if device.type != "cuda":
        where = "is free" if ranks == 1 else f"is free for each of {ranks} ranks"
        return Memory(_free_host_memory(ranks), _KV_SHARE_OF_FREE_MEMORY, where)
    free, total = torch.cuda.mem_get_info(device)
    allowed = min(free, int(total * options.gpu_memory_utilization))
    where = (
        f"is free on {device} within --gpu-memory-utilization {options.gpu_memory_utilization:g}"
    )
    return Memory(max(allowed - reserve, 0), 1.0, where)


def _free_host_memory(ranks: int) -> int:
    """Under a container's limit or a ulimit, the machine's free memory is not all ours."""
    free = int(psutil.virtual_memory().available) // ranks
    for path in _CGROUP_LIMITS:
        if path.exists() and (limit := path.read_text().strip()) != "max":
            free = min(free, int(limit) // ranks - psutil.Process().memory_info().rss)
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        free = min(free, address_space - psutil.Process().memory_info().vms)
    return free


def plan_kv(
    options: EngineOptions,
    memory: Memory,
    *,
    weight_bytes: int,
    sizes: KvSizes,
    max_positions: int,
    shrink_weights: Callable[[int], list[str]] = lambda _: [],
) -> KvPlan:
    """`shrink_weights` lists the ways to save that many bytes of weights."""
    length = options.max_model_len or max_positions
    if length > max_positions:
        raise StartupError(f"--max-model-len {length} is above the model's own {max_positions}")

    context_bytes = sizes.context_bytes(length)
    kv_bytes = options.kv_cache_memory_bytes
    if kv_bytes is None:
        share = int((memory.free - weight_bytes) * memory.kv_share)
        least = context_bytes if options.max_model_len else sizes.context_bytes(1)
        kv_bytes = max(least, min(share, MAX_USEFUL_CONTEXTS * context_bytes))
    if (excess := weight_bytes + kv_bytes - memory.free) > 0:
        ways = [
            *_shrink_kv(options, sizes, kv_bytes - excess),
            *shrink_weights(excess),
            f"{_size(excess)} more memory",
        ]
        raise StartupError(
            f"not enough memory: the weights need {_size(weight_bytes)} and the KV cache "
            f"{_size(kv_bytes)}, but only {_size(memory.free)} {memory.where}. "
            f"It would fit with {', or with '.join(ways)}"
        )

    if kv_bytes < sizes.context_bytes(options.max_model_len or 1):
        raise StartupError(
            f"{length} tokens need {_size(context_bytes)} of KV cache, not {_size(kv_bytes)}: "
            "raise --kv-cache-memory-bytes or lower --max-model-len"
        )
    pages = sizes.default_pages(kv_bytes, length)
    if not options.max_model_len and pages * PAGE_TOKENS < length:
        length = pages * PAGE_TOKENS
        if options.kv_cache_memory_bytes is None:
            # It is a power of two, so that small changes in free memory do not change it.
            length = 1 << length.bit_length() - 1
        logger.warning("the KV cache limits the context to %d of %d tokens", length, max_positions)
    pages, window_pages = sizes.divide(kv_bytes, length)
    return KvPlan(pages, length, window_pages)


def _shrink_kv(options: EngineOptions, sizes: KvSizes, room: int) -> list[str]:
    if room < sizes.context_bytes(1):
        return []
    flags = []
    if options.kv_cache_memory_bytes:
        flags.append(f"--kv-cache-memory-bytes {room}")
    if options.max_model_len and room < sizes.context_bytes(options.max_model_len):
        flags.append(f"--max-model-len {sizes.longest_pages(room) * PAGE_TOKENS}")
    return [" ".join(flags)]


def smaller_weights(
    sizes: WeightSizes,
    quantized: Callable[[str], WeightSizes] | None,
    ranks: int | None,
    excess: int,
) -> list[str]:
    """Lists the ways to save `excess` bytes.

    `quantized` is None for weights that no flag would shrink, and `ranks` is None where more
    of them would bring no memory.
    """
    if (room := sizes.nbytes - excess) <= 0:
        return []
    ways = []
    if quantized:
        for method in ONLINE_QUANTIZATIONS:
            if (size := quantized(method).nbytes) <= room:
                ways.append(f"--quantization {method} ({_size(size)})")
                break
        else:
            ways.append(f"--quantization {method} and {_size(size - room)} more memory")
    elif (bits := 80 * room // sizes.parameters / 10) >= _LEAST_BITS:
        own = 8 * sizes.nbytes / sizes.parameters
        ways.append(f"a quantization of at most {bits:g} bits a weight (this one has {own:.1f})")
    if ranks:
        needed = ranks << math.ceil(math.log2(sizes.nbytes / room))
        ways.append(f"--tensor-parallel-size {needed} or more")
    return ways


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
