"""The KV cache that one long sequence takes, beside one in which every layer keeps every page.

    python -m benchmarks.kv_memory CONFIG.json...

It allocates the smallest cache that a worker would accept for the length, and takes a sequence
through its pool: a prompt in chunks, and then trees. No weights are made and no layer runs.
"""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from draftwire.tree import MAX_DRAFT_NODES
from draftwire_engine.checkpoint.interface import Checkpoint
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.kernels import select_ops
from draftwire_engine.kv_cache.page_pool import PagePool
from draftwire_engine.kv_cache.sizes import KvSizes
from draftwire_engine.kv_cache.window_pool import WindowPool
from draftwire_engine.kv_layouts.pages import NULL_PAGE, KvCache, pages_for, window_pages
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions

_ANSWER_TOKENS, _ACCEPTED = 256, 4


class KvMemory(NamedTuple):
    """All sizes are in bytes."""

    every_page: int
    smallest_cache: int  # The smallest cache has room for one pass too.
    held: int  # The sequence holds at most this much between two decoding steps.


def measure(checkpoint: Checkpoint, length: int, pass_rows: int) -> KvMemory:
    config = read_family(checkpoint).config
    ops = select_ops(EngineOptions(), torch.device("cpu"), config.dtype)
    sizes = KvSizes.of(config.page_layouts, ops, pass_rows)
    pages, in_window = sizes.divide(sizes.context_bytes(length), length)
    cache, windows = KvCache(config.page_layouts, ops, pages, in_window), None
    if sizes.window and in_window:
        copy = partial(cache.copy_page, windowed=True)
        windows = WindowPool(sizes.window, in_window, pass_rows, copy)
    pool = PagePool(pages, cache.copy_page, caching=True, windows=windows)

    def step(end: int, nodes: int = 0) -> int:
        if not pool.reserve(0, end, scratch=min(nodes, length - end)):
            raise MemoryError(f"the cache is full at token {end}")
        pool.commit(0, range(len(pool.tokens_of(0)), end))
        table = pool.pages_of(0)
        windowed = sum(page != NULL_PAGE for page in window_pages(table)) if windows else 0
        return sizes.cache_bytes(len(table), windowed)

    prompt = max(length - _ANSWER_TOKENS, 1)
    pool.restore(0, range(prompt))
    for end in [*range(pass_rows, prompt, pass_rows), prompt]:
        step(end)
    held = max(step(end, MAX_DRAFT_NODES) for end in [*range(prompt, length, _ACCEPTED), length])
    allocated = sum(stored.nbytes for stack in cache.stacks for stored in stack.tensors)
    return KvMemory(sizes.cache_bytes(pages_for(length), 0), allocated, held)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("configs", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--max-num-batched-tokens", type=int, default=2048)
    arguments = parser.parse_args()
    print("every page  smallest cache  held while decoding  (GB, and the share of the first)")
    for path in arguments.configs:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(path, Path(folder, "config.json"))
            every, *others = measure(
                open_checkpoint(folder), arguments.tokens, arguments.max_num_batched_tokens
            )
        cells = (f"{each / 1e9:7.2f} ({each / every:.3f})" for each in others)
        print(f"{every / 1e9:10.2f}", *cells, path.name, flush=True)


if __name__ == "__main__":
    main()
