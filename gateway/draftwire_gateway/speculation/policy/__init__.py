"""Decides how much to speculate. Pure: it is told what happened, and reads no clock."""

import math

from draftwire.tree import MAX_DRAFT_NODES
from draftwire.v1 import draft_pb2, target_pb2
from draftwire_gateway.speculation.policy.adaptive import AdaptivePolicy
from draftwire_gateway.speculation.policy.fixed import FixedPolicy

# A drafter whose pass reads this share of the target's bytes, and took this share of its time at
# start, can hardly pay, and its trial would cost the first requests dearly. It gets one later.
# The time alone would mislead, since the target was loading beside it.
_LARGE_DRAFTER, _SLOW_DRAFTER = 0.5, 0.8


def policy_for(
    target: target_pb2.TargetServiceInfoResponse,
    nodes: int | None,
    draft: draft_pb2.DraftServiceInfoResponse,
) -> FixedPolicy:
    if nodes is None and target.simulated_acceptance:
        # The longer of the two simulated paths, and a node to reject, as real rounds have.
        nodes = min(math.ceil(target.simulated_acceptance), MAX_DRAFT_NODES)
    if nodes is not None:
        return FixedPolicy(target.max_pass_rows, nodes)
    is_large = draft.pass_bytes > _LARGE_DRAFTER * target.pass_bytes
    is_slow = is_large and draft.step_seconds > _SLOW_DRAFTER * target.step_seconds
    return AdaptivePolicy(target.max_pass_rows, has_slow_drafter=is_slow)
