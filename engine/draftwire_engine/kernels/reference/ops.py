"""Every op in plain torch: the definition that the kernels are tested against.

`--kernels reference` serves on them. torch picks its order of summation by shape, so a row's last
bits depend on its batch, which means that these ops are not batch-invariant.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from draftwire.tree import nodes_in
from draftwire_engine.batch import NO_SLOT, NOT_FORCED, Batch, Draws, Sampling
from draftwire_engine.config import Activation
from draftwire_engine.kernels.interface import AuxLayers, DeltaNet, Experts, Layers, Matrix, Routing
from draftwire_engine.kernels.lora import Lora
from draftwire_engine.kernels.reference import delta as reference_delta
from draftwire_engine.kernels.reference import experts as reference_experts
from draftwire_engine.kernels.reference import rejection, sparse_attention
from draftwire_engine.kernels.reference import trees as reference_trees
from draftwire_engine.kernels.reference.lora import add_lora, add_lora_rows
from draftwire_engine.kernels.reference.rowwise import nan_unless_finite, rms_norm, sigmoid
from draftwire_engine.kernels.reference.sampling import noisy_scores
from draftwire_engine.kv_layouts.delta_net import DeltaPages
from draftwire_engine.kv_layouts.pages import (
    PAGE_TOKENS,
    KvCache,
    KvShape,
    KvStack,
    LayerCache,
    pages_for,
)
from draftwire_engine.quantization.weight import QuantizedWeight, Weight

# This many outputs are converted to f32 at a time, so that they stay in the CPU's cache.
_PIECE = 512


class ReferenceOps:
    name = "reference"
    numerics = f"reference torch-{torch.__version__}"
    exact = False
    kv_dtype = torch.float32
    draft_quantization: str | None = None
    cheap_rows = 6
    default_pass_rows = 144
    tile_rows: tuple[int, ...] = (1,)
    device = torch.device("cpu")

    add_children = staticmethod(reference_trees.add_children)
    best_candidates = staticmethod(reference_trees.best_candidates)
    below_roots = staticmethod(reference_trees.below_roots)

    @property
    def threads(self) -> int:
        return torch.get_num_threads()

    def tune(self) -> None:
        """There is nothing to tune."""

    def describe_tuning(self) -> str:
        return ""

    def kv_bytes_per_token(self, shape: KvShape) -> int:
        return 2 * shape.heads * shape.head_dim * torch.float32.itemsize

    def new_kv(self, pages: int, layers: int, shape: KvShape) -> KvStack:
        return KvStack(*torch.empty(2, layers, pages, shape.heads, PAGE_TOKENS, shape.head_dim))

    def new_pages(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype)

    def pack(self, weights: Sequence[Weight]) -> Matrix:
        # A tensor is copied, since it may be a view of a mapped file.
        return [each if isinstance(each, QuantizedWeight) else each.clone() for each in weights]

    def pack_experts(self, count: int, weights_of: Callable[[int], Sequence[Weight]]) -> Matrix:
        return [self.pack(weights_of(expert)) for expert in range(count)]

    def run_layers(
        self, layers: Layers, batch: Batch, cache: KvCache, aux_layers: AuxLayers
    ) -> list[Tensor]:
        return layers(batch, cache, aux_layers)

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor:
        (weight,) = table
        rows: Tensor = weight[token_ids].float()
        return rows

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        pieces = (part[i : i + _PIECE] for part in weight for i in range(0, len(part), _PIECE))
        return torch.cat([x @ piece.float().T for piece in pieces], dim=1)

    def narrow_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return self.linear(x, weight)

    def lora_linear(
        self, x: Tensor, weight: Matrix, lora: Lora, slots: Tensor, is_narrow: bool = False
    ) -> Tensor:
        return add_lora(self.linear(x, weight), x, lora, slots)

    def lora_embed(self, out: Tensor, token_ids: Tensor, lora: Lora, slots: Tensor) -> None:
        add_lora_rows(out, token_ids, lora, slots)

    def head_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return torch.cat([*map(self.linear, x.chunk(len(weight), dim=1), weight)], dim=1)

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float
    ) -> Tensor:
        if delta is not None:
            residual += delta
        return rms_norm(residual, weight, epsilon)

    def add(self, x: Tensor, addend: Tensor) -> None:
        x += addend

    def multiply(self, x: Tensor, factor: Tensor) -> None:
        x *= factor

    def multiply_by_sigmoid(self, x: Tensor, gates: Tensor) -> None:
        x *= sigmoid(gates)

    def copy(self, x: Tensor) -> Tensor:
        return x.clone()

    def norm_heads(self, x: Tensor, weights: Tensor, epsilon: float, start: int = 0) -> None:
        heads = x[:, start : start + weights.numel()].unflatten(1, weights.shape)
        heads.copy_(rms_norm(heads, weights, epsilon))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        x.copy_(rms_norm(x - x.mean(1, keepdim=True), weight, epsilon) + bias)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.copy_(nan_unless_finite((logits / cap).tanh() * cap, logits))

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        if activation is Activation.RELU2:
            return gate_up.relu() * gate_up  # This makes NaN of -inf.
        gate, up = gate_up.chunk(2, dim=1)
        if activation is Activation.GELU:
            return functional.gelu(gate, approximate="tanh") * up
        if activation is Activation.SWIGLU_OAI:
            gate = nan_unless_finite(gate.clamp(max=7), gate + up)
            return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
        return functional.silu(gate) * up

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        return self.gated(self.linear(x, weight), activation)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return reference_experts.route(logits, routing)

    def route_linear(
        self, x: Tensor, weight: Matrix, bias: Tensor | None, rule: Routing
    ) -> tuple[Tensor, Tensor]:
        logits = self.linear(x, weight)
        if bias is not None:
            self.add(logits, bias)
        return self.route(logits, rule)

    def run_experts(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, experts: Experts
    ) -> Tensor:
        outputs = x.new_zeros(*expert_ids.shape, x.shape[1])
        for index, (gate_up, down) in enumerate(zip(experts.gate_up, experts.down, strict=True)):
            rows, places = (expert_ids == experts.first + index).nonzero(as_tuple=True)
            if not len(rows):
                continue
            inner = self.linear(x[rows], gate_up)
            if experts.gate_up_bias is not None:
                inner += experts.gate_up_bias[index]
            outputs[rows, places] = self.linear(self.gated(inner, experts.activation), down)
            if experts.down_bias is not None:
                outputs[rows, places] += experts.down_bias[index]
        return (outputs * weights[:, :, None]).sum(1)

    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor, batch: Batch, cache: LayerCache
    ) -> Tensor:
        _, kv_heads, _, head_dim = cache.keys.shape
        heads = qkv.reshape(len(qkv), -1, head_dim)
        rotated = _rotate(heads[:, :-kv_heads], rotary[batch.positions])
        live = batch.slots != NO_SLOT
        page, offset = batch.slots[live] // PAGE_TOKENS, batch.slots[live] % PAGE_TOKENS
        queries, keys, values = rotated[:, :-kv_heads], rotated[:, -kv_heads:], heads[:, -kv_heads:]
        cache.keys[page, :, offset] = _storable(keys, cache.keys.dtype, queries)[live]
        cache.values[page, :, offset] = _storable(values, cache.values.dtype, queries)[live]
        return queries

    def rotate_and_store_latent(
        self,
        kv: Tensor,
        absorbed: Tensor,
        rope: Tensor,
        rotary: Tensor,
        batch: Batch,
        cache: LayerCache,
    ) -> Tensor:
        rank, live = cache.values.shape[3], batch.slots != NO_SLOT
        latents = torch.cat([kv[:, :rank], absorbed], dim=1).unflatten(1, (-1, rank))
        ropes = torch.cat([kv[:, rank:], rope], dim=1).unflatten(1, (-1, rotary.shape[1]))
        joined = torch.cat([latents, _rotate(ropes, rotary[batch.positions])], dim=2)
        entries, queries = joined[:, :1], joined[:, 1:]
        stored = _storable(entries, cache.keys.dtype, queries)
        cache.keys.flatten(0, 2)[batch.slots[live]] = stored[live, 0]
        return queries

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
        out = queries.new_zeros(*queries.shape[:2], cache.values.shape[3])
        scale = scale or queries.shape[2] ** -0.5
        for first, count in _each(batch.row_starts, batch.row_counts):
            if not count:
                continue
            rows, page_start = slice(first, first + count), int(batch.page_starts[first])
            visible = _visible_entries(batch.tree_starts[rows], batch.ancestors[rows])
            if window:  # A row's n-th visible entry is at position n.
                visible &= visible.cumsum(1) - 1 > batch.positions[rows, None] - window
            end = visible.shape[1]
            pages = batch.pages[page_start : page_start + pages_for(end)]
            keys, values = (  # [kv_heads, end, head_dim]
                stored[pages].transpose(0, 1).flatten(1, 2)[:, :end].float()
                for stored in (cache.keys, cache.values)
            )
            grouped = queries[rows].transpose(0, 1).unflatten(0, (len(keys), -1))
            scores = torch.einsum("kgrd,ked->kgre", grouped * scale, keys)
            scores.masked_fill_(~visible, -torch.inf)
            if sinks is not None:  # A sink is one more entry, which has no value.
                sink_scores = sinks.view(len(keys), -1, 1, 1).expand(-1, -1, count, 1)
                scores = torch.cat([scores, sink_scores], dim=3)
            weights = scores.softmax(3)[..., :end]
            out[rows] = torch.einsum("kgre,ked->rkgd", weights, values).flatten(1, 2)
        return out.flatten(1)

    def select_tokens(
        self, queries: Tensor, weights: Tensor, batch: Batch, cache: LayerCache, top_k: int
    ) -> Tensor:
        return sparse_attention.select_tokens(queries, weights, batch, cache, top_k)

    def attend_selected(
        self, queries: Tensor, slots: Tensor, cache: LayerCache, scale: float
    ) -> Tensor:
        return sparse_attention.attend_selected(queries, slots, cache, scale)

    def run_delta_net(
        self, projected: Tensor, net: DeltaNet, batch: Batch, cache: DeltaPages
    ) -> Tensor:
        return reference_delta.run_delta_net(projected, net, batch, cache)

    def top_tokens(self, logits: Tensor, sampling: Sampling, count: int) -> tuple[Tensor, Tensor]:
        scores, token_ids = noisy_scores(logits, sampling).sort(descending=True, stable=True)
        return token_ids[:, :count], scores[:, :count]

    def log_normalizers(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(1)

    def residual_logits(self, logits: Tensor, sampling: Sampling, draws: Draws) -> Tensor:
        return rejection.residual_logits(logits, sampling, draws)

    def accept(self, batch: Batch, picks: Tensor) -> Tensor:
        tokens, masks = batch.token_ids[batch.output_rows], batch.ancestors[batch.output_rows]
        nodes = list(_each(tokens, masks, picks))
        paths = [
            _accepted_path(nodes[first : first + count], forced)
            for first, count, forced in _each(
                batch.output_starts, batch.output_counts, batch.forced_depths
            )
        ]
        return torch.tensor(paths, dtype=torch.int64)

    def keep_paths(self, batch: Batch, paths: Tensor, cache: KvStack) -> None:
        for _, source, goal in _kept_nodes(batch, paths):
            for stored in (cache.keys, cache.values) if source != goal else ():
                stored[:, goal[0], :, goal[1]] = stored[:, source[0], :, source[1]]

    def keep_delta_paths(self, batch: Batch, paths: Tensor, stack: DeltaPages) -> None:
        for (full, _), source, goal in _kept_nodes(batch, paths):
            for stored in (stack.entries, stack.decays) if source != goal else ():
                stored[:, *goal] = stored[:, *source]
            if not goal[1]:
                self._fold_page(stack, full, goal[0])

    def _fold_page(self, stack: DeltaPages, full: int, following: int) -> None:
        reference_delta.fold_page(stack, full, following)


def _kept_nodes(batch: Batch, paths: Tensor) -> list[list[tuple[int, int]]]:
    """Lists where each accepted node's parent goes, where the node is, and where it goes."""
    slots, rows = batch.slots.tolist(), batch.output_rows.tolist()
    return [
        [divmod(slots[rows[first + each]], PAGE_TOKENS) for each in (depth - 1, node, depth)]
        for path, first in _each(paths, batch.output_starts)
        for depth, node in enumerate(nodes_in(path))
        if depth
    ]


def _each(*columns: Tensor) -> "zip[tuple[int, ...]]":
    return zip(*(column.tolist() for column in columns), strict=True)


def _rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    half = cos_sin.shape[1] // 2
    first, second, rest = heads.tensor_split([half, 2 * half], dim=2)
    cos, sin = cos_sin[:, None].chunk(2, dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)


def _storable(heads: Tensor, dtype: torch.dtype, queries: Tensor) -> Tensor:
    """Zeroes what `dtype` cannot hold, and makes those rows' `queries` NaN in place."""
    fits = heads.abs() <= torch.finfo(dtype).max
    queries[~fits.flatten(1).all(1)] = torch.nan
    return heads.where(fits, 0).to(dtype)


def _visible_entries(tree_starts: Tensor, ancestors: Tensor) -> Tensor:
    """[rows, entries], up to the last entry that any of the rows sees."""
    end = max(start + mask.bit_length() for start, mask in _each(tree_starts, ancestors))
    nodes = torch.arange(end) - tree_starts[:, None]
    return (nodes < 0) | (ancestors[:, None] >> nodes.clamp(0, 63) & 1).bool()


def _accepted_path(nodes: Sequence[tuple[int, ...]], forced_depth: int) -> int:
    """A node is accepted if its parent is accepted and sampled the node's token.

    Each node is (token, ancestor mask, pick). Of equally deep paths the first wins.
    """
    if not nodes:
        return 0
    if forced_depth != NOT_FORCED:
        within = (mask for _, mask, _ in nodes if mask.bit_count() <= forced_depth + 1)
        return max(within, key=int.bit_count)
    pick_after = {1: nodes[0][2]}
    for node, (token, mask, pick) in enumerate(nodes[1:], start=1):
        if pick_after.get(mask ^ 1 << node) == token:
            pick_after[mask] = pick
    return max(pick_after, key=int.bit_count)
