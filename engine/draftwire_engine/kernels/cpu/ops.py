"""The ops on the C kernels: weights as stored, f32 activations, f16 KV."""

import logging
import math
import platform
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import TypeVarTuple

import torch
from torch import Tensor

from draftwire.errors import StartupError
from draftwire_engine.batch import Batch, Draws, Sampling
from draftwire_engine.config import Activation
from draftwire_engine.kernels.cpu import _native
from draftwire_engine.kernels.cpu.arena import Arena
from draftwire_engine.kernels.cpu.packing import PackedMatrix, Packer
from draftwire_engine.kernels.cpu.tape import Buffers, Tape
from draftwire_engine.kernels.cpu.threads import claim_threads
from draftwire_engine.kernels.cpu.tuner import Tiling, fastest_tiling, is_batch_invariant
from draftwire_engine.kernels.interface import AuxLayers, DeltaNet, Experts, Layers, Routing
from draftwire_engine.kernels.lora import Lora
from draftwire_engine.kernels.reference.ops import ReferenceOps
from draftwire_engine.kv_layouts.delta_net import DeltaPages
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, KvCache, KvShape, KvStack, LayerCache
from draftwire_engine.platform.cpu_info import cpu_name
from draftwire_engine.platform.mapping import map_layers
from draftwire_engine.quantization.weight import Weight

logger = logging.getLogger(__name__)

_MAX_HEAD_DIM = 512
# With more rows than this, Python's overhead is negligible, so no tape is recorded.
_MAX_TAPED_ROWS, _MAX_TAPES = 32, 256

_Arguments = TypeVarTuple("_Arguments")


class CpuOps(ReferenceOps):
    """`accept` and `keep_paths` touch little data, so they are inherited from the reference."""

    exact = True
    kv_dtype = torch.float16
    draft_quantization: str | None = "int8"
    tile_rows: tuple[int, ...] = (1, 13)  # `tune` checks every tile height.

    def __init__(self, instruction_set: str = "auto") -> None:
        runnable = _native.instruction_sets()
        names = [name for name, _ in runnable]
        if instruction_set not in ("auto", *names):
            raise StartupError(f"this CPU runs {', '.join(names)}, not {instruction_set}")
        self._isa = 0 if instruction_set == "auto" else names.index(instruction_set)
        name, self._panel_columns = runnable[self._isa]
        self.name = f"cpu-{name}"
        self.numerics = f"{self.name} {platform.machine()}"
        self._arena, self._buffers = Arena(), Buffers()
        self._packer = Packer(self._isa, self._panel_columns, self._arena)
        self._tapes: OrderedDict[Hashable, Tape] = OrderedDict()
        self._recording: Tape | None = None
        self._untuned: list[PackedMatrix] = []
        self._tiling, self._is_tuned = Tiling(), False
        claim_threads()

    @property
    def threads(self) -> int:
        return claim_threads()

    def tune(self) -> None:
        matrices, self._untuned = self._untuned, []
        kinds = {part.format: part for matrix in matrices for part in matrix.parts}.values()
        if not all(is_batch_invariant(self._isa, each, self._panel_columns) for each in kinds):
            logger.warning("TEXT IS NOT EXACT here: the matmul's bits depend on its tile")
            self.exact, self.numerics = False, f"{self.numerics} inexact"
        self._tapes.clear()  # They may hold the addresses of matrices that were replaced.
        if not self._is_tuned:
            key = f"{cpu_name()} {self.threads} {self.numerics}"
            self._tiling, self._is_tuned = fastest_tiling(self._isa, key, matrices), True

    def describe_tuning(self) -> str:
        percent, distance = self._tiling
        return f"matmul tiles at {percent}% of their height, prefetching {distance} bytes ahead"

    def kv_bytes_per_token(self, shape: KvShape) -> int:
        return shape.heads * (shape.head_dim + self._pad(shape.head_dim)) * 2

    def new_kv(self, pages: int, layers: int, shape: KvShape) -> KvStack:
        dim = shape.head_dim
        if dim > _MAX_HEAD_DIM:
            raise StartupError(f"the C kernels take heads of up to {_MAX_HEAD_DIM}, not {dim}")

        def halves(*page_shape: int) -> Tensor:
            return self.new_pages((layers, pages, shape.heads, *page_shape), self.kv_dtype)

        keys = halves(dim, PAGE_TOKENS).transpose(3, 4)
        return KvStack(keys, halves(PAGE_TOKENS, self._pad(dim))[..., :dim])

    def new_pages(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return map_layers(shape[0], math.prod(shape[1:]) * dtype.itemsize).view(dtype).view(*shape)

    def pack(self, weights: Sequence[Weight]) -> PackedMatrix:
        return self.pack_experts(1, lambda _: weights)

    def pack_experts(
        self, count: int, weights_of: Callable[[int], Sequence[Weight]]
    ) -> PackedMatrix:
        self._untuned.append(self._packer.pack(count, weights_of))
        return self._untuned[-1]

    def run_layers(
        self, layers: Layers, batch: Batch, cache: KvCache, aux_layers: AuxLayers
    ) -> list[Tensor]:
        if len(batch.positions) > _MAX_TAPED_ROWS:
            return layers(batch, cache, aux_layers)
        key = layers, cache, aux_layers, Tape.size_of(batch)
        if tape := self._tapes.get(key):
            self._tapes.move_to_end(key)
            return tape.replay(batch)
        tape = self._recording = Tape(batch)
        try:
            # Keeps aliases and drops the originals, so that other tapes can reuse the buffers.
            tape.outputs = [each.detach() for each in layers(tape.batch, cache, aux_layers)]
        finally:
            self._recording = None
        self._tapes[key] = tape
        if len(self._tapes) > _MAX_TAPES:
            self._tapes.popitem(last=False)
        return tape.outputs

    def embed(self, table: PackedMatrix, token_ids: Tensor) -> Tensor:
        rows = token_ids.shape[0]
        out = self._empty(rows, table.inputs)
        self._call(
            _native.embed, self._isa, out.data_ptr(), table.struct, _indices(token_ids), rows
        )
        return out

    def linear(self, x: Tensor, weight: PackedMatrix) -> Tensor:
        out = self._empty(x.shape[0], weight.outputs)
        operands = out.data_ptr(), _floats(x), x.shape[0], weight.inputs, weight.struct
        self._call(_native.linear, self._isa, *operands, self._tiling)
        return out

    def lora_linear(
        self, x: Tensor, weight: PackedMatrix, lora: Lora, slots: Tensor, is_narrow: bool = False
    ) -> Tensor:
        out = self._empty(x.shape[0], weight.outputs)
        operands = out.data_ptr(), _floats(x), x.shape[0], weight.inputs, weight.struct
        adapters = lora.struct, _indices(slots)
        self._call(_native.lora_linear, self._isa, *operands, *adapters, self._tiling)
        return out

    def lora_embed(self, out: Tensor, token_ids: Tensor, lora: Lora, slots: Tensor) -> None:
        self._call(super().lora_embed, out.detach(), token_ids, lora, slots)

    def head_linear(self, x: Tensor, weight: PackedMatrix) -> Tensor:
        out = self._empty(x.shape[0], weight.experts * weight.outputs)
        operands = out.data_ptr(), _floats(x), x.shape[0], weight.experts, weight.inputs
        self._call(_native.head_linear, self._isa, *operands, weight.struct, self._tiling)
        return out

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        (rows, experts), top_k = logits.shape, routing.top_k
        expert_ids, weights = self._empty(rows, top_k, dtype=torch.int64), self._empty(rows, top_k)
        rule = routing.is_sigmoid, routing.renormalizes, routing.groups, routing.top_groups
        struct = experts, top_k, *rule, _floats(routing.gains), _floats(routing.bias)
        tensors = expert_ids.data_ptr(), weights.data_ptr(), _floats(logits)
        self._call(_native.route, self._isa, *tensors, rows, struct)
        return expert_ids, weights

    def run_experts(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, experts: Experts
    ) -> Tensor:
        out, (rows, top_k) = self._empty(*x.shape), expert_ids.shape
        matrices = experts.gate_up.struct, experts.down.struct
        biases = _floats(experts.gate_up_bias), _floats(experts.down_bias)
        struct = experts.first, experts.down.experts, experts.activation, *matrices, *biases
        operands = out.data_ptr(), _floats(x), rows, _indices(expert_ids), _floats(weights), top_k
        self._call(_native.run_experts, self._isa, *operands, struct, self._tiling)
        return out

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float
    ) -> Tensor:
        out = self._empty(*residual.shape)
        rows, width = residual.shape
        self._call(
            _native.add_norm,
            self._isa,
            out.data_ptr(),
            _floats(residual),
            _floats(delta),
            _floats(weight),
            rows,
            width,
            epsilon,
        )
        return out

    def add(self, x: Tensor, addend: Tensor) -> None:
        self._call(Tensor.add_, x.detach(), addend.detach())

    def multiply(self, x: Tensor, factor: Tensor) -> None:
        self._call(Tensor.mul_, x.detach(), factor.detach())

    def multiply_by_sigmoid(self, x: Tensor, gates: Tensor) -> None:
        rows, width = x.shape
        self._call(_native.multiply_by_sigmoid, self._isa, _floats(x), _floats(gates), rows, width)

    def copy(self, x: Tensor) -> Tensor:
        out = self._empty(*x.shape)
        self._call(Tensor.copy_, out.detach(), x.detach())
        return out

    def norm_heads(self, x: Tensor, weights: Tensor, epsilon: float, start: int = 0) -> None:
        (rows, width), (heads, dim) = x.shape, weights.shape
        tensors = _floats(x) + start * x.itemsize, _floats(weights)
        self._call(_native.norm_heads, self._isa, *tensors, rows, width, heads, dim, epsilon)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        (rows, width), tensors = x.shape, (_floats(x), _floats(weight), _floats(bias))
        self._call(_native.layer_norm, self._isa, *tensors, rows, width, epsilon)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        rows, vocab = logits.shape
        self._call(_native.soft_cap, self._isa, _floats(logits), rows, vocab, cap)

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        rows, width = gate_up.shape[0], activation.outputs(gate_up.shape[1])
        out = self._empty(rows, width)
        tensors = out.data_ptr(), _floats(gate_up)
        self._call(_native.gated, self._isa, *tensors, rows, width, activation)
        return out

    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor, batch: Batch, cache: LayerCache
    ) -> Tensor:
        rows, width = qkv.shape
        _, kv_heads, _, head_dim = cache.keys.shape
        heads = width // head_dim - 2 * kv_heads
        out = self._empty(rows, heads, head_dim)
        structs = _batch_struct(batch), _cache_struct(cache)
        self._call(
            _native.rotate_and_store,
            self._isa,
            out.data_ptr(),
            _floats(qkv),
            heads,
            _floats(rotary),
            rotary.shape[1],
            *structs,
        )
        return out

    def rotate_and_store_latent(
        self,
        kv: Tensor,
        absorbed: Tensor,
        rope: Tensor,
        rotary: Tensor,
        batch: Batch,
        cache: LayerCache,
    ) -> Tensor:
        (rows, width), heads = kv.shape, rope.shape[1] // rotary.shape[1]
        out = self._empty(rows, heads, width)
        tensors = out.data_ptr(), _floats(kv), _floats(absorbed), _floats(rope), _floats(rotary)
        structs = _batch_struct(batch), _cache_struct(cache)
        self._call(_native.rotate_and_store_latent, self._isa, tensors, heads, *structs)
        return out

    def attend(
        self,
        queries: Tensor,
        batch: Batch,
        cache: LayerCache,
        window: int = 0,
        *,
        sinks: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        rows, heads, head_dim = queries.shape
        out = self._empty(rows, heads * cache.values.shape[3])
        structs = _batch_struct(batch), _cache_struct(cache)
        softmax = window, 0 if sinks is None else _floats(sinks), scale or head_dim**-0.5
        self._call(
            _native.attend, self._isa, out.data_ptr(), _floats(queries), heads, *structs, softmax
        )
        return out

    def select_tokens(
        self, queries: Tensor, weights: Tensor, batch: Batch, cache: LayerCache, top_k: int
    ) -> Tensor:
        rows, heads = weights.shape
        slots = self._empty(rows, top_k, dtype=torch.int32)
        operands = slots.data_ptr(), top_k, _floats(queries), _floats(weights), heads
        structs = _batch_struct(batch), _cache_struct(cache)
        self._call(_native.select_tokens, self._isa, *operands, *structs)
        return slots

    def attend_selected(
        self, queries: Tensor, slots: Tensor, cache: LayerCache, scale: float
    ) -> Tensor:
        (rows, heads, _), top_k = queries.shape, slots.shape[1]
        out = self._empty(rows, heads * cache.values.shape[3])
        operands = (
            out.data_ptr(),
            _floats(queries),
            rows,
            heads,
            _address(slots, torch.int32),
            top_k,
        )
        self._call(_native.attend_selected, self._isa, *operands, _cache_struct(cache), scale)
        return out

    def run_delta_net(
        self, projected: Tensor, net: DeltaNet, batch: Batch, cache: DeltaPages
    ) -> Tensor:
        out = self._empty(projected.shape[0], cache.shape.value_width)
        shared = net.convolution, net.decay_rates, net.step_biases
        weights = map(_floats, (*shared, net.norm, net.convolution_bias, net.skips))
        self._call(
            _native.run_delta_net,
            self._isa,
            out.data_ptr(),
            _floats(projected),
            (*weights, cache.shape.taps, net.epsilon),
            _batch_struct(batch),
            _delta_struct(cache),
        )
        return out

    def _fold_page(self, stack: DeltaPages, full: int, following: int) -> None:
        layers, pages = stack.states.shape[:2]
        _native.fold_page(self._isa, _delta_struct(stack), layers, pages, full, following)

    def top_tokens(self, logits: Tensor, sampling: Sampling, count: int) -> tuple[Tensor, Tensor]:
        rows, vocab = logits.shape
        token_ids, scores = torch.empty(rows, count, dtype=torch.int64), torch.empty(rows, count)
        options = _sampling_struct(sampling)
        _native.top_tokens(
            token_ids.data_ptr(), scores.data_ptr(), count, _floats(logits), rows, vocab, options
        )
        return token_ids, scores

    def log_normalizers(self, logits: Tensor) -> Tensor:
        out = torch.empty(logits.shape[0])
        _native.log_normalizers(out.data_ptr(), _floats(logits), *logits.shape)
        return out

    def residual_logits(self, logits: Tensor, sampling: Sampling, draws: Draws) -> Tensor:
        rows, vocab = logits.shape
        out = torch.empty_like(logits)
        drawn = (
            _indices(draws.token_ids),
            _floats(draws.logits),
            _indices(draws.children),
            _floats(draws.thresholds),
        )
        options = _sampling_struct(sampling)
        _native.residual_logits(out.data_ptr(), _floats(logits), rows, vocab, options, drawn)
        return out

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._recording:
            return self._buffers.take(shape, dtype)
        return torch.empty(shape, dtype=dtype)

    def _call(self, kernel: Callable[[*_Arguments], object], *arguments: *_Arguments) -> None:
        kernel(*arguments)
        if self._recording:
            self._recording.calls.append((kernel, arguments))

    def _pad(self, columns: int) -> int:
        return -(-columns // self._panel_columns) * self._panel_columns


def _address(tensor: Tensor, dtype: torch.dtype) -> int:
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"the C kernels need a contiguous {dtype} tensor here")
    return tensor.data_ptr()


def _floats(tensor: Tensor | None) -> int:
    return 0 if tensor is None else _address(tensor, torch.float32)


def _indices(tensor: Tensor) -> int:
    return _address(tensor, torch.int64)


@lru_cache(maxsize=2)  # Every layer of a pass asks for the same batch, in one of two groups.
def _batch_struct(batch: Batch) -> tuple[int, ...]:
    by_row = batch.positions, batch.slots, batch.tree_starts, batch.ancestors, batch.page_starts
    by_segment = batch.row_starts, batch.row_counts
    addresses = map(_indices, (*by_row, *by_segment, batch.pages))
    return len(batch.positions), len(batch.row_starts), *addresses


def _sampling_struct(sampling: Sampling) -> tuple[int, ...]:
    return (
        _address(sampling.temperatures, torch.float64),
        _indices(sampling.top_ks),
        _address(sampling.top_ps, torch.float64),
        _address(sampling.gaps, torch.float64),
        _indices(sampling.seeds),
        _indices(sampling.positions),
    )


def _delta_struct(cache: DeltaPages) -> tuple[int, ...]:
    shape, addresses = cache.shape, (each.data_ptr() for each in cache.tensors)
    return *addresses, shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim


def _cache_struct(cache: LayerCache) -> tuple[int, ...]:
    _, kv_heads, _, head_dim = cache.keys.shape
    return (
        cache.keys.data_ptr(),
        cache.values.data_ptr(),
        kv_heads,
        head_dim,
        cache.values.shape[3],
        cache.values.stride(2),
    )
