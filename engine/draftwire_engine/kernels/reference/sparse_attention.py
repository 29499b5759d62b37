"""Sparse attention in torch: an indexer chooses each row's tokens, and the row attends to those."""

import torch
from torch import Tensor

from draftwire.tree import nodes_in
from draftwire_engine.batch import NO_SLOT, Batch
from draftwire_engine.kernels.reference.rowwise import nan_unless_finite
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, LayerCache


def select_tokens(
    queries: Tensor, weights: Tensor, batch: Batch, cache: LayerCache, top_k: int
) -> Tensor:
    selected = torch.full((len(queries), top_k), NO_SLOT, dtype=torch.int32)
    for row in range(len(queries)):
        slots = _visible_slots(batch, row)
        products = cache.keys.flatten(0, 2)[slots].float() @ queries[row].T
        scores = nan_unless_finite(products.relu(), products) @ weights[row]
        if scores.isfinite().all():
            best = scores.argsort(descending=True, stable=True)[:top_k]
            selected[row, : len(best)] = slots[best.sort().values]
    return selected


def _visible_slots(batch: Batch, row: int) -> Tensor:
    """Lists the slots that the row sees, in position order."""
    start, nodes = int(batch.tree_starts[row]), nodes_in(int(batch.ancestors[row]))
    entries = torch.cat([torch.arange(start), start + torch.tensor(list(nodes))])
    pages = batch.pages[batch.page_starts[row] + entries // PAGE_TOKENS]
    return pages * PAGE_TOKENS + entries % PAGE_TOKENS


def attend_selected(queries: Tensor, slots: Tensor, cache: LayerCache, scale: float) -> Tensor:
    rank = cache.values.shape[3]
    out = queries.new_full((*queries.shape[:2], rank), torch.nan)
    for row, own in enumerate(slots):
        entries = cache.keys.flatten(0, 2)[own[own != NO_SLOT]].float()
        if len(entries):
            out[row] = (queries[row] * scale @ entries.T).softmax(1) @ entries[:, :rank]
    return out.flatten(1)
