"""Decides how much to speculate. Pure: it is told what happened, and reads no clock."""

import math

from draftwire.tree import MAX_DRAFT_NODES
from draftwire.v1 import target_pb2
from draftwire_gateway.policy.fixed import FixedPolicy
from draftwire_gateway.policy.interface import Policy
from draftwire_gateway.policy.learned import LearnedPolicy


def policy_for(target: target_pb2.TargetServiceInfoResponse, fixed_nodes: int | None) -> Policy:
    if fixed_nodes is None and target.simulated_acceptance:
        # The longer of the two simulated paths, and a node to reject, as real rounds have.
        fixed_nodes = min(math.ceil(target.simulated_acceptance), MAX_DRAFT_NODES)
    return LearnedPolicy(target) if fixed_nodes is None else FixedPolicy(target, fixed_nodes)
