"""Reads a part of a stored tensor. Nothing is mapped, so no page of a file stays resident."""

import math
from dataclasses import replace

import numpy as np
import torch
import xxhash
from torch import Tensor

from draftwire_engine.checkpoint.gguf import blocks
from draftwire_engine.checkpoint.gguf.fields import Bytes
from draftwire_engine.checkpoint.gguf.files import GgufFiles
from draftwire_engine.checkpoint.gguf.header import StoredTensor
from draftwire_engine.platform.mapping import map_zeros
from draftwire_engine.quantization.weight import MIN_GROUP, Factor, QuantizedWeight, Weight

# This much is decoded at a time, so that the work stays in the CPU's cache.
_CHUNK_BYTES = 1 << 18


class TensorReader:
    def __init__(self, files: GgufFiles) -> None:
        self._files = files
        self.digest = xxhash.xxh3_128()

    def read(self, stored: StoredTensor, rows: Tensor) -> Weight:
        """Reads these indices of the first dimension, and flattens the other dimensions."""
        first = int(rows.min())
        stored = stored.narrow(first, int(rows.max()) + 1 - first)
        count, inputs = stored.shape[0], math.prod(stored.shape[1:])
        self.digest.update(stored.type.name.encode())
        with self._files.fetch(stored.file).open("rb") as file:
            file.seek(stored.offset)

            def decode_next(length: int) -> Weight:
                data = np.empty((length, stored.row_bytes), np.uint8)
                if file.readinto(data.data) < data.nbytes:
                    raise ValueError(f"{stored.file} is cut off")
                self.digest.update(data.data)
                return blocks.decode(stored.type, data)

            step = max(_CHUNK_BYTES // stored.row_bytes, 1)
            if stored.type in blocks.FLOATS or count <= step:
                weight = decode_next(count)
            else:
                weight = blocks.empty(stored.type, count, inputs, "cpu")
                # On the heap, a model's freed codes would leave hundreds of megabytes resident.
                weight = replace(weight, codes=map_zeros(count * inputs).view(count, inputs))
                for start in range(0, count, step):
                    chunk = decode_next(min(step, count - start))
                    for goal, part in zip(_arrays(weight), _arrays(chunk), strict=True):
                        goal[start : start + step] = part
        is_in_order = torch.equal(rows, torch.arange(first, first + count))
        return weight if is_in_order else weight[rows - first]


def _arrays(weight: Weight) -> list[Bytes]:
    """Returns numpy views, whose small copies wake no thread pool."""
    assert isinstance(weight, QuantizedWeight)
    factors = (each.values for each in weight.scales + weight.offsets)
    return [each.view(torch.uint8).numpy() for each in (weight.codes, *factors)]


def select_inputs(weight: Weight, inputs: Tensor) -> Weight:
    """Selects columns. A group that they cut becomes smaller ones with the same factor."""
    if isinstance(weight, Tensor):
        return weight[:, inputs]
    order = None
    if not _are_whole_groups(inputs, MIN_GROUP):
        # Keeps the whole of each smallest group, and feeds zeros to the columns not asked for.
        order = torch.full((weight.codes.shape[1],), -1)
        order[inputs] = torch.arange(len(inputs))
        kept = (order.view(-1, MIN_GROUP) >= 0).any(1).repeat_interleave(MIN_GROUP)
        inputs, order = kept.nonzero().flatten(), order[kept]

    def regrouped(factor: Factor) -> Factor:
        group = factor.group
        while not _are_whole_groups(inputs, group):
            group //= 2
        return Factor(factor.values[:, inputs[::group] // factor.group], group)

    return replace(
        weight,
        codes=weight.codes[:, inputs],
        scales=tuple(map(regrouped, weight.scales)),
        offsets=tuple(map(regrouped, weight.offsets)),
        order=order,
    )


def _are_whole_groups(inputs: Tensor, group: int) -> bool:
    starts = inputs[::group] // group * group
    return torch.equal(inputs, (starts[:, None] + torch.arange(group)).flatten())
