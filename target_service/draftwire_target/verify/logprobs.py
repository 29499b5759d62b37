"""Logprobs from a pass's raw logits. Like the logits, they are batch-invariant."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftwire.sampling import MAX_TOP_LOGPROBS
from draftwire.v1 import target_pb2
from draftwire_engine.batch import Sampling
from draftwire_engine.kernels.interface import Ops


def read_logprobs(
    ops: Ops, logits: Tensor, token_ids: Sequence[int], top: int
) -> list[target_pb2.RawLogprobs]:
    """Returns one for each row of `logits`, whose token is that of `token_ids`."""
    normalizers = ops.log_normalizers(logits)[:, None]
    chosen = logits.gather(1, torch.tensor(token_ids, device=logits.device)[:, None])
    results = [target_pb2.RawLogprobs(logprob=each) for [each] in (chosen - normalizers).tolist()]
    if top:
        # The count is fixed, so that a GPU compiles one kernel.
        count = min(MAX_TOP_LOGPROBS, logits.shape[1])
        greedy = Sampling.greedy(len(logits), logits.device)
        best, scores = (each[:, :top] for each in ops.top_tokens(logits, greedy, count))
        rows = zip(results, best.tolist(), (scores - normalizers).tolist(), strict=True)
        for result, top_token_ids, top_logprobs in rows:
            result.top_token_ids.extend(top_token_ids)
            result.top_logprobs.extend(top_logprobs)
    return results
