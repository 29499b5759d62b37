"""Weights as int8, in the layout of `struct weight_block` in csrc/quantized.h."""

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 64


def quantized_bytes(outputs: int, inputs: int) -> int:
    return outputs * -(-inputs // BLOCK) * (BLOCK + torch.float32.itemsize)


def quantize(weight: Tensor, panel_columns: int) -> Tensor:
    """[outputs, inputs] -> bytes. Each run of BLOCK inputs of an output has a scale of its own."""
    outputs, inputs = weight.shape
    padded = functional.pad(weight.float(), (0, -inputs % BLOCK, 0, -outputs % panel_columns))
    blocks = padded.reshape(len(padded) // panel_columns, panel_columns, -1, BLOCK)
    scales = blocks.abs().amax(3).clamp_(min=1e-30) / 127  # [panels, columns, blocks]
    values = (blocks / scales[..., None]).round_().to(torch.int8)
    pairs = values.view(torch.int16).permute(0, 2, 3, 1).flatten(2)
    parts = (each.contiguous().view(torch.uint8) for each in (pairs, scales.transpose(1, 2)))
    return torch.cat(list(parts), dim=2).flatten()
