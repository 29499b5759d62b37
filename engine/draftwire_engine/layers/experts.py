"""A mixture-of-experts layer, in the layouts that checkpoints store it in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from draftwire_engine.config import ModelConfig, MoeConfig
from draftwire_engine.kernels.interface import Experts, Routing
from draftwire_engine.layers.linear import Linear, load_linear, read_module
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.mlp import Mlp
from draftwire_engine.parallel.shards import Shard, Span, locate
from draftwire_engine.quantization.weight import Weight


@dataclass(frozen=True)
class MoeLayout:
    """Names of tensors and modules within the layer. The defaults are Qwen's."""

    router: str = "gate"
    choice_bias: str = "gate.e_score_correction_bias"
    shared_expert: str = "shared_expert"
    # These name the gate, up and down modules of `experts.N`. There may be no gate.
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    # A checkpoint may instead hold two tensors, [experts, outputs, inputs] each.
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    is_transposed: bool = False  # The stacks are [experts, inputs, outputs].
    interleaves: bool = False  # In a stack, the gate's outputs alternate with the up's.
    has_biases: bool = False  # The router and every projection have a bias.


class Router:
    """Chooses each row's experts and their weights."""

    def __init__(
        self, loader: Loader, name: str, hidden: int, routing: Routing, *, has_bias: bool = False
    ) -> None:
        self._routing = routing
        weight = read_module(loader, name, hidden, len(routing.gains))
        self._logits = Linear(loader, weight, has_bias=has_bias, is_adaptable=False)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._logits.route(x, self._routing)


class RoutedExperts:
    """Runs a rank's share of a layer's experts. `Ranks.sum` completes the result."""

    def __init__(self, loader: Loader, experts: Experts) -> None:
        self._ops, self._ranks, self._experts = loader.ops, loader.ranks, experts

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        return self._ranks.exchange_rows(self._run, x, expert_ids, weights)

    def _run(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        return self._ops.run_experts(x, expert_ids, weights, self._experts)


def load_experts(
    loader: Loader, name: str, config: ModelConfig, moe: MoeConfig, layout: MoeLayout
) -> Experts:
    """Each rank gets whole experts, so no quantized block is cut."""
    kind = _StackedExperts if loader.stores(f"{name}.{layout.stacked[0]}") else _SeparateExperts
    hidden = moe.latent_size or config.hidden_size
    stored = kind(loader, name, layout, moe.experts, hidden, moe.intermediate_size)
    own = _own_experts(loader.ranks.group, moe)
    active = moe.top_k * len(own) / moe.experts
    experts = Experts(
        loader.pack_experts(len(own), lambda index: stored.gate_up(own[index]), active),
        loader.pack_experts(len(own), lambda index: [stored.down(own[index])], active),
        config.activation,
        own.start,
    )
    if not layout.has_biases:
        return experts
    gate_up, down = stored.biases(own)
    return replace(experts, gate_up_bias=gate_up, down_bias=down)


def _own_experts(shard: Shard, moe: MoeConfig) -> range:
    _, (part,) = locate((shard.part(moe.experts),))
    return range(moe.experts)[part]


def unneeded_on(shard: Shard, config: ModelConfig, unneeded: str) -> str:
    """Extends the regex `unneeded` to the tensors of the experts that other ranks read."""
    for moe in {layer.moe for layer in config.layers if layer.moe}:
        if others := set(range(moe.experts)).difference(_own_experts(shard, moe)):
            unneeded += rf"|\.experts\.({'|'.join(map(str, others))})\."
    return unneeded


@dataclass
class _StoredExperts:
    loader: Loader
    name: str
    layout: MoeLayout
    count: int
    hidden: int
    inner: int


class _SeparateExperts(_StoredExperts):
    """Each expert has linear modules of its own."""

    def gate_up(self, expert: int) -> Sequence[Weight]:
        names = self._names(expert, "weight")[:-1]
        return [self.loader.weight(name, self.inner, self.hidden) for name in names]

    def down(self, expert: int) -> Weight:
        return self.loader.weight(self._names(expert, "weight")[-1], self.hidden, self.inner)

    def biases(self, own: range) -> tuple[Tensor, Tensor]:
        widths = self.inner, self.inner, self.hidden
        gate, up, down = (
            torch.stack([self.loader.floats(self._names(each, "bias")[i], width) for each in own])
            for i, width in enumerate(widths)
        )
        return torch.cat([gate, up], dim=1), down

    def _names(self, expert: int, tensor: str) -> list[str]:
        return [f"{self.name}.experts.{expert}.{each}.{tensor}" for each in self.layout.projections]


class _StackedExperts(_StoredExperts):
    """One tensor holds every expert's gate and up, and another their downs."""

    def gate_up(self, expert: int) -> Sequence[Weight]:
        outputs = (len(self.layout.projections) - 1) * self.inner
        both = self._read(self.layout.stacked[0], expert, outputs, self.hidden)
        return [both[::2], both[1::2]] if self.layout.interleaves else [both]

    def down(self, expert: int) -> Weight:
        return self._read(self.layout.stacked[1], expert, self.hidden, self.inner)

    def biases(self, own: range) -> tuple[Tensor, Tensor]:
        experts = Span(own.start, own.stop, self.count)
        both, down = (
            self.loader.floats(f"{self.name}.{stack}_bias", experts, width)
            for stack, width in zip(self.layout.stacked, (2 * self.inner, self.hidden), strict=True)
        )
        if self.layout.interleaves:
            both = torch.cat([both[:, ::2], both[:, 1::2]], dim=1)
        return both, down

    def _read(self, stack: str, expert: int, outputs: int, inputs: int) -> Weight:
        shape = Span(expert, expert + 1, self.count), outputs, inputs
        return self.loader.weight(
            f"{self.name}.{stack}", *shape, transposed=self.layout.is_transposed
        )


class Moe:
    """A router, its experts, and perhaps a shared expert that every row goes through."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        config: ModelConfig,
        moe: MoeConfig,
        layout: MoeLayout,
        shared: Mlp | None = None,
    ) -> None:
        """A family gives the `shared` expert if it is stored outside of this module."""
        self._ops, self._ranks, hidden = loader.ops, loader.ranks, config.hidden_size
        bias = None
        if moe.has_bias:
            bias = loader.floats(f"{name}.{layout.choice_bias}", moe.experts, unrounded=True)
        routing = Routing(
            moe.top_k,
            torch.full((moe.experts,), float(moe.gain), device=loader.ops.device),
            moe.is_sigmoid,
            moe.renormalizes,
            bias,
            moe.groups,
            moe.top_groups,
        )
        self._router = Router(
            loader, f"{name}.{layout.router}", hidden, routing, has_bias=layout.has_biases
        )
        self._experts = RoutedExperts(loader, load_experts(loader, name, config, moe, layout))
        self._shared, self._shared_gate = shared, None
        if moe.shared_size and not shared:
            self._shared = Mlp(loader, f"{name}.{layout.shared_expert}", config, moe.shared_size)
        if moe.gates_shared:  # The gate is computed as a sigmoid router with one expert.
            gain = torch.ones(1, device=loader.ops.device)
            gating = Routing(1, gain, is_sigmoid=True, renormalizes=False)
            self._shared_gate = Router(loader, f"{name}.shared_expert_gate", hidden, gating)
        self._latent = None
        if latent := moe.latent_size:  # Every rank has both whole, since it has whole experts.
            self._latent = (
                load_linear(loader, f"{name}.fc1_latent_proj", hidden, latent),
                load_linear(loader, f"{name}.fc2_latent_proj", latent, hidden),
            )

    def __call__(self, x: Tensor) -> Tensor:
        if self._latent:
            down, up = self._latent
            out = up(self._experts(down.narrow(x), *self._router(x)))
        else:
            out = self._experts(x, *self._router(x))
        if self._shared:
            shared = self._shared.partial(x)
            if self._shared_gate:
                self._ops.multiply(shared, self._shared_gate(x)[1])
            self._ops.add(out, shared)
        return self._ranks.sum(out)
