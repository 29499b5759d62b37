"""Inputs for the ops of sparse attention, on which every backend must agree."""

import random

import torch

from draftwire_engine.batch_buffer import BatchShape, build_batch
from draftwire_engine.kernels.reference.ops import ReferenceOps
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, LayerCache
from tests.support.engines import CPU
from tests.support.kernel_cases import ragged_segments

PAGES = 40
# Held tokens, new tokens and draft nodes: below the top-k, across it, and far past it.
SHAPES = [(0, 2, None), (3, 1, 5), (509, 1, 5), (300, 2, None)]


def latent_cache(entries, rank):
    return LayerCache(entries, entries[..., :rank])


def check_selection(ops, dtype, top_k, heads=3, dim=32):
    """Small integers have exact sums, and many ties. The pages are in no order."""
    torch.manual_seed(0)
    segments = ragged_segments(random.Random(0), SHAPES, pages=PAGES)
    rows = BatchShape.of(segments).rows
    keys, queries, weights = (
        torch.randint(-1, 2, size).float()
        for size in ((PAGES, 1, PAGE_TOKENS, dim), (rows, heads, dim), (rows, heads))
    )
    weights[-1], queries[-2, 1, 0] = 0, torch.nan
    expected = ReferenceOps().select_tokens(
        queries, weights, build_batch(segments, CPU), latent_cache(keys, dim // 2), top_k
    )
    pages = segments[-1].pages
    earliest = [
        pages[each // PAGE_TOKENS] * PAGE_TOKENS + each % PAGE_TOKENS for each in range(top_k)
    ]
    assert expected[-2:].tolist() == [[-1] * top_k, earliest]
    cache = latent_cache(keys.to(ops.device, ops.kv_dtype), dim // 2)
    inputs = queries.to(ops.device, dtype), weights.to(ops.device)
    actual = ops.select_tokens(*inputs, build_batch(segments, ops.device), cache, top_k)
    assert torch.equal(actual.cpu(), expected)


def check_attention(ops, dtype, heads, rank, rope_dim, top_k):
    """Returns the op's arguments and its result. The last row has no slot, and must be NaN."""
    torch.manual_seed(0)
    counts = torch.tensor([top_k, 1, top_k // 2 + 1, 0])
    slots = torch.stack([torch.randperm(PAGES * PAGE_TOKENS)[:top_k] for _ in counts]).int()
    slots[torch.arange(top_k) >= counts[:, None]] = -1
    entries = torch.randn(PAGES, 1, PAGE_TOKENS, rank + rope_dim).to(ops.kv_dtype)
    queries = torch.randn(len(slots), heads, rank + rope_dim).to(dtype)
    expected = ReferenceOps().attend_selected(
        queries.float(), slots, latent_cache(entries, rank), 0.1
    )
    cache = latent_cache(entries.to(ops.device), rank)
    arguments = queries.to(ops.device), slots.to(ops.device), cache, 0.1
    actual = ops.attend_selected(*arguments)
    step = 2 * torch.finfo(ops.kv_dtype).eps
    torch.testing.assert_close(actual.cpu().float(), expected, atol=step, rtol=step, equal_nan=True)
    return arguments, actual
