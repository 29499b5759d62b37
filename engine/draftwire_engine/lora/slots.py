"""The device's slots for adapters. Their addresses never change, so graphs and tapes stay valid."""

import hashlib
from collections.abc import Sequence

import torch

from draftwire.errors import StartupError
from draftwire_engine.kernels.interface import Ops
from draftwire_engine.kernels.lora import Lora
from draftwire_engine.layers.tables import Adaptable
from draftwire_engine.lora.adapter import Adapter, ModuleShape, random_adapter, short_name
from draftwire_engine.options import MAX_LORA_RANK, EngineOptions
from draftwire_engine.parallel.shards import length, locate

_PROBE_SHAPE, _PROBE_RANK = ModuleShape(1024, 64), 20


class LoraSlots:
    """Gives each linear layer room for this rank's part of `max_loras` adapters."""

    def __init__(
        self, linears: Sequence[Adaptable], ops: Ops, options: EngineOptions, dtype: torch.dtype
    ) -> None:
        self._linears, self.kernel_digest = linears, _kernel_digest(ops, dtype)
        self.adapters: list[Adapter | None] = [None] * options.max_loras
        self.shapes: dict[str, ModuleShape] = {}
        for linear in linears:
            linear.lora = Lora.empty(*_layout(linear, options), ops.new_pages)
            for source, _ in linear.slices:
                wholes, _ = locate((source.inputs, source.outputs))
                self.shapes[short_name(source.module)] = ModuleShape(*wholes)

    def set(self, slot: int, adapter: Adapter | None) -> None:
        modules = adapter.modules if adapter else {}
        for linear in self._linears:
            assert linear.lora
            linear.lora.ranks[slot] = 0
            for part, (source, _) in enumerate(linear.slices):
                if factors := modules.get(short_name(source.module)):
                    _, (inputs, outputs) = locate((source.inputs, source.outputs))
                    a, b = map(torch.from_numpy, (factors.a[inputs], factors.b[:, outputs]))
                    linear.lora.set(slot, part, a, b[:, source.rows], factors.scale)
        self.adapters[slot] = adapter


def slot_bytes(linears: Sequence[Adaptable], options: EngineOptions) -> int:
    def on_meta(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    return sum(Lora.empty(*_layout(each, options), on_meta).nbytes for each in linears)


def _kernel_digest(ops: Ops, dtype: torch.dtype) -> str:
    """Hashes a result of the LoRA kernels, which the base's numerics id never runs."""
    inputs, outputs = _PROBE_SHAPE
    [(a, b, scale)] = random_adapter({"": _PROBE_SHAPE}, _PROBE_RANK).modules.values()
    lora = Lora.empty(1, _PROBE_RANK, inputs, (0, outputs), ops.new_pages)
    lora.set(0, 0, torch.from_numpy(a), torch.from_numpy(b), scale)
    x = torch.arange(inputs, device=ops.device)[None].remainder(13).float()
    zeros, slots = ops.pack([torch.zeros(outputs, inputs, dtype=dtype)]), lora.bounds[:1]
    return hashlib.sha256(ops.lora_linear(x, zeros, lora, slots).cpu().numpy().data).hexdigest()


def _layout(linear: Adaptable, options: EngineOptions) -> tuple[int, int, int, tuple[int, ...]]:
    if options.max_loras < 1 or not 1 <= options.max_lora_rank <= MAX_LORA_RANK:
        raise StartupError(
            f"--max-loras must be at least 1, and --max-lora-rank from 1 to {MAX_LORA_RANK}"
        )
    bounds = 0, *(columns.stop for _, columns in linear.slices)
    return options.max_loras, options.max_lora_rank, length(linear.slices[0][0].inputs), bounds
