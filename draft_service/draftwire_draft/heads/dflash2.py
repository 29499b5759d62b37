"""DFlash 2: DFlash, plus convolutions along the block and a selector that reranks each
position's best tokens once the token before it is known."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from draftwire_draft.heads.dflash import BlockHead, DFlash, Refine
from draftwire_draft.heads.interface import Fields, Head
from draftwire_draft.heads.layouts import is_speculators
from draftwire_engine.kernels.interface import Matrix
from draftwire_engine.layers.attention import Attention
from draftwire_engine.layers.linear import load_linear
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models.decoder import DecoderLayer, FeedForward
from draftwire_engine.models.family import Family
from draftwire_engine.unsupported import refuse_if

_SPECULATORS_DEFAULTS = {
    "sliding_window_non_causal": True,
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}


class DFlash2(DFlash):
    def __init__(self, fields: Fields, target: Family) -> None:
        super().__init__(
            _SPECULATORS_DEFAULTS | fields if is_speculators(fields) else fields, target
        )
        hidden, vocab = self.config.hidden_size, self.config.vocab_size
        self.taps = self._size("conv_kernel_size", self.block_rows)
        self.group_size = self._size("conv_group_size", hidden)
        self.rank = self._size("selector_rank", vocab)
        self.candidates = self._size("selector_top_k", vocab)
        if hidden % self.group_size:
            raise ValueError(f"a conv_group_size of {self.group_size} does not divide {hidden}")
        is_reduced = self.settings.get("draft_vocab_size", vocab) != vocab
        refuse_if("a selector over a reduced vocabulary", is_reduced)

    def _size(self, name: str, most: int) -> int:
        value = self.settings.get(name)
        if type(value) is not int or not 1 <= value <= most:
            raise ValueError(f"its {name} is {value}, not from 1 to {most}")
        return value

    def build(self, own: Loader, targets: Loader) -> Head:
        return _DFlash2(self, own, targets)


class _DFlash2(BlockHead):
    def __init__(self, kind: DFlash2, own: Loader, targets: Loader) -> None:
        self._dflash2, name = kind, "candidate_selector"
        super().__init__(kind, own, targets)
        self._attention_convolutions = [
            _Convolutions(kind, own, f"layers.{index}.attention_conv")
            for index in range(len(kind.config.layers))
        ]
        self._predecessors = self._codebook(own, f"{name}.predecessor_codebook")
        self._successors = self._codebook(own, f"{name}.successor_codebook")
        self._project = load_linear(
            own, f"{name}.hidden_projection", kind.config.hidden_size, kind.rank
        )

    def _codebook(self, own: Loader, name: str) -> Matrix:
        """It is published as a bare parameter, but Z Lab's own model holds it in an Embedding."""
        if own.weights.has(f"{name}.weight"):
            name += ".weight"
        return own.pack([own.weight(name, self._dflash2.config.vocab_size, self._dflash2.rank)])

    def _layer(self, own: Loader, index: int) -> DecoderLayer[Attention]:
        layer = super()._layer(own, index)
        assert layer.mlp
        convolutions = _Convolutions(self._dflash2, own, f"layers.{index}.mlp_conv")
        return replace(layer, mlp=partial(convolutions, layer.mlp))

    def _around_attention(self, index: int, attend: FeedForward, x: Tensor) -> Tensor:
        return self._attention_convolutions[index](attend, x)

    def _refiner(self, scores: Tensor, states: Tensor) -> Refine:
        best, token_ids = scores.topk(self._dflash2.candidates)
        successors = self._ops.embed(self._successors, token_ids.flatten())
        keys = successors.unflatten(0, token_ids.shape) * self._project(states)[:, None]

        def refine(rows: Tensor, previous: Tensor) -> tuple[Tensor, None]:
            queries = self._ops.embed(self._predecessors, previous)
            reranked = best[rows] + (keys[rows] * queries[:, None]).sum(2)
            logits = scores.new_full((len(rows), scores.shape[1]), -torch.inf)
            return logits.scatter_(1, token_ids[rows], reranked), None

        return refine


class _Convolutions:
    """Two convolutions surround a module. Each is causal and depthwise within a block.

    A row's weights are a fixed kernel, plus a term for each group of channels from its input.
    """

    def __init__(self, kind: DFlash2, own: Loader, name: str) -> None:
        hidden, self._block_rows = kind.config.hidden_size, kind.block_rows
        self._shape = (2, kind.taps, hidden // kind.group_size)
        self._base = own.floats(f"{name}.base_kernel", 2, kind.taps, hidden).view(*self._shape, -1)
        outputs = self._base[..., 0].numel()
        self._dynamic = load_linear(own, f"{name}.kernel_projection", hidden, outputs)

    def __call__(self, module: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        kernels = self._base + self._dynamic(x).view(-1, self._block_rows, *self._shape, 1)
        before, after = kernels.flatten(-2).unbind(2)
        return _convolve(module(_convolve(x, before)), after)


def _convolve(x: Tensor, kernels: Tensor) -> Tensor:
    """`kernels` is [blocks, rows, taps, hidden]. Tap t weighs the row that is t earlier."""
    blocks = x.unflatten(0, kernels.shape[:2])
    out: Tensor = kernels[:, :, 0] * blocks
    for tap in range(1, kernels.shape[2]):
        out[:, tap:].addcmul_(kernels[:, tap:, tap], blocks[:, :-tap])
    return out.flatten(0, 1)
