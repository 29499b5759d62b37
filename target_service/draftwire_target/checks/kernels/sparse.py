"""Checks of sparse attention's ops."""

import torch
from torch import Tensor

from draftwire_engine.batch import NO_SLOT, Batch
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, LayerCache, pages_for
from draftwire_target.checks.kernels.cached import TREE, filled_stacks, layout_of, segment_of
from draftwire_target.checks.kernels.comparison import HOST, Comparison, like, representable

# A context of this many times the top-k makes a GPU's selection take a second round.
_CONTEXT_FACTOR = 9
_MANY_ROWS = 65  # It is enough to reach the kernel that saves no states.


def select_tokens(
    check: Comparison, queries: Tensor, weights: Tensor, _: Batch, cache: LayerCache, top_k: int
) -> None:
    """Small integers have exact sums on any backend, so even ties must be decided alike."""

    def integers(*shape: int) -> Tensor:
        return torch.randint(-1, 2, shape, generator=check.generator).float()

    root = min(_CONTEXT_FACTOR * top_k, check.engine.max_model_len)
    count = pages_for(root + 1 + len(TREE))
    pages = torch.randperm(count, generator=check.generator).tolist()
    ours, theirs = (each.layer(0) for each in filled_stacks(check, layout_of(check, cache), count))
    assert isinstance(ours, LayerCache)
    assert isinstance(theirs, LayerCache)
    ours.keys.copy_(theirs.keys.copy_(integers(*theirs.keys.shape)))
    segments = segment_of(pages, root, 1, TREE.prefix(4)), segment_of(pages, 0, 1, TREE.prefix(2))
    on_host, on_device = (build_batch(segments, each) for each in (HOST, check.engine.device))
    inputs = [integers(len(on_host.slots), *each.shape[1:]) for each in (queries, weights)]
    actual = check.kernel(*map(like, inputs, (queries, weights)), on_device, ours, top_k)
    expected = check.definition(*inputs, on_host, theirs, top_k)
    check.expect_equal(actual, expected, f"of the slots after {root} tokens")


def attend_selected(
    check: Comparison, queries: Tensor, slots: Tensor, cache: LayerCache, scale: float
) -> None:
    """Each head's query matches one slot well enough that leaving it out would show."""
    (_, heads, dim), top_k = queries.shape, slots.shape[1]
    pages, counts = 2 * pages_for(top_k), torch.tensor([top_k, top_k, top_k // 2 + 1, 1])
    ours, theirs = (each.layer(0) for each in filled_stacks(check, layout_of(check, cache), pages))
    assert isinstance(theirs, LayerCache)
    chosen = torch.rand(len(counts), pages * PAGE_TOKENS, generator=check.generator).topk(top_k)[1]
    aims = (torch.linspace(1, 0, heads) * (counts[:, None] - 1)).long()
    keys = theirs.keys.flatten(0, 2)[chosen.gather(1, aims)]
    scores = check.normal(len(counts), heads, dim) / dim**0.5
    scores += counts.log()[:, None, None] * keys / keys.square().sum(2, keepdim=True)
    inputs = representable(scores / scale)
    chosen[torch.arange(top_k) >= counts[:, None]] = NO_SLOT
    expected, results = check.definition(inputs, chosen, theirs, scale), []
    for rows in (torch.arange(each) % len(counts) for each in (len(counts), _MANY_ROWS)):
        actual = check.kernel(like(inputs[rows], queries), like(chosen[rows], slots), ours, scale)
        check.expect_close(actual, expected[rows], f"for {len(rows)} rows")
        results.append(actual[: len(counts)])
    if check.ops.exact and check.engine.options.exact:
        few, many = results
        check.expect_equal(many, few, "of many rows, which must have the bits of a few")
