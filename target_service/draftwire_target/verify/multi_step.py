"""Several plain steps on one request, so that the target does not wait for the gateway."""

from draftwire.tracing import next_traceparent
from draftwire.v1 import target_pb2

MAX_STEPS = 64


def next_step(
    request: target_pb2.VerifyRequest, response: target_pb2.VerifyResponse
) -> target_pb2.VerifyRequest | None:
    """The request that the gateway would send next, or None if the steps end here."""
    results = response.results[:]
    if request.steps < 2 or not results or len(request.items) != len(results):
        return None
    following = target_pb2.VerifyRequest()
    following.CopyFrom(request)
    following.steps = min(request.steps, MAX_STEPS) - 1
    for name in ("released_sequence_ids", "lookups", "recalls", "prefill_rows"):
        following.ClearField(name)
    for item, result in zip(following.items[:], results, strict=True):
        token_ids, update = result.token_ids[:], item.update
        if not token_ids or item.masks or not set(token_ids).isdisjoint(item.stop_token_ids[:]):
            return None
        update.held = result.outcome.held
        update.ClearField("token_ids")
        update.token_ids.append(token_ids[-1])
        item.tree.Clear()
        item.ClearField("scored_token_ids")
        if traceparent := update.traceparent:
            update.traceparent = next_traceparent(traceparent)
    return following
