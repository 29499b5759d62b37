"""Checks of the ops that turn logits into tokens."""

import torch
from torch import Tensor

from draftwire.sampling import SamplingOptions
from draftwire.tree import MAX_DRAW_TOKENS, TokenTree
from draftwire_engine.batch import Batch, Draws, Sampling, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_target.checks.kernels.comparison import HOST, UNROUNDED, Comparison, like

# At these temperatures, a sample would nearly always differ if it were not truncated.
_SAMPLED = (
    SamplingOptions(2, seed=2**63 + 1),
    SamplingOptions(2, top_k=5, seed=1),
    SamplingOptions(2, top_p=0.1, seed=2),
    SamplingOptions(2, min_p=0.5, seed=3),
    SamplingOptions(0.7, top_k=50, top_p=0.9, seed=4),
)
_DEVIATION = 2.0
# A best score that leads by less may lose on a device whose logarithm differs in its last bits.
_NEAR_TIE = 2.0**-7


def top_tokens(check: Comparison, logits: Tensor, _: Sampling, count: int) -> None:
    """More than one token is asked for only by logprobs, which take no noise."""
    sampling = _sampling(SamplingOptions(), *(_SAMPLED if count == 1 else ()))
    inputs = _logits(check, logits, sampling)
    token_ids, scores = check.definition(inputs, sampling, count + 1)
    actual_ids, actual = check.kernel(like(inputs, logits), check.on_device(sampling), count)
    check.expect_close(actual, scores[:, :count], "of the scores", UNROUNDED)
    leads = scores[:, :-1] - scores[:, 1:] > _NEAR_TIE
    is_clear = leads & torch.cat([leads[:, :1], leads[:, :-1]], dim=1)
    check.expect_equal(actual_ids.cpu()[is_clear], token_ids[:, :count][is_clear], "of the tokens")


def log_normalizers(check: Comparison, logits: Tensor) -> None:
    inputs = check.rows_like(logits, deviation=_DEVIATION)
    actual = check.kernel(like(inputs, logits))
    check.expect_close(actual, check.definition(inputs), tolerance=UNROUNDED)


def residual_logits(check: Comparison, logits: Tensor) -> None:
    """The draft lists the best tokens. A threshold of zero accepts, and one near 1 may reject."""
    sampling = _sampling(*_SAMPLED)
    inputs = _logits(check, logits, sampling)
    rows, listed = len(inputs), min(MAX_DRAW_TOKENS, inputs.shape[1])
    token_ids = torch.zeros(rows, MAX_DRAW_TOKENS, dtype=torch.int64)
    token_ids[:, :listed] = inputs.topk(listed).indices.flip(1)
    drawn_from, thresholds = check.normal(*token_ids.shape), torch.full(token_ids.shape, 0.9)
    drawn_from[:, listed:], thresholds[0, 1] = -torch.inf, 0
    draws = Draws(token_ids, drawn_from, torch.full((rows,), min(2, listed)), thresholds)
    actual = check.kernel(like(inputs, logits), check.on_device(sampling), check.on_device(draws))
    expected = check.definition(inputs, sampling, draws).softmax(1)
    for row, probabilities in enumerate(actual.cpu().softmax(1)):
        check.expect_close(probabilities, expected[row, None], f"of row {row}'s probabilities")


def accept(check: Comparison, _: Batch, picks: Tensor) -> None:
    """Checks full binary trees, with picks that reach a leaf and picks that end a path early."""
    nodes = 30
    parents = tuple(node // 2 for node in range(nodes))
    tree = TokenTree(tuple(node % 2 for node in range(nodes)), parents, (1.0,) * nodes)
    segments = [Segment([0], 0, [0], tree, SamplingOptions())] * 4
    inputs = torch.randint(2, (len(segments), 1 + nodes), generator=check.generator)
    inputs[0, 0] = inputs[1, 3:] = 2
    actual = check.kernel(build_batch(segments, check.engine.device), like(inputs.flatten(), picks))
    check.expect_equal(actual, check.definition(build_batch(segments, HOST), inputs.flatten()))


def _sampling(*options: SamplingOptions) -> Sampling:
    segments = [Segment([0], row, [0], TokenTree(), each) for row, each in enumerate(options)]
    return build_batch(segments, HOST).sampling


def _logits(check: Comparison, recorded: Tensor, sampling: Sampling) -> Tensor:
    """The logits are not rounded to 16 bits, since many would then tie."""
    shape = len(sampling.seeds), recorded.shape[1]
    return torch.randn(shape, generator=check.generator) * _DEVIATION
