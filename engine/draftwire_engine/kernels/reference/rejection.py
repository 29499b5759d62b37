"""Rejection sampling at one node, in plain torch.

The node's children were drawn in turn, without replacement, from the draft's distribution q. Each
is accepted with probability p / q. A rejection replaces p with the normalized max(p - q, 0), and
removes the child from q. The result is the accepted child, or else a sample of the last p, and is
distributed as the first p. With one child this is the rule of Leviathan et al. (2023).
"""

import torch
from torch import Tensor

from draftwire_engine.batch import Draws, Sampling
from draftwire_engine.kernels.reference.sampling import truncated


def residual_logits(logits: Tensor, sampling: Sampling, draws: Draws) -> Tensor:
    rows = []
    for row in range(len(logits)):
        p = (truncated(logits, sampling, row).double() / sampling.temperatures[row]).softmax(0)
        listed = draws.logits[row].isfinite()
        token_ids = draws.token_ids[row, listed]
        draft = torch.full_like(p, -torch.inf)
        draft[token_ids] = draws.logits[row, listed].double()
        children = token_ids[: int(draws.children[row])]
        for child, threshold in zip(children, draws.thresholds[row], strict=False):
            q = draft.softmax(0)
            beyond = (p - q).clamp(min=0)
            if threshold * q[child] < p[child] or not beyond.any():
                p = torch.zeros_like(p).index_fill(0, child, 1)
                break
            p, draft[child] = beyond / beyond.sum(), -torch.inf
        rows.append(p.log().float())
    return torch.stack(rows)
