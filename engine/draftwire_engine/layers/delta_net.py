"""The gated delta net of Qwen3-Next and Qwen3.5, which takes the place of attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.config import ModelConfig
from draftwire_engine.kernels.interface import DeltaNet
from draftwire_engine.kv_layouts.delta_net import DeltaPages, DeltaShape
from draftwire_engine.layers.linear import Linear, ModuleWeight, load_linear, read_module
from draftwire_engine.layers.loader import Loader
from draftwire_engine.parallel.shards import Extent, Shard, locate


@dataclass(frozen=True)
class _Share:
    """One rank's part of a layer."""

    shape: DeltaShape  # This is the shape of the whole layer.
    keys: Extent
    values: Extent
    heads: Extent  # These are value heads.

    @staticmethod
    def of(shape: DeltaShape, shard: Shard) -> "_Share":
        return _Share(
            shape,
            shard.heads(shape.key_heads, shape.key_dim),
            shard.heads(shape.value_heads, shape.value_dim),
            shard.heads(shape.value_heads, 1),
        )

    @property
    def channels(self) -> list[slice]:
        """Locates this rank's queries, keys and values among the convolution's channels."""
        _, parts = locate((self.keys, self.keys, self.values))
        starts = range(0, 3 * self.shape.key_width, self.shape.key_width)
        return [slice(at + s.start, at + s.stop) for at, s in zip(starts, parts, strict=True)]


# Reads a rank's input projections, in the order that `Ops.run_delta_net` takes their outputs.
Projections: TypeAlias = Callable[[Loader, str, int, _Share], list[ModuleWeight]]


def separate_projections(
    loader: Loader, name: str, hidden: int, share: _Share
) -> list[ModuleWeight]:
    """Qwen3.5 stores z, b and a as modules of their own."""
    qkv = read_module(loader, f"{name}.in_proj_qkv", hidden, share.shape.channels)
    return [
        *(qkv[each] for each in share.channels),
        read_module(loader, f"{name}.in_proj_z", hidden, share.values),
        read_module(loader, f"{name}.in_proj_b", hidden, share.heads),
        read_module(loader, f"{name}.in_proj_a", hidden, share.heads),
    ]


def grouped_projections(
    loader: Loader, name: str, hidden: int, share: _Share
) -> list[ModuleWeight]:
    """Qwen3-Next stores together all that belongs to one key head."""

    def ungrouped(module: str, *extents: Extent) -> list[ModuleWeight]:
        wholes, parts = locate(extents)
        weight = read_module(loader, f"{name}.{module}", hidden, sum(wholes))
        groups = torch.arange(sum(wholes)).view(share.shape.key_heads, -1)
        outputs = groups.tensor_split((torch.tensor(wholes).cumsum(0) // len(groups))[:-1], dim=1)
        return [weight[each.flatten()[part]] for each, part in zip(outputs, parts, strict=True)]

    return [
        *ungrouped("in_proj_qkvz", share.keys, share.keys, share.values, share.values),
        *ungrouped("in_proj_ba", share.heads, share.heads),
    ]


def decay_rates(loader: Loader, name: str, heads: Extent) -> Tensor:
    """exp runs in f64, since in f32 it differs by a bit between torch's builds."""
    return loader.floats(f"{name}.A_log", heads, unrounded=True).double().exp().float()


class GatedDeltaNet:
    """Tensor parallelism splits its heads."""

    def __init__(
        self, loader: Loader, name: str, config: ModelConfig, shape: DeltaShape, read: Projections
    ) -> None:
        self._ops, self._ranks = loader.ops, loader.ranks
        share = _Share.of(shape, loader.ranks.shard)
        self._in = Linear(loader, *read(loader, name, config.hidden_size, share))
        self._out = load_linear(loader, f"{name}.out_proj", share.values, config.hidden_size)
        taps = loader.floats(f"{name}.conv1d.weight", shape.channels, 1, shape.taps)[:, 0]
        self._net = DeltaNet(
            torch.cat([taps[each] for each in share.channels]).T.contiguous(),
            decay_rates(loader, name, share.heads),
            loader.floats(f"{name}.dt_bias", share.heads),
            loader.floats(f"{name}.norm.weight", shape.value_dim),
            config.norm_epsilon,
        )

    def __call__(self, x: Tensor, batch: Batch, cache: DeltaPages) -> Tensor:
        projected = self._in.narrow(x)
        mixed = self._ops.run_delta_net(projected, self._net, batch.windowed, cache)
        return self._ranks.sum(self._out.narrow(mixed))
