"""The modes of a VerifyRequest that take more than one response."""

from collections.abc import Sequence

from draftwire.tracing import next_traceparent
from draftwire.v1.target_pb2 import VerifyRequest, VerifyResponse
from draftwire.worker.modes import RequestModes

MAX_STEPS = 64
MODES_WITH_ITEMS = (None, "isolated", "max_steps")


class VerifyModes(RequestModes):
    def announcement(self, request: VerifyRequest) -> VerifyResponse | None:
        is_isolated = request.HasField("isolated")
        return VerifyResponse(batch_id=request.batch_id, begun=True) if is_isolated else None

    def has_steps(self, request: VerifyRequest) -> bool:
        return request.max_steps > 1

    def next_step(self, request: VerifyRequest, response: VerifyResponse) -> VerifyRequest | None:
        following = _following(request, response)
        response.more = following is not None
        return following

    def messages(
        self, request: VerifyRequest, responses: Sequence[VerifyResponse]
    ) -> Sequence[VerifyResponse]:
        # One step's hidden states can fill a message.
        if not request.max_steps or request.HasField("aux_spec"):
            return responses
        responses[0].later.extend(responses[1:])
        return responses[:1]


def _following(request: VerifyRequest, response: VerifyResponse) -> VerifyRequest | None:
    """Returns the request that the gateway would send next, or None if the steps end here."""
    results = response.results[:]
    if request.max_steps < 2 or not results or len(request.items) != len(results):
        return None
    following = VerifyRequest()
    following.CopyFrom(request)
    following.max_steps = min(request.max_steps, MAX_STEPS) - 1
    for name in ("released_sequence_ids", "lookups", "prefill_rows"):
        following.ClearField(name)
    for item, result in zip(following.items[:], results, strict=True):
        token_ids, update = result.token_ids[:], item.update
        if not token_ids or item.masks or not set(token_ids).isdisjoint(item.stop_token_ids[:]):
            return None
        update.num_computed_tokens = result.outcome.num_computed_tokens
        update.ClearField("token_ids")
        update.token_ids.append(token_ids[-1])
        item.tree.Clear()
        item.ClearField("scored_token_ids")
        if traceparent := update.traceparent:
            update.traceparent = next_traceparent(traceparent)
    return following
