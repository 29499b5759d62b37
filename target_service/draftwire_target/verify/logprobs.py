"""Logprobs from a pass's logits. Like the logits, they are batch-invariant."""

import math
from collections import defaultdict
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
    ops: Ops, items: Sequence[tuple[CheckedItem, Segment, VerifyOutput]]
) -> list[list[target_pb2.RawLogprobs]]:
    """Each item gets one for each scored token, and then one for each new token.

    The new tokens of all items are read together, so that a CPU uses all its threads for them and
    a GPU is not waited for once for each sequence.
    """
    results = [_of_prompt(ops, *each) for each in items]
    by_top: defaultdict[int, list[int]] = defaultdict(list)
    for index, (item, _, output) in enumerate(items):
        if output.token_ids:
            by_top[item.logprobs or 0].append(index)
    for top, indices in by_top.items():
        logits = torch.stack([row for x in indices for row in _new_rows(ops, *items[x])]).float()
        tokens = [(x, token_id) for x in indices for token_id in items[x][2].token_ids]
        owners, token_ids = zip(*tokens, strict=True)
        for index, result in zip(owners, _of_rows(ops, logits, token_ids, top), strict=True):
            results[index].append(result)
    return results


def top_logits(ops: Ops, logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Returns each row's best token ids and their logits. Ties go to the lowest id."""
    # All the usual counts become one, so that a GPU compiles one kernel.
    count = min(max(top, MAX_TOP_LOGPROBS), logits.shape[1])
    best, scores = ops.top_tokens(logits, Sampling.greedy(len(logits), logits.device), count)
    return best[:, :top], scores[:, :top]


def _of_prompt(
    ops: Ops, item: CheckedItem, segment: Segment, output: VerifyOutput
) -> list[target_pb2.RawLogprobs]:
    if not (scored := item.scored_token_ids):
        return []
    logits = output.logits[: segment.scored_rows].float()
    results = _of_rows(ops, logits, scored, item.logprobs or 0)
    ranks = (logits >= _chosen(logits, scored)).sum(1)
    for result, rank in zip(results, ranks.tolist(), strict=True):
        result.rank = rank
    return results


def _new_rows(
    ops: Ops, item: CheckedItem, segment: Segment, output: VerifyOutput
) -> Sequence[Tensor]:
    """Returns the logits of each new token. Processed ones are those that it was drawn from."""
    options, nodes = segment.sampling, [0, *output.path]
    logits = output.logits[segment.scored_rows :]
    if item.processed_logprobs and output.adjusted_logits is not None:
        logits = output.adjusted_logits
    rows = [logits[node] for node in nodes]
    is_neutral = (options.temperature, options.top_k, options.top_p, options.min_p) == (1, 0, 1, 0)
    # vLLM neither scales nor cuts a greedy row.
    if is_neutral or not (item.processed_logprobs and options.temperature):
        return rows
    batch = build_batch([replace(segment, scored_rows=0)], logits.device)
    # The residual of no draws is the whole distribution, cut exactly where the sampler cuts it.
    nothing = torch.full((len(nodes), MAX_DRAW_TOKENS), -math.inf, device=logits.device)
    zeros = torch.zeros_like(nothing, dtype=torch.int64)
    draws = Draws(zeros, nothing, zeros.sum(1), nothing)
    sampling = batch.sampling.map(lambda column: column[nodes])
    return ops.residual_logits(torch.stack(rows).float(), sampling, draws).unbind()


def _of_rows(
    ops: Ops, logits: Tensor, token_ids: Sequence[int], top: int
) -> list[target_pb2.RawLogprobs]:
    normalizers = ops.log_normalizers(logits)[:, None]
    chosen = _chosen(logits, token_ids) - normalizers
    results = [target_pb2.RawLogprobs(logprob=each) for [each] in chosen.tolist()]
    if top:
        best, scores = top_logits(ops, logits, top)
        rows = zip(results, best.tolist(), (scores - normalizers).tolist(), strict=True)
        for result, top_token_ids, top_logprobs in rows:
            result.top_logprobs.extend(each for each in top_logprobs if each > -math.inf)
            result.top_token_ids.extend(top_token_ids[: len(result.top_logprobs)])
    return results


def _chosen(logits: Tensor, token_ids: Sequence[int]) -> Tensor:
    return logits.gather(1, torch.tensor(token_ids, device=logits.device)[:, None])
