"""The checks of the ops that apply adapters."""

from itertools import pairwise

import torch
from torch import Tensor

from draftwire_engine.batch import NO_SLOT
from draftwire_engine.kernels.lora import Lora
from draftwire_engine.kernels.recording import MatrixSample
from draftwire_engine.kernels.reference.lora import add_lora
from draftwire_target.checks.kernels.comparison import ROWS, Comparison, like, moved

# This is more than one block of the GPU's kernels.
_RANK = 20
_ROW_SLOTS = torch.arange(ROWS) % 3 + NO_SLOT


def lora_linear(
    check: Comparison, x: Tensor, matrix: MatrixSample, lora: Lora, slots: Tensor, is_narrow: bool
) -> None:
    """The rows take turns with the base and two adapters, which add as much as the base gives."""
    inputs, rank = check.rows_like(x), min(_RANK, lora.max_rank)
    base = check.reference.linear(inputs, matrix.weights)
    scale = float(base.std().nan_to_num()) / (lora.inputs * rank) ** 0.5
    own = _two_adapters(check, lora, scale)
    added = add_lora(torch.zeros(ROWS, lora.columns[-1]), inputs, own, _ROW_SLOTS)
    expected, outputs = base + added[:, matrix.outputs], check.on_device(matrix.outputs)
    own = moved(own, check.engine.device)
    for rows in check.tiles():
        arguments = like(inputs[rows], x), matrix.packed, own, like(_ROW_SLOTS[rows], slots)
        actual = check.kernel(*arguments, is_narrow)
        check.expect_close(actual[:, outputs], expected[rows], f"for {len(rows)} rows")


def lora_embed(
    check: Comparison, out: Tensor, token_ids: Tensor, lora: Lora, slots: Tensor
) -> None:
    own, expected = _two_adapters(check, lora, 1), check.rows_like(out)
    actual, ids = like(expected, out), torch.linspace(0, lora.inputs - 1, ROWS).long()
    check.kernel(actual, like(ids, token_ids), check.on_device(own), like(_ROW_SLOTS, slots))
    check.definition(expected, ids, own, _ROW_SLOTS)
    check.expect_close(actual, expected)


def _two_adapters(check: Comparison, shape: Lora, scale: float) -> Lora:
    own = Lora.empty(2, shape.max_rank, shape.inputs, shape.columns, check.reference.new_pages)
    for slot, rank in enumerate((min(_RANK, shape.max_rank), 1)):
        for part, (first, end) in enumerate(pairwise(shape.columns)):
            a, b = check.normal(shape.inputs, rank), check.normal(rank, end - first)
            own.set(slot, part, a, b, scale)
    return own
