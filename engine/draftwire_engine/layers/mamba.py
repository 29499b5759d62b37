"""The Mamba-2 layer. It runs on the gated delta net's pages and kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.config import ModelConfig
from draftwire_engine.kernels.interface import DeltaNet
from draftwire_engine.kv_layouts.delta_net import DeltaPages, MambaShape
from draftwire_engine.layers.delta_net import decay_rates
from draftwire_engine.layers.linear import Linear, load_linear, read_fused_module
from draftwire_engine.layers.loader import Loader
from draftwire_engine.parallel.shards import locate
from draftwire_engine.unsupported import refuse_if

_UNLIMITED_STEP = 1e30  # Some configs write a large number, since JSON has no infinity.


def check_mamba(activation: str, has_bias: bool, step_limit: Sequence[float] | None) -> None:
    refuse_if(f"the activation {activation} in a Mamba layer", activation not in ("silu", "swish"))
    refuse_if("a bias in a Mamba layer's projections", has_bias)
    if step_limit:
        least, most = step_limit
        refuse_if(f"the time_step_limit {least} to {most}", least > 0 or most < _UNLIMITED_STEP)


class Mamba2:
    """Tensor parallelism splits its heads. Ranks may share a group, as they may a KV head."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        config: ModelConfig,
        shape: MambaShape,
        *,
        has_convolution_bias: bool,
    ) -> None:
        self._ops, self._ranks, self._epsilon = loader.ops, loader.ranks, config.norm_epsilon
        shard, hidden = loader.ranks.shard, config.hidden_size
        keys = shard.heads(shape.key_heads, shape.key_dim)
        values = shard.heads(shape.value_heads, shape.value_dim)
        heads = shard.heads(shape.value_heads, 1)
        stored = values, values, keys, keys, heads
        z, x, b, c, dt = read_fused_module(loader, f"{name}.in_proj", hidden, *stored)
        self._in = Linear(loader, c, b, x, z, dt)
        self._out = load_linear(loader, f"{name}.out_proj", values, hidden)

        def own_channels(tensor: Tensor) -> Tensor:
            """The checkpoint has x, B and C, and the kernels take them in reverse."""
            wholes, parts = locate((values, keys, keys))
            own = [each[part] for each, part in zip(tensor.split(wholes), parts, strict=True)]
            return torch.cat(own[::-1])

        taps = loader.floats(f"{name}.conv1d.weight", shape.channels, 1, shape.taps)[:, 0]
        bias = torch.zeros_like(taps[:, 0])
        if has_convolution_bias:
            bias = loader.floats(f"{name}.conv1d.bias", shape.channels)
        self._net = DeltaNet(
            own_channels(taps).T.contiguous(),
            decay_rates(loader, name, heads),
            loader.floats(f"{name}.dt_bias", heads),
            convolution_bias=own_channels(bias),
            skips=loader.floats(f"{name}.D", heads),
        )
        # Each group has one norm, so a rank that has only part of a group norms the whole row.
        self._shares_group = shard.size > shape.key_heads
        _, (self._columns,) = locate((values,))
        normed = shape.value_width if self._shares_group else values
        weights = loader.floats(f"{name}.norm.weight", normed)
        self._norm = weights.view(-1, shape.value_width // shape.key_heads)

    def __call__(self, x: Tensor, batch: Batch, cache: DeltaPages) -> Tensor:
        mixed = self._ops.run_delta_net(self._in.narrow(x), self._net, batch.windowed, cache)
        if self._shares_group:
            mixed = self._ranks.stack(mixed).movedim(0, 1).flatten(1).contiguous()
        self._ops.norm_heads(mixed, self._norm, self._epsilon)
        if self._shares_group:
            mixed = mixed[:, self._columns].contiguous()
        return self._ranks.sum(self._out.narrow(mixed))
