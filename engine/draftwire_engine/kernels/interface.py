"""What a kernel backend provides. reference.py defines each op's result."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from draftwire_engine.batch import Batch, Draws, Sampling
from draftwire_engine.config import ModelConfig
from draftwire_engine.pages import KvCache, LayerCache

# A weight matrix in the layout of the backend that packed it.
Matrix: TypeAlias = Any
Layers: TypeAlias = Callable[[Batch, KvCache], Tensor]


class Ops(Protocol):
    name: str
    device: torch.device
    # Changes whenever results may change by a bit.
    numerics: str
    # Whether a row's results are the same bits in any batch, tree or prompt chunk.
    exact: bool
    # Rows up to which a pass costs about as much as one row.
    cheap_rows: int
    # Rows past which a pass prefills no faster, and only holds other requests up for longer.
    default_pass_rows: int

    def bytes_per_weight(self, dtype: torch.dtype) -> float: ...

    def kv_bytes_per_token(self, config: ModelConfig) -> int: ...

    def new_cache(self, config: ModelConfig, pages: int) -> KvCache: ...

    def pack(self, weights: Sequence[Tensor]) -> Matrix:
        """Copies [outputs, inputs] weights into one matrix, whose outputs are theirs in turn."""

    def run_layers(self, layers: Layers, batch: Batch, cache: KvCache) -> Tensor:
        """Calls `layers`, or repeats the ops that it called for another batch of this size.

        So it must touch tensors through the ops from `embed` to `attend` alone. The result lasts
        until the next call.
        """

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor:
        """[rows] -> [rows, hidden], f32."""

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """[rows, inputs] -> [rows, outputs]."""

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float
    ) -> Tensor:
        """Adds `delta` into `residual` in place, and returns the sum's RMS norm."""

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        """[rows, 2 * width] -> [rows, width]."""

    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor, batch: Batch, cache: LayerCache
    ) -> Tensor:
        """Stores each row's rotated key and its value. Returns queries [rows, heads, head_dim]."""

    def attend(self, queries: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """Attention over what each row sees, read from the cache. [rows, heads * head_dim]."""

    def top_tokens(self, logits: Tensor, sampling: Sampling, count: int) -> tuple[Tensor, Tensor]:
        """The best tokens after truncation and noise, and their scores: both [outputs, count].

        The first is the sample. Where fewer than `count` survive, the rest score -inf.
        """

    def log_normalizers(self, logits: Tensor) -> Tensor:
        """[rows], f32: the log of the sum of each row's exponentials."""

    def residual_logits(self, logits: Tensor, sampling: Sampling, draws: Draws) -> Tensor:
        """Tries each row's children by rejection sampling. Every temperature is above zero.

        Returns f32 logits whose plain sample, at temperature 1, is the row's pick.
        """

    def accept(self, batch: Batch, picks: Tensor) -> Tensor:
        """For each segment, the ancestor mask of the deepest node that `picks` [outputs] lead to.

        With a forced depth, it is the deepest node within it. Zero for a segment without outputs.
        """

    def keep_paths(self, batch: Batch, paths: Tensor, cache: KvCache) -> None:
        """Moves the KV of each segment's accepted nodes to the entries of their positions."""
