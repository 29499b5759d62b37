"""Decides how much to speculate. Pure: it is told what happened, and reads no clock."""

import math

from draftwire.tree import MAX_DRAFT_NODES
from draftwire.v1 import target_pb2
from draftwire_gateway.speculation.policy.adaptive import AdaptivePolicy
from draftwire_gateway.speculation.policy.fixed import FixedPolicy


def policy_for(target: target_pb2.TargetServiceInfoResponse, nodes: int | None) -> FixedPolicy:
    if nodes is None and target.simulated_acceptance:
        # The longer of the two simulated paths, and a node to reject, as real rounds have.
        nodes = min(math.ceil(target.simulated_acceptance), MAX_DRAFT_NODES)
    rows = target.max_pass_rows
    return AdaptivePolicy(rows) if nodes is None else FixedPolicy(rows, nodes)
