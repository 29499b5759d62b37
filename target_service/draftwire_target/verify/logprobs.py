"""Logprobs from a pass's logits. Like the logits, they are batch-invariant."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draftwire.sampling import MAX_TOP_LOGPROBS
from draftwire.tree import MAX_DRAW_TOKENS
from draftwire.v1 import target_pb2
from draftwire_engine.batch import Draws, Sampling, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.kernels.interface import Ops
from draftwire_target.verify.items import CheckedItem
from draftwire_target.verify.step import VerifyOutput


def read_logprobs(
    ops: Ops, item: CheckedItem, segment: Segment, output: VerifyOutput
) -> list[target_pb2.RawLogprobs]:
    """Returns one for each scored token, and then one for each new token."""
    results, root, top = [], segment.scored_rows, item.logprobs or 0
    if scored := item.scored_token_ids:
        logits = output.logits[:root].float()
        results = _of_rows(ops, logits, scored, top)
        ranks = (logits >= _chosen(logits, scored)).sum(1)
        for result, rank in zip(results, ranks.tolist(), strict=True):
            result.rank = rank
    if output.token_ids:
        nodes = [0, *output.path]
        if item.processed_logprobs:
            logits = _as_sampled(ops, segment, output, nodes)
        else:
            logits = output.logits[root:][nodes].float()
        results += _of_rows(ops, logits, output.token_ids, top)
    return results


def _as_sampled(ops: Ops, segment: Segment, output: VerifyOutput, nodes: list[int]) -> Tensor:
    """Returns the logits of the distributions that these nodes' tokens were drawn from."""
    options, adjusted = segment.sampling, output.adjusted_logits
    logits = (output.logits[segment.scored_rows :] if adjusted is None else adjusted)[nodes].float()
    is_neutral = (options.temperature, options.top_k, options.top_p, options.min_p) == (1, 0, 1, 0)
    if is_neutral or not options.temperature:  # vLLM neither scales nor cuts a greedy row.
        return logits
    batch = build_batch([replace(segment, scored_rows=0)], logits.device)
    # The residual of no draws is the whole distribution, cut exactly where the sampler cuts it.
    nothing = logits.new_full((len(nodes), MAX_DRAW_TOKENS), -math.inf)
    zeros = torch.zeros_like(nothing, dtype=torch.int64)
    draws = Draws(zeros, nothing, zeros.sum(1), nothing)
    return ops.residual_logits(logits, batch.sampling.map(lambda column: column[nodes]), draws)


def _of_rows(
    ops: Ops, logits: Tensor, token_ids: Sequence[int], top: int
) -> list[target_pb2.RawLogprobs]:
    normalizers = ops.log_normalizers(logits)[:, None]
    chosen = _chosen(logits, token_ids) - normalizers
    results = [target_pb2.RawLogprobs(logprob=each) for [each] in chosen.tolist()]
    if top:
        # The count is fixed, so that a GPU compiles one kernel.
        count = min(MAX_TOP_LOGPROBS, logits.shape[1])
        greedy = Sampling.greedy(len(logits), logits.device)
        best, scores = (each[:, :top] for each in ops.top_tokens(logits, greedy, count))
        rows = zip(results, best.tolist(), (scores - normalizers).tolist(), strict=True)
        for result, top_token_ids, top_logprobs in rows:
            result.top_logprobs.extend(each for each in top_logprobs if each > -math.inf)
            result.top_token_ids.extend(top_token_ids[: len(result.top_logprobs)])
    return results


def _chosen(logits: Tensor, token_ids: Sequence[int]) -> Tensor:
    return logits.gather(1, torch.tensor(token_ids, device=logits.device)[:, None])
