"""The MLP, gated or not. Tensor parallelism splits its intermediate size."""

from torch import Tensor

from draftwire_engine.config import ModelConfig
from draftwire_engine.layers.linear import Linear, load_linear, read_fused_module, read_module
from draftwire_engine.layers.loader import Loader


class Mlp:
    def __init__(
        self,
        loader: Loader,
        name: str,
        config: ModelConfig,
        size: int,
        *,
        fused: str = "",
        down: str = "down_proj",
    ) -> None:
        """`fused` names the module that holds both the gate and the up, if there is one."""
        hidden, inner = config.hidden_size, loader.ranks.shard.part(size)
        self._ranks, self._activation = loader.ranks, config.activation
        if fused:
            parts = read_fused_module(loader, f"{name}.{fused}", hidden, inner, inner)
        else:
            names = ("gate", "up") if config.activation.is_gated else ("up",)
            parts = [read_module(loader, f"{name}.{x}_proj", hidden, inner) for x in names]
        self._gate_up = Linear(loader, *parts)
        self._down = load_linear(loader, f"{name}.{down}", inner, hidden)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ranks.sum(self.partial(x))

    def partial(self, x: Tensor) -> Tensor:
        """Returns this rank's share of the output."""
        return self._down.narrow(self._gate_up.gated(x, self._activation))
