"""Checks of a layer's ops that touch no cache."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftwire_engine.config import Activation
from draftwire_engine.kernels.interface import Experts, Routing
from draftwire_engine.kernels.recording import ExpertsSample, MatrixSample
from draftwire_target.checks.kernels.comparison import (
    HOST,
    ROWS,
    UNROUNDED,
    Comparison,
    like,
    moved,
    representable,
)

# Inputs of this deviation reach the activations' clamps and tails.
_WIDE = 3.0
_ROUTED_ROWS = 16
# A choice of experts that this much noise in the logits can change is a near-tie.
_TIE_NOISE = 2.0**-9


def embed(check: Comparison, table: MatrixSample, token_ids: Tensor) -> None:
    rows = torch.linspace(0, len(table.outputs) - 1, ROWS).long()
    actual = check.kernel(table.packed, like(table.outputs[rows], token_ids))
    check.expect_close(actual, check.definition(table.weights, rows))


def linear(check: Comparison, x: Tensor, matrix: MatrixSample, *activation: Activation) -> None:
    inputs = check.rows_like(x)
    expected = check.definition(inputs, matrix.weights, *activation)
    outputs = check.on_device(matrix.outputs[: expected.shape[1]])
    for rows in check.tiles():
        actual = check.kernel(like(inputs[rows], x), matrix.packed, *activation)
        check.expect_close(actual[:, outputs], expected[rows], f"for {len(rows)} rows")


def head_linear(check: Comparison, x: Tensor, matrices: ExpertsSample) -> None:
    inputs, heads = check.rows_like(x), list(matrices.weights)

    def of_sampled_heads(values: Tensor) -> Tensor:
        return values.reshape(len(values), matrices.count, -1)[:, heads].flatten(1)

    expected = check.definition(of_sampled_heads(inputs), list(matrices.weights.values()))
    for rows in check.tiles():
        actual = check.kernel(like(inputs[rows], x), matrices.packed)
        check.expect_close(of_sampled_heads(actual), expected[rows], f"for {len(rows)} rows")


def rowwise(check: Comparison, *arguments: Any) -> None:
    """Compares an op whose two-dimensional arguments are all activations."""
    places = [i for i, each in enumerate(arguments) if isinstance(each, Tensor) and each.ndim == 2]
    _compare_rowwise(check, arguments, places, _WIDE)


def norm_heads(check: Comparison, *arguments: Any, **keywords: Any) -> None:
    _compare_rowwise(check, arguments, [0], _WIDE, **keywords)


def layer_norm(check: Comparison, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
    """The rows are far from centred, so that their mean matters."""
    inputs = representable(check.rows_like(x) + _WIDE)
    actual = like(inputs, x)
    check.kernel(actual, weight, bias, epsilon)
    check.definition(inputs, weight.cpu(), bias.cpu(), epsilon)
    check.expect_close(actual, inputs)


def soft_cap(check: Comparison, logits: Tensor, cap: float) -> None:
    _compare_rowwise(check, (logits, cap), [0], cap)


def _compare_rowwise(
    check: Comparison,
    arguments: tuple[Any, ...],
    activations: list[int],
    deviation: float,
    **keywords: Any,
) -> None:
    """Compares the result if there is one, and the activations, which may change in place."""
    ours, theirs = list(arguments), [moved(each, HOST) for each in arguments]
    for place in activations:
        theirs[place] = check.rows_like(arguments[place], deviation=deviation)
        ours[place] = like(theirs[place], arguments[place])
    actual, expected = check.kernel(*ours, **keywords), check.definition(*theirs, **keywords)
    if expected is not None:
        check.expect_close(actual, expected)
    for place in activations:
        check.expect_close(ours[place], theirs[place], f"of argument {place}")


def route_linear(
    check: Comparison, x: Tensor, matrix: MatrixSample, bias: Tensor | None, routing: Routing
) -> None:
    """A sample may lack some experts, so the logits come from `linear`, once that has passed."""
    linear(Comparison(check.engine, "linear"), x, matrix)
    inputs, on_host = like(check.rows_like(x, _ROUTED_ROWS), x), moved(routing, HOST)
    logits = check.ops.linear(inputs, matrix.packed).cpu() + (0 if bias is None else bias.cpu())
    expert_ids, weights = check.reference.route(logits, on_host)
    noise = check.normal(*logits.shape) * _TIE_NOISE
    above, below = (check.reference.route(logits + each, on_host)[0] for each in (noise, -noise))
    is_clear = ((above == expert_ids) & (below == expert_ids)).all(1)
    actual_ids, actual_weights = map(Tensor.cpu, check.kernel(inputs, matrix.packed, bias, routing))
    if is_clear.any():
        check.expect_equal(actual_ids[is_clear], expert_ids[is_clear], "of the experts' ids")
        check.expect_close(actual_weights[is_clear], weights[is_clear], "of the weights", UNROUNDED)


def run_experts(
    check: Comparison, x: Tensor, expert_ids: Tensor, weights: Tensor, experts: Experts
) -> None:
    """Rows go to all experts and to another rank's, but only the sampled ones have any weight."""
    gate_up, down, top_k = experts.gate_up, experts.down, expert_ids.shape[1]
    sampled = torch.tensor(list(down.weights))
    scores = torch.rand(ROWS, max(down.count, top_k) + 1, generator=check.generator)
    scores[:, sampled] += 1
    chosen = torch.stack([each.roll(row) for row, each in enumerate(scores.topk(top_k).indices)])
    is_sampled, chosen = torch.isin(chosen, sampled), chosen + experts.first
    inputs = check.rows_like(x)
    shares = (0.5 + torch.rand(chosen.shape, generator=check.generator)) * is_sampled

    on_host = replace(
        moved(replace(experts, gate_up=None, down=None), HOST),
        gate_up=[gate_up.weights.get(each) for each in range(down.count)],
        down=[down.weights.get(each) for each in range(down.count)],
    )
    expected = check.definition(inputs, chosen.where(is_sampled, -1), shares, on_host)
    packed = replace(experts, gate_up=gate_up.packed, down=down.packed)
    for rows in check.tiles():
        routed = like(chosen[rows], expert_ids), like(shares[rows], weights)
        actual = check.kernel(like(inputs[rows], x), *routed, packed)
        check.expect_close(actual, expected[rows], f"for {len(rows)} rows")
