"""Prefills what a prefix lookup missed in the same request. See VerifyRequest.lookups."""

from collections.abc import Iterable, Sequence

from draftwire.v1 import common_pb2, target_pb2


def most_uncached_tokens(request: target_pb2.VerifyRequest) -> int:
    if not request.prefill_rows:
        return 0
    lookups = request.lookups[: len(request.items)]
    return min(request.prefill_rows, sum(len(each.token_ids) for each in lookups))


def with_uncached_tokens(
    request: target_pb2.VerifyRequest, outcomes: Sequence[common_pb2.ItemOutcome], free_rows: int
) -> Iterable[target_pb2.VerifyItem]:
    """Returns the request's items, each starting where its lookup's cache hit ended."""
    if not request.lookups:
        return request.items[:]
    lookups = {
        lookup.sequence_id: (lookup.token_ids, outcome)
        for lookup, outcome in zip(request.lookups, outcomes, strict=True)
        if outcome.status == common_pb2.ITEM_STATUS_OK
    }
    taken = sum(len(item.update.token_ids) + len(item.tree.parents) for item in request.items)
    items, spare_rows = list(request.items), min(request.prefill_rows, max(free_rows - taken, 0))
    for index, item in enumerate(items):
        prefix, outcome = lookups.pop(item.update.sequence_id, ((), None))
        if (
            outcome is None
            or item.update.num_computed_tokens != len(prefix)
            or item.scored_token_ids
        ):
            continue
        if item.return_aux_hidden_states and outcome.num_computed_tokens:
            # A head reads each token with the hidden state of the one before.
            outcome.num_computed_tokens -= 1
        rows = min(len(prefix) - outcome.num_computed_tokens, spare_rows)
        items[index] = _starting_at(item, prefix, outcome.num_computed_tokens, rows)
        spare_rows -= rows
    return items


def _starting_at(
    item: target_pb2.VerifyItem, prefix: Sequence[int], start: int, extra_rows: int
) -> target_pb2.VerifyItem:
    moved, rows = target_pb2.VerifyItem(), len(item.update.token_ids) + extra_rows
    moved.CopyFrom(item)
    moved.update.num_computed_tokens = start
    moved.update.token_ids[:] = [*prefix[start : start + rows], *item.update.token_ids][:rows]
    if start + extra_rows < len(prefix):
        moved.ClearField("tree")
        moved.ClearField("masks")
    return moved
