"""RMSNorm, fused with the sum into the residual stream."""

import torch
from torch import Tensor

from draftwire_engine.config import ModelConfig
from draftwire_engine.layers.loader import Loader


class Norm:
    def __init__(
        self, loader: Loader, name: str, config: ModelConfig, width: int = 0, offset: float = 0
    ) -> None:
        """`offset` is added to the weights. It is 1 where they are centred on zero."""
        self._ops, self._epsilon = loader.ops, config.norm_epsilon
        self._weight = loader.floats(f"{name}.weight", width or config.hidden_size) + offset

    def __call__(self, x: Tensor, delta: Tensor | None = None) -> Tensor:
        """A `delta` is first added into `x`, in place."""
        assert delta is None or x.dtype == torch.float32, "the sum would go into a copy"
        return self._ops.add_norm(x.float(), delta, self._weight, self._epsilon)
