"""The ops on Triton: weights, KV and matmul inputs in 16 bits; residuals and sums in f32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from torch.nn import functional

from draftwire.errors import StartupError
from draftwire_engine.batch import Batch
from draftwire_engine.config import Activation
from draftwire_engine.kernels.interface import AuxLayers, Experts, Layers, Routing
from draftwire_engine.kernels.lora import Lora
from draftwire_engine.kernels.triton import (
    acceptance,
    attention,
    delta,
    grouping,
    indexer,
    latent,
    packing,
    quantized,
    rejection,
    routing,
    rowwise,
    sampling,
    sparse_attention,
    tiles,
    trees,
)
from draftwire_engine.kernels.triton.grouping import Groups
from draftwire_engine.kernels.triton.lora import add_lora, add_lora_rows
from draftwire_engine.kernels.triton.matmul import Epilogue, new_arrivals
from draftwire_engine.kernels.triton.packing import Packed, PackedWeight, Part
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, KvCache, KvShape, KvStack
from draftwire_engine.quantization.weight import Weight


@dataclass(frozen=True)
class TwoTerms:
    """An f32 matrix for tensor cores: its rows in 16 bits, and then what that rounding lost."""

    rows: Tensor


class TritonOps:
    draft_quantization: str | None = None
    cheap_rows = 128
    default_pass_rows = 2048
    threads = 1

    norm_heads = staticmethod(rowwise.norm_heads)
    soft_cap = staticmethod(rowwise.soft_cap)
    multiply_by_sigmoid = staticmethod(rowwise.multiply_by_sigmoid)
    route = staticmethod(routing.route)
    rotate_and_store = staticmethod(rowwise.rotate_and_store)
    rotate_and_store_latent = staticmethod(latent.rotate_and_store_latent)
    attend = staticmethod(attention.attend)
    layer_norm = staticmethod(indexer.layer_norm)
    select_tokens = staticmethod(indexer.select_tokens)
    attend_selected = staticmethod(sparse_attention.attend_selected)
    run_delta_net = staticmethod(delta.run_delta_net)
    top_tokens = staticmethod(sampling.top_tokens)
    log_normalizers = staticmethod(sampling.log_normalizers)
    residual_logits = staticmethod(rejection.residual_logits)
    add_children = staticmethod(trees.add_children)
    best_candidates = staticmethod(trees.best_candidates)
    below_roots = staticmethod(trees.below_roots)
    accept = staticmethod(acceptance.accept)
    keep_paths = staticmethod(acceptance.keep_paths)
    keep_delta_paths = staticmethod(delta.keep_delta_paths)

    def __init__(self, device: torch.device, dtype: torch.dtype, *, exact: bool) -> None:
        self.device = device
        self._dtype = self.kv_dtype = dtype
        if dtype not in (torch.bfloat16, torch.float16):
            raise StartupError("the Triton kernels take 16-bit weights: pass --dtype bfloat16")
        self.exact = exact and tiles.is_batch_invariant(device, dtype)
        if device.type == "cuda":
            chip = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        else:
            chip = "interpreter"
        # One row reaches the tree attention kernels, and 65 rows the prefill kernel.
        self.tile_rows = tiles.TILE_ROWS
        self.name = f"triton-{chip}"
        self.numerics = f"{self.name} {triton.__version__} exact={self.exact}"
        self._matmul = tiles.TunedMatmul(device, dtype, self.numerics)
        self._arrivals = new_arrivals(device)

    def tune(self) -> None:
        """Each matmul is timed at its first use, when its epilogue is known."""

    def describe_tuning(self) -> str:
        return self._matmul.describe()

    def kv_bytes_per_token(self, shape: KvShape) -> int:
        return 2 * shape.heads * shape.head_dim * self._dtype.itemsize

    def new_kv(self, pages: int, layers: int, shape: KvShape) -> KvStack:
        size = (2, layers, pages, shape.heads, PAGE_TOKENS, shape.head_dim)
        return KvStack(*torch.zeros(size, dtype=self._dtype, device=self.device))

    def new_pages(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def pack(self, weights: Sequence[Weight]) -> Packed | TwoTerms:
        floats = [w for w in weights if isinstance(w, Tensor) and w.dtype == torch.float32]
        if len(floats) < len(weights):
            return packing.pack(weights, self.device, self._dtype)
        whole = torch.cat(floats).to(self.device)
        rounded = whole.to(self._dtype)
        return TwoTerms(torch.cat([rounded, (whole - rounded).to(self._dtype)]))

    def pack_experts(self, count: int, weights_of: Callable[[int], Sequence[Weight]]) -> Packed:
        return packing.pack_experts(count, weights_of, self.device, self._dtype)

    def run_layers(
        self, layers: Layers, batch: Batch, cache: KvCache, aux_layers: AuxLayers
    ) -> list[Tensor]:
        return layers(batch, cache, aux_layers)

    def embed(self, table: Part | TwoTerms, token_ids: Tensor) -> Tensor:
        if isinstance(table, TwoTerms):
            rounded, lost = (self.embed(each, token_ids) for each in table.rows.chunk(2))
            return rounded + lost
        if isinstance(table, PackedWeight):
            return quantized.embed(table, token_ids)
        return table.index_select(0, token_ids).float()

    def linear(self, x: Tensor, weight: Packed | TwoTerms) -> Tensor:
        return self._multiply(x, weight, Epilogue())

    def narrow_linear(self, x: Tensor, weight: Packed) -> Tensor:
        return self._multiply(x, weight, Epilogue(self._dtype))

    def gated_linear(self, x: Tensor, weight: Packed, activation: Activation) -> Tensor:
        return self._multiply(x, weight, Epilogue(self._dtype, activation))

    def lora_linear(
        self, x: Tensor, weight: Packed, lora: Lora, slots: Tensor, is_narrow: bool = False
    ) -> Tensor:
        x, dtype = x.to(self._dtype).contiguous(), self._dtype if is_narrow else torch.float32
        return add_lora(self.linear(x, weight), x, lora, slots, dtype)

    def lora_embed(self, out: Tensor, token_ids: Tensor, lora: Lora, slots: Tensor) -> None:
        add_lora_rows(out, token_ids, lora, slots)

    def head_linear(self, x: Tensor, weight: Packed) -> Tensor:
        rows, heads = len(x), packing.parts_of(weight)[0].shape[0]
        groups = Groups(rows, top_k=heads, first=0, experts=heads)
        out = self._multiply(x.reshape(rows * heads, -1), weight, Epilogue(self._dtype), groups)
        return out.view(rows, -1)

    def route_linear(
        self, x: Tensor, weight: Packed | TwoTerms, bias: Tensor | None, rule: Routing
    ) -> tuple[Tensor, Tensor]:
        matrix = weight.rows if isinstance(weight, TwoTerms) else weight
        if isinstance(matrix, Tensor):
            x = x.to(self._dtype).contiguous()
            return routing.route_linear(x, matrix, bias, rule, self._arrivals)
        logits = self.linear(x, weight)
        return self.route(logits if bias is None else logits + bias, rule)

    def run_experts(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, experts: Experts
    ) -> Tensor:
        groups = grouping.group(
            expert_ids, experts.first, packing.parts_of(experts.down)[0].shape[0]
        )
        gated = Epilogue(self._dtype, experts.activation)
        inner = self._multiply(x, experts.gate_up, gated, groups, experts.gate_up_bias)
        results = self._multiply(inner, experts.down, Epilogue(), groups, experts.down_bias)
        return grouping.weighted_sum(results, weights, groups)

    def _multiply(
        self,
        x: Tensor,
        weight: Packed | TwoTerms,
        epilogue: Epilogue,
        groups: Groups | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        x = x.to(self._dtype).contiguous()
        dtype = epilogue.dtype if epilogue.activation is None else torch.float32
        if isinstance(weight, TwoTerms):
            out = self._matmul(x, weight.rows, Epilogue(dtype, adds_halves=True))
        elif isinstance(weight, tuple):
            widths = [part.shape[-2] for part in weight]
            rows = len(x) if groups is None else groups.rows * groups.top_k
            out = x.new_empty((rows, sum(widths)), dtype=dtype)
            biases = [None] * len(widths) if bias is None else bias.split(widths, dim=1)
            for part, own_bias, own in zip(weight, biases, out.split(widths, dim=1), strict=True):
                self._matmul(x, part, Epilogue(dtype), groups, own_bias, own)
        # torch's `linear` reads neither packed weights nor groups, and returns its inputs' type.
        elif (
            self.exact
            or groups is not None
            or isinstance(weight, PackedWeight)
            or epilogue.dtype != self._dtype
        ):
            return self._matmul(x, weight, epilogue, groups, bias)
        else:
            out = functional.linear(x, weight)
        return out if epilogue.activation is None else self.gated(out, epilogue.activation)

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float
    ) -> Tensor:
        return rowwise.add_norm(residual, delta, weight, epsilon, self._dtype)

    def add(self, x: Tensor, addend: Tensor) -> None:
        x += addend

    def multiply(self, x: Tensor, factor: Tensor) -> None:
        x *= factor

    def copy(self, x: Tensor) -> Tensor:
        return x.clone()

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return rowwise.gated(gate_up, activation, self._dtype)


def require_interpreter(dtype: torch.dtype) -> None:
    if not triton.knobs.runtime.interpret:
        raise StartupError("without a GPU the Triton kernels need TRITON_INTERPRET=1")
    if dtype != torch.float16:
        raise StartupError("Triton's interpreter cannot multiply bfloat16: pass --dtype float16")
