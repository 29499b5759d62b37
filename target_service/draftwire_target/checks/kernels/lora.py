"""The check of a linear layer with adapters."""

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


def lora_linear(
    check: Comparison, x: Tensor, matrix: MatrixSample, lora: Lora, slots: Tensor, is_narrow: bool
) -> None:
    """The rows take turns with the base and two adapters, which add as much as the base gives."""
    inputs, rank = check.rows_like(x), min(_RANK, lora.max_rank)
    base = check.reference.linear(inputs, matrix.weights)
    scale = float(base.std().nan_to_num()) / (lora.inputs * rank) ** 0.5
    own = Lora.empty(2, lora.max_rank, lora.inputs, lora.columns, check.reference.new_pages)
    for slot, own_rank in enumerate((rank, 1)):
        for part, (first, end) in enumerate(pairwise(lora.columns)):
            a, b = check.normal(lora.inputs, own_rank), check.normal(own_rank, end - first)
            own.set(slot, part, a, b, scale)
    row_slots = torch.arange(ROWS) % 3 + NO_SLOT
    added = add_lora(torch.zeros(ROWS, lora.columns[-1]), inputs, own, row_slots)
    expected, outputs = base + added[:, matrix.outputs], check.on_device(matrix.outputs)
    own = moved(own, check.engine.device)
    for rows in check.tiles():
        arguments = like(inputs[rows], x), matrix.packed, own, like(row_slots[rows], slots)
        actual = check.kernel(*arguments, is_narrow)
        check.expect_close(actual[:, outputs], expected[rows], f"for {len(rows)} rows")
