"""The steps between a drafter's passes, in plain torch."""

from dataclasses import replace

import torch
from torch import Tensor

from draftwire_engine.batch import NO_SLOT, Batch
from draftwire_engine.kernels.interface import Candidates, Children, ScoreFit
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS


def child_probs(scores: Tensor, confidences: Tensor | None, fit: ScoreFit) -> Tensor:
    """Turns scores into probabilities. A head's confidence replaces the best token's."""
    with_others = torch.cat([scores, scores[:, -1:] + fit.others_score], dim=1)
    shares = (with_others * fit.sharpness).softmax(1)
    if confidences is not None:
        best, first, rest = confidences[:, None], shares[:, :1], shares[:, 1:]
        # Keeps the others below the best, and the sum at most one.
        scale = torch.minimum(best / first, (1 - best) / rest.sum(1, keepdim=True))
        shares = torch.cat([best, rest * scale], dim=1)
    return shares[:, :-1].nan_to_num(0) * fit.max_prob


def add_children(
    found: Candidates, filled: int, parents: Tensor | None, children: Children, batch: Batch
) -> None:
    sequences, count = len(found.probs), children.kept
    shares = child_probs(children.scores, children.confidences, children.fit)
    probs = shares[:, :count].unflatten(0, (sequences, -1))
    if parents is None:
        parents, depths = found.parents.new_full((sequences, 1), -1), found.depths.new_ones(1, 1)
    else:
        probs = found.probs.gather(1, parents)[..., None] * probs
        depths = found.depths.gather(1, parents) + 1
        found.unexplored.scatter_(1, parents, -1.0)
    outputs = torch.arange(children.first_output, children.first_output + len(shares))
    added = Candidates(
        token_ids=children.token_ids[:, :count].view_as(probs),
        probs=probs,
        unexplored=probs,
        parents=parents[..., None],
        depths=depths[..., None],
        above=batch.ancestors.take(batch.output_rows).view(sequences, -1, 1),
        parent_outputs=outputs.view(sequences, -1, 1),
    )
    for column, values in zip(found, added, strict=True):
        column.narrow(1, filled, parents.shape[1] * count).view_as(probs).copy_(values)


def best_candidates(
    found: Candidates, filled: int, keys: Tensor, count: int
) -> tuple[Tensor, Candidates]:
    best = keys[:, :filled].argsort(dim=1, descending=True, stable=True)[:, :count]
    return best, Candidates(*(column.gather(1, best) for column in found))


def below_roots(
    roots: Batch, token_ids: Tensor, first_node: int, depths: Tensor, above: Tensor
) -> Batch:
    width = token_ids.shape[1]
    rows, nodes = torch.arange(token_ids.numel()), torch.arange(first_node, first_node + width)
    live = roots.row_counts > 0  # A padded segment must stay padding.
    root_positions = (roots.positions.take(roots.output_rows) * live)[:, None]
    page_starts = roots.page_starts.take(roots.output_rows)
    entries = root_positions + nodes
    places, offsets = page_starts[:, None] + entries // PAGE_TOKENS, entries % PAGE_TOKENS

    def slots_in(pages: Tensor) -> Tensor:
        slots = pages.take(places) * PAGE_TOKENS + offsets
        return slots.masked_fill(~live[:, None], NO_SLOT).flatten()

    starts, counts, owners = rows[::width].contiguous(), live * width, rows // width
    sampling = roots.sampling.map(lambda column: column.take(owners))
    return Batch(
        token_ids=token_ids.flatten().contiguous(),
        positions=(root_positions + depths).flatten(),
        slots=slots_in(roots.pages),
        tree_starts=root_positions.take(owners),
        ancestors=(above | 1 << nodes).flatten(),
        page_starts=page_starts.take(owners),
        row_starts=starts,
        row_counts=counts,
        output_starts=starts,
        output_counts=counts,
        forced_depths=roots.forced_depths,
        pages=roots.pages,
        longest_table=roots.longest_table,
        output_rows=rows,
        sampling=replace(sampling, positions=sampling.positions + depths.flatten()),
        window_slots=None if roots.window_pages is None else slots_in(roots.window_pages),
        window_pages=roots.window_pages,
    )
