"""The copies of the base's embedding and lm_head that PEFT saves beside LoRA on them."""

import torch
from torch import Tensor

from draftwire_engine.checkpoint.interface import Checkpoint
from draftwire_engine.checkpoint.weight_files import WeightFile
from draftwire_engine.layers.linear import ModuleSlice
from draftwire_engine.lora.config import MERGE
from draftwire_engine.parallel.shards import Span, locate

_COMPARED_ROWS = 4096
# The trainer may have held the base in another 16-bit type.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 2.0**-8, 2.0**-24


def require_base_table(file: WeightFile, tensor: str, base: Checkpoint, table: ModuleSlice) -> None:
    """A slot has no room for a whole table, so the base's own must be able to stand for it."""
    (vocab, width), _ = locate((table.outputs, table.inputs))
    if (shape := file.headers[tensor].shape) != (vocab, width):
        raise ValueError(f"{tensor} has shape {shape}, and the base's {vocab, width}; {MERGE}")
    for first in range(0, vocab, _COMPARED_ROWS):
        rows = Span(first, min(first + _COMPARED_ROWS, vocab), vocab)
        ours = base.weight(f"{table.module}.weight", (rows, width), torch.float32)
        if not isinstance(ours, Tensor):  # A quantized table differs from every copy.
            return
        theirs = file.read(tensor, (slice(rows.start, rows.stop),)).float()
        if not torch.allclose(theirs, ours, _RELATIVE_ERROR, _ABSOLUTE_ERROR):
            raise ValueError(f"{tensor} differs from the base's; {MERGE}")
