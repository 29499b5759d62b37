"""Weights of the form `scale * (code - zero point)`, which several formats share."""

import torch
from torch import Tensor

from draftwire_engine.quantization.scheme import one_of
from draftwire_engine.quantization.stored import MatrixPart, StoredMatrix
from draftwire_engine.quantization.weight import MIN_GROUP, Code, Factor, QuantizedWeight


def integer_code(bits: object) -> Code:
    return Code.UINT4 if one_of("bits", bits, 4, 8) == 4 else Code.UINT8


def middle(code: Code) -> int:
    """Returns the zero point of a symmetric scheme."""
    return 1 << code.bits - 1


def integer_weight(
    part: MatrixPart,
    code: Code,
    codes: Tensor,
    group: int,
    scales: Tensor,
    zero_points: Tensor | None,
    group_of: Tensor | None = None,
) -> QuantizedWeight:
    """`scales` and `zero_points` are [the part's outputs, the whole matrix's groups].

    With act-order, `group_of` has the group of each of the whole matrix's inputs.
    """
    order = None
    if group_of is None:
        columns, size = part.groups(group)
    else:
        order, columns, size = _act_order(part, group_of, group, scales.shape[1])
        codes = codes.index_select(1, order.clamp(min=0))
    scale = Factor(scales.index_select(1, columns.to(scales.device)), size)
    offsets: tuple[Factor, ...] = ()
    if zero_points is not None:
        # The offset is kept as two factors, since their product may not fit the scale's type.
        shifts = zero_points.index_select(1, columns.to(scales.device)).short() - middle(code)
        offsets = Factor(-scale.values, size), Factor(shifts.to(torch.int8), size)
    return QuantizedWeight(code, codes, (scale,), offsets, middle(code), order, bool(offsets))


def read_act_order(matrix: StoredMatrix, name: str, group: int, expected: bool) -> Tensor | None:
    """Reads each input's group. If `expected`, it keeps a plain order too, so experts are alike."""
    if not (matrix.tensors.header(name) or expected):
        return None
    inputs = matrix.inputs.whole
    group_of = matrix.tensors.read(name, (*matrix.expert, inputs), ("int32", "int64"))
    group_of, in_order = group_of.flatten().long(), torch.arange(inputs) // (group or inputs)
    if not torch.equal(group_of.sort().values, in_order):
        raise ValueError(f"{name} does not divide the inputs into groups of {group or inputs}")
    return group_of if group and (expected or not torch.equal(group_of, in_order)) else None


def _act_order(
    part: MatrixPart, group_of: Tensor, group: int, groups: int
) -> tuple[Tensor, Tensor, int]:
    """Returns the inputs sorted by group, each run's group, and the length of a run."""
    own = group_of[part.inputs.start : part.inputs.stop]
    order = own.argsort(stable=True)
    if len(own) == len(group_of):
        return order, torch.arange(groups), group
    # A rank has any number of each group's inputs, so each group is padded to whole runs.
    counts = own.bincount(minlength=groups)
    runs = -(-counts // MIN_GROUP)
    padding = runs * MIN_GROUP - counts
    places = torch.arange(len(own)) + (padding.cumsum(0) - padding)[own[order]]
    padded = torch.full((int(runs.sum()) * MIN_GROUP,), -1).index_copy_(0, places, order)
    return padded, torch.arange(groups).repeat_interleave(runs), MIN_GROUP
