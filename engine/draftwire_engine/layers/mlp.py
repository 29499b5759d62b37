"""The gated MLP. Tensor parallelism splits its intermediate size."""

from torch import Tensor

from draftwire_engine.config import ModelConfig
from draftwire_engine.layers.linear import Linear, load_linear, read_fused_module, read_module
from draftwire_engine.layers.loader import Loader


class Mlp:
    def __init__(
        self, loader: Loader, name: str, config: ModelConfig, size: int, *, is_fused: bool = False
    ) -> None:
        """If `is_fused`, the checkpoint stores the gate and the up as one module."""
        hidden, inner = config.hidden_size, loader.ranks.shard.part(size)
        self._ranks, self._activation = loader.ranks, config.activation
        if is_fused:
            parts = read_fused_module(loader, f"{name}.gate_up_proj", hidden, inner, inner)
        else:
            parts = [read_module(loader, f"{name}.{x}_proj", hidden, inner) for x in ("gate", "up")]
        self._gate_up = Linear(loader, *parts)
        self._down = load_linear(loader, f"{name}.down_proj", inner, hidden)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ranks.sum(self.partial(x))

    def partial(self, x: Tensor) -> Tensor:
        """Returns this rank's share of the output."""
        return self._down.narrow(self._gate_up.gated(x, self._activation))
