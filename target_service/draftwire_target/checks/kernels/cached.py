"""Checks of the ops that read or write the cache. They use pages of their own, not the model's."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.kernels.interface import DeltaNet
from draftwire_engine.kv_layouts.delta_net import DeltaPages
from draftwire_engine.kv_layouts.latent import IndexedLatent
from draftwire_engine.kv_layouts.pages import (
    PAGE_TOKENS,
    KvStack,
    LayerCache,
    PageLayout,
    Stack,
    pages_for,
)
from draftwire_target.checks.kernels.comparison import HOST, Comparison, like, moved, representable

# The context reaches past a window's edge, but stops where the reference would take too long.
_MIN_CONTEXT, _MAX_CONTEXT, _SPARE_CONTEXT = 8192, 32768, 512
_TILE, _TILE_QUERY_VALUES = 64, 64 * 128
_BLOCK = 128  # It is a multiple of every kernel's block of keys.
_CHUNK_ROWS = 65  # This is enough to reach the prefill kernel.
_COMPARED_CHUNK_ROWS = 6  # This many are compared at each end of a chunk.
TREE = TokenTree((0,) * 11, (0, 0, 2, 1, 3, 3, 6, 0, 7, 9, 4), (1.0,) * 11)
_PATH = 0b11001101  # The path is the root and nodes 2, 3, 6 and 7, which must all move.
_PATH_NODES = _PATH.bit_count()
# A delta net's first outputs are one product each, which its norm blows up where that cancels.
_SETTLING_ROWS = 16


def rotate_and_store(check: Comparison, *arguments: Any) -> None:
    """Checks a plain or a latent cache, with a tree at the end of the context."""
    *recorded, rotary, _, cache = arguments
    root = max(len(rotary) - len(TREE) - 1, 0)
    pages = [1] * (root // PAGE_TOKENS) + [3, 2]
    ours, theirs = filled_stacks(check, layout_of(check, cache), pages=4)
    on_device, on_host = _batches(check, segment_of(pages, root, 1, TREE))
    inputs = [check.rows_like(each, len(on_host.slots)) for each in recorded]
    actual = check.kernel(*map(like, inputs, recorded), rotary, on_device, ours.layer(0))
    expected = check.definition(*inputs, rotary.cpu(), on_host, theirs.layer(0))
    check.expect_close(actual, expected, "of the queries")
    for stored, wanted in zip(ours.tensors, theirs.tensors, strict=True):
        check.expect_close(stored, wanted.flatten(0, -2), "of the cache")


def attend(
    check: Comparison,
    queries: Tensor,
    _: Batch,
    cache: LayerCache,
    window: int = 0,
    *,
    sinks: Tensor | None = None,
    scale: float | None = None,
) -> None:
    """Checks trees across a block's end, a prefill chunk and a plain step, in a long context."""
    reach = context_for(queries.shape[1], cache, window)
    reach = min(reach, check.engine.max_model_len)
    end = -(-reach // _BLOCK) * _BLOCK
    count = pages_for(end) + 1
    pages = (torch.randperm(count, generator=check.generator) + 1).tolist()
    stacks = filled_stacks(check, layout_of(check, cache), count + 1)
    ours, theirs = (each.layer(0) for each in stacks)
    assert isinstance(theirs, LayerCache)
    host_sinks = moved(sinks, HOST)

    def aimed(*segments: Segment) -> Tensor:
        batch = build_batch(segments, HOST)
        return _aimed_queries(check, queries.shape[1], batch, theirs, window, scale)

    def kernel(inputs: Tensor, *segments: Segment) -> Any:
        batch = build_batch(segments, check.engine.device)
        return check.kernel(like(inputs, queries), batch, ours, window, sinks=sinks, scale=scale)

    def definition(inputs: Tensor, *segments: Segment) -> Any:
        batch = build_batch(segments, HOST)
        return check.definition(inputs, batch, theirs, window, sinks=host_sinks, scale=scale)

    # In the short sequence the sinks matter, and most splits are empty.
    trees = segment_of(pages, end - 3, 1, TREE), segment_of(pages, 0, 2, TREE.prefix(2))
    inputs, case = aimed(*trees), f"after {end} tokens"
    check.expect_close(kernel(inputs, *trees), definition(inputs, *trees), f"of a tree {case}")

    last, compared = end + 2, _COMPARED_CHUNK_ROWS
    chunk = segment_of(pages, last + 1 - _CHUNK_ROWS, _CHUNK_ROWS)
    ends = (
        segment_of(pages, chunk.start, compared),
        segment_of(pages, last + 1 - compared, compared),
    )
    inputs, rows = aimed(chunk), [*range(compared), *range(-compared, 0)]
    prefilled, expected = kernel(inputs, chunk).cpu(), definition(inputs[rows], *ends)
    check.expect_close(prefilled[rows], expected, f"of a prefill {case}")

    stepped = kernel(inputs[-1:], segment_of(pages, last, 1))
    check.expect_close(stepped, expected[-1:], f"of a plain step {case}")
    if check.ops.exact and check.engine.options.exact:
        why = f"of a plain step {case}, which for exact text must have a prefill's bits"
        check.expect_equal(stepped, prefilled[-1:], why)


def context_for(heads: int, cache: LayerCache, window: int) -> int:
    """Returns a context in which attention's splits get a second turn, and so reload a saved state.
    The fewer tiles a row's heads fill, the more splits there are."""
    _, kv_heads, _, value_dim = cache.values.shape
    is_latent = cache.keys.shape[3] > value_dim
    tiles = max(kv_heads, heads // _TILE if is_latent else heads * value_dim // _TILE_QUERY_VALUES)
    turn = _MAX_CONTEXT >> tiles.bit_length() - 1
    return min(max(turn, _MIN_CONTEXT, window), _MAX_CONTEXT) + _SPARE_CONTEXT


def _aimed_queries(
    check: Comparison, heads: int, batch: Batch, cache: LayerCache, window: int, scale: float | None
) -> Tensor:
    """One key of thousands would change no result by much. So each query matches one key well
    enough to give it much of the softmax, on either side of an edge of what its row sees."""
    kv_heads, dim = cache.keys.shape[1], cache.keys.shape[3]
    rows, positions = len(batch.slots), batch.positions
    own = batch.tree_starts + batch.ancestors.double().log2().long()
    oldest = (positions + 1 - window).clamp(min=0) if window else torch.zeros_like(positions)
    anywhere = oldest + (torch.rand(rows, generator=check.generator) * (own - oldest)).long()
    aims = torch.stack([oldest, oldest - 1, own, own + 1, own - 1, anywhere], dim=1).clamp(min=0)
    row, head = torch.arange(rows)[:, None], torch.arange(heads)
    entries = aims[row, (row + head) % aims.shape[1]]
    pages = batch.pages[batch.page_starts[:, None] + entries // PAGE_TOKENS]
    keys = cache.keys[pages, head // (heads // kv_heads), entries % PAGE_TOKENS]
    lead = (own - oldest + 1).log()[:, None, None]
    scores = check.normal(rows, heads, dim) / math.sqrt(dim)
    scores += lead * keys / keys.square().sum(2, keepdim=True)
    return representable(scores / (scale or dim**-0.5))


def keep_paths(check: Comparison, _batch: Batch, paths: Tensor, stack: KvStack) -> None:
    """The path crosses a page's end, in two layers."""
    layout = next(
        layout for cache, layout in _caches(check) if cache.keys.shape == stack.keys.shape[1:]
    )
    ours, theirs = filled_stacks(check, layout, pages=3, layers=2)
    on_device, on_host = _batches(check, segment_of([2, 1], PAGE_TOKENS - 3, 1, TREE))
    path = torch.tensor([_PATH])
    ours.keep_paths(check.ops, on_device, like(path, paths))
    theirs.keep_paths(check.reference, on_host, path)
    for stored, wanted in zip(ours.tensors, theirs.tensors, strict=True):
        check.expect_close(stored, wanted.flatten(0, -2))


def run_delta_net(
    check: Comparison, projected: Tensor, recorded: DeltaNet, _: Batch, cache: DeltaPages
) -> None:
    """A backend lays its states out as it likes, so they show only in the rows that read them.

    The prompt saves a page's state, and the tree loads it. `keep_delta_paths` then moves the
    accepted path into a third page, whose state the last step loads.
    """

    def near_one(stored: Tensor | None) -> Tensor | None:
        return None if stored is None else 1 + check.normal(len(stored), deviation=0.2)

    net = replace(
        recorded,
        convolution=check.normal(*recorded.convolution.shape, deviation=0.5),
        # The decay is slow, so that a page's state still counts a page later.
        decay_rates=torch.linspace(0.002, 0.02, len(recorded.decay_rates)),
        step_biases=check.normal(len(recorded.step_biases)),
        norm=near_one(recorded.norm),
        convolution_bias=near_one(recorded.convolution_bias),
        skips=near_one(recorded.skips),
    )
    ours, theirs = (cache.shape.new_stack(ops, 4, 1) for ops in (check.ops, check.reference))
    pages, root = [2, 3, 1], 2 * PAGE_TOKENS - 3

    def run(segment: Segment, case: str, first: int = 0) -> tuple[Batch, Batch]:
        on_device, on_host = _batches(check, segment)
        inputs = check.rows_like(projected, segment.rows)
        # A large gate would magnify its value's rounding error, far past that of its neighbours.
        gates = inputs[:, cache.shape.channels :][:, : cache.shape.value_width]
        gates.copy_(representable(1 + gates / 4))
        arguments = like(inputs, projected), check.on_device(net), on_device, ours.layer(0)
        expected = check.definition(inputs, net, on_host, theirs.layer(0))
        check.expect_close(check.kernel(*arguments)[first:], expected[first:], case)
        return on_device, on_host

    run(segment_of(pages, 0, root), "of a prefill", _SETTLING_ROWS)
    on_device, on_host = run(segment_of(pages, root, 1, TREE), "of a tree after a saved state")
    path = torch.tensor([_PATH])
    ours.keep_paths(check.ops, on_device, check.on_device(path))
    theirs.keep_paths(check.reference, on_host, path)
    run(segment_of(pages, root + _PATH_NODES, 2), "of the rows after keep_delta_paths")


def segment_of(pages: list[int], start: int, tokens: int, tree: TokenTree | None = None) -> Segment:
    return Segment(pages, start, [0] * tokens, tree, SamplingOptions())


def _batches(check: Comparison, segment: Segment) -> tuple[Batch, Batch]:
    return build_batch([segment], check.engine.device), build_batch([segment], HOST)


def _caches(check: Comparison) -> Iterator[tuple[LayerCache, PageLayout]]:
    """Lists the model's caches of keys, each with its layout."""
    engine = check.engine
    for cache, layout in zip(engine.cache.layers, engine.config.page_layouts, strict=True):
        if isinstance(layout, IndexedLatent):
            yield from ((cache.latent, layout.latent), (cache.index, layout.index))
        elif isinstance(cache, LayerCache):
            yield cache, layout.sharded(engine.ranks.shard)


def layout_of(check: Comparison, cache: LayerCache) -> PageLayout:
    return next(layout for each, layout in _caches(check) if each is cache)


def filled_stacks(
    check: Comparison, layout: PageLayout, pages: int, layers: int = 1
) -> tuple[Stack, Stack]:
    """Returns the backend's stack and the reference's, with the same random contents."""
    ours, theirs = (layout.new_stack(ops, pages, layers) for ops in (check.ops, check.reference))
    for stored, wanted in zip(ours.tensors, theirs.tensors, strict=True):
        stored.copy_(wanted.copy_(check.normal(*wanted.shape)))
    return ours, theirs
