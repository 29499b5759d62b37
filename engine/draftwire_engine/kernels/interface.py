"""What a kernel backend provides. The reference backend defines each op's result.

No op of a layer hides NaN or an overflow. It stays in its row and reaches the row's final hidden
state, where the caller looks for it. Keys and values in the cache are always finite, since rows
that mask them out still multiply them by zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from draftwire_engine.batch import Batch, Draws, Sampling
from draftwire_engine.config import Activation
from draftwire_engine.kernels.lora import Lora
from draftwire_engine.kv_layouts.delta_net import DeltaPages
from draftwire_engine.kv_layouts.pages import CacheOps, KvCache, LayerCache
from draftwire_engine.quantization.weight import Weight

# A weight matrix in the layout of the backend that packed it.
Matrix: TypeAlias = Any
# Ascending ids of the layers whose input is an auxiliary hidden state. The id after the last layer
# stands for the final, normed state.
AuxLayers: TypeAlias = tuple[int, ...]
Layers: TypeAlias = Callable[[Batch, KvCache, AuxLayers], list[Tensor]]


class Exchangeable:
    """A packed matrix that no graph refers to, and so can take new weights without a copy."""

    def exchange(self, other: object) -> None:
        ours, theirs = vars(self), vars(other)
        object.__setattr__(self, "__dict__", theirs)
        object.__setattr__(other, "__dict__", ours)


@dataclass(frozen=True, eq=False)
class Routing:
    """How a row's router logits choose its experts, and weigh them."""

    top_k: int
    gains: Tensor  # [experts], f32. It multiplies an expert's weight, last.
    is_sigmoid: bool = False  # The scores are each logit's sigmoid, and otherwise their softmax.
    renormalizes: bool = True  # The chosen scores are divided by their sum.
    bias: Tensor | None = None  # [experts], f32. It is added to the scores for the choice alone.
    # DeepSeek's rule: only the `top_groups` whose best two experts sum highest may be chosen from.
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True, eq=False)
class Experts:
    """The MLPs of one layer that this rank holds. If they have no gates, `gate_up` has only ups."""

    gate_up: Matrix  # Both matrices come from `pack_experts`.
    down: Matrix
    activation: Activation
    first: int = 0  # This is the id of the first expert. Ids of other ranks' experts add nothing.
    gate_up_bias: Tensor | None = None  # [experts, 2 * width], f32
    down_bias: Tensor | None = None  # [experts, hidden], f32


@dataclass(frozen=True, eq=False)
class DeltaNet:
    """The weights of a gated delta net or Mamba-2, other than its projections. All are f32."""

    convolution: Tensor  # [taps, channels]. The last tap is for the token itself.
    # Both are [value_heads]. A token's decay is exp(-rate * softplus(a + bias)).
    decay_rates: Tensor
    step_biases: Tensor
    norm: Tensor | None = None  # [value_dim]. Only a delta net has it.
    epsilon: float = 0
    # Only Mamba-2 has these two. `skips` is its D, which adds a share of the value to the output.
    convolution_bias: Tensor | None = None  # [channels]
    skips: Tensor | None = None  # [value_heads]


class ScoreFit(NamedTuple):
    """Turns a drafter's best scores into the probabilities that the target picks their tokens."""

    sharpness: float  # It multiplies the scores before their softmax.
    others_score: float  # All other tokens count as one, which scores this far above the last.
    max_prob: float  # It multiplies the result.


class Children(NamedTuple):
    """The best tokens after each output of a draft pass."""

    token_ids: Tensor  # [outputs, a power of two]. These and the scores come from `top_tokens`.
    scores: Tensor
    confidences: Tensor | None  # [outputs], f32: a head's own probability for the best token.
    fit: ScoreFit
    kept: int  # This many of an output's tokens become candidates.
    first_output: int  # The earlier passes had this many outputs.


MAX_CANDIDATES = 512


class Candidates(NamedTuple):
    """Tokens that may join draft trees. Each tensor is [sequences, at most MAX_CANDIDATES]."""

    token_ids: Tensor
    probs: Tensor  # Each is the f32 probability of the candidate's whole path.
    unexplored: Tensor  # It equals `probs` until the candidate has run, and is then -1.
    parents: Tensor  # Each is the index of a candidate, or -1 for the root.
    depths: Tensor
    above: Tensor  # Each is the parent's mask, as in Batch.ancestors.
    parent_outputs: Tensor  # Each is the parent's index among the outputs of all passes.

    @staticmethod
    def empty(sequences: int, count: int, device: torch.device) -> "Candidates":
        types = [torch.int64, torch.float32, torch.float32, *[torch.int64] * 4]
        return Candidates(*(torch.empty(sequences, count, dtype=t, device=device) for t in types))


class Ops(CacheOps, Protocol):
    name: str
    device: torch.device
    # It names the kernels and the hardware. Ranks must agree on it, and it keys the tuning cache.
    numerics: str
    # If true, a row's results are bitwise equal in any batch, tree or prefill chunk.
    exact: bool
    # A drafter gets this online quantization by default, where it is quicker.
    draft_quantization: str | None
    # A pass of up to this many rows costs about as much as one row.
    cheap_rows: int
    # This is a pass's default token budget. More rows prefill no faster, and delay other requests.
    default_pass_rows: int

    @property
    def tile_rows(self) -> tuple[int, ...]:
        """These ascending row counts together reach every matmul tile and attention kernel."""

    @property
    def threads(self) -> int:
        """The kernels use this many CPU threads."""

    def tune(self) -> None:
        """Autotunes, once all weights are packed or replaced. It changes no result."""

    def describe_tuning(self) -> str:
        """Says in one line what autotuning chose, if anything."""

    def pack(self, weights: Sequence[Weight]) -> Matrix:
        """Concatenates weights along their outputs, in the backend's layout.

        They may differ in format.
        Quantized ones stay packed, and f32 ones are not rounded to 16 bits.
        """

    def pack_experts(self, count: int, weights_of: Callable[[int], Sequence[Weight]]) -> Matrix:
        """Packs `count` experts of one shape and format, reading one at a time."""

    def run_layers(
        self, layers: Layers, batch: Batch, cache: KvCache, aux_layers: AuxLayers
    ) -> list[Tensor]:
        """Calls `layers`, or replays the ops that it called for an earlier batch of this size.

        So `layers` may touch tensors only through the ops from `embed` to `run_delta_net`. The
        results are valid until the next call.
        """

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor:
        """[rows] -> [rows, hidden], f32."""

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """[rows, inputs] -> [rows, outputs], f32."""

    def narrow_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """Like `linear`, but a backend may round the result to the weights' type."""

    def lora_linear(
        self, x: Tensor, weight: Matrix, lora: Lora, slots: Tensor, is_narrow: bool = False
    ) -> Tensor:
        """Like `linear` or `narrow_linear`, but each row also goes through its slot's adapter.

        A row with NO_SLOT gets the very bits that those ops give.
        """

    def lora_embed(self, out: Tensor, token_ids: Tensor, lora: Lora, slots: Tensor) -> None:
        """Adds, to each row of `embed`, its slot's `scale * A[token] @ B`. It skips NO_SLOT."""

    def head_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """Applies `narrow_linear` with a matrix for each head, from `pack_experts`.

        [rows, heads * inputs] -> [rows, heads * outputs].
        """

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float
    ) -> Tensor:
        """Adds `delta` into the f32 `residual`. Returns the sum's RMS norm, perhaps in 16 bits.

        All of a row is NaN if its sum of squares is not finite.
        """

    def add(self, x: Tensor, addend: Tensor) -> None:
        """Adds in place. A vector is added to every row."""

    def multiply(self, x: Tensor, factor: Tensor) -> None:
        """Multiplies in place, with torch's broadcasting."""

    def multiply_by_sigmoid(self, x: Tensor, gates: Tensor) -> None:
        """Multiplies in place. The two tensors have the same shape."""

    def copy(self, x: Tensor) -> Tensor: ...

    def norm_heads(self, x: Tensor, weights: Tensor, epsilon: float, start: int = 0) -> None:
        """Norms heads in place, from each row's column `start`. `weights` is [heads, head_dim]."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        """Applies LayerNorm to each row, in place."""

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """Computes cap * tanh(logits / cap) in place."""

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """[rows, 2 * width] -> [rows, width]. An activation with no gate keeps the width."""

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        """Applies `linear` and then `gated`, which a backend may fuse."""

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Returns each row's expert ids, best first with ties to the lowest, and f32 weights.

        [rows, experts] -> [rows, top_k] twice. One broken logit makes all a row's weights NaN.
        """

    def route_linear(
        self, x: Tensor, weight: Matrix, bias: Tensor | None, rule: Routing
    ) -> tuple[Tensor, Tensor]:
        """Applies `linear`, a bias and then `route`, which a backend may fuse."""

    def run_experts(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, experts: Experts
    ) -> Tensor:
        """Sums each row's weighted expert outputs in f32, in the order given."""

    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor, batch: Batch, cache: LayerCache
    ) -> Tensor:
        """Stores each row's rotated key and its value. Returns queries [rows, heads, head_dim].

        A `rotary` table narrower than a head rotates the head's first dimensions. What the cache
        cannot hold is stored as zero, and puts NaN in the row's queries.
        """

    def rotate_and_store_latent(
        self,
        kv: Tensor,
        absorbed: Tensor,
        rope: Tensor,
        rotary: Tensor,
        batch: Batch,
        cache: LayerCache,
    ) -> Tensor:
        """Stores each row of `kv`, which is a latent and then a key that is rotated first.

        Returns queries of the same form, [rows, heads, rank + rope_dim], made of `absorbed`
        [rows, heads * rank] and `rope` [rows, heads * rope_dim]. Overflow is as above.
        """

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
        """Attends to what each row sees in the cache. Returns [rows, heads * head_dim].

        A sliding `window` hides the positions that far, or further, behind the row's own.
        `sinks` [heads], f32, are logits that join each head's softmax and have no value.
        `scale` multiplies the scores, in place of 1 / sqrt(head_dim).
        In a latent cache the values are the keys' first dimensions, and the result has their width.
        """

    def select_tokens(
        self, queries: Tensor, weights: Tensor, batch: Batch, cache: LayerCache, top_k: int
    ) -> Tensor:
        """Returns the slots of each row's best tokens, in position order: [rows, top_k], int32.

        A token that the row sees scores the sum of `weight * relu(query @ key)` over the heads, and
        ties go to the earliest. `queries` are [rows, heads, dim], and the f32 `weights` are
        [rows, heads]. NO_SLOT fills the rest of a row, and all of it if a score is not finite.
        """

    def attend_selected(
        self, queries: Tensor, slots: Tensor, cache: LayerCache, scale: float
    ) -> Tensor:
        """Like `attend` on a latent cache, but over each row's `slots`. With none it gives NaN."""

    def run_delta_net(
        self, projected: Tensor, net: DeltaNet, batch: Batch, cache: DeltaPages
    ) -> Tensor:
        """Runs the convolution, the delta rule and the gated norm. Returns [rows, value_width].

        `projected` has each row's q, k, v, z, b and a, and may be overwritten. A segment's rows
        read one another directly, so committed ones need no slots. For Mamba-2 there is no b, and
        the result is gated but not normed, in f32.
        """

    def top_tokens(self, logits: Tensor, sampling: Sampling, count: int) -> tuple[Tensor, Tensor]:
        """Returns the best tokens after truncation and noise, and their scores: [outputs, count].

        The first is the sample. Where fewer than `count` survive, the rest score -inf.
        """

    def log_normalizers(self, logits: Tensor) -> Tensor:
        """Returns each row's logsumexp, in f32."""

    def residual_logits(self, logits: Tensor, sampling: Sampling, draws: Draws) -> Tensor:
        """Tries each row's children by rejection sampling. Every temperature is above zero.

        Returns f32 logits whose plain sample, at temperature 1, is the row's pick.
        """

    def add_children(
        self,
        found: Candidates,
        filled: int,
        parents: Tensor | None,
        children: Children,
        batch: Batch,
    ) -> None:
        """Appends the children of the batch's outputs to each sequence's `filled` candidates.

        `parents` [sequences, width] are the candidates that the batch ran, or None for the roots.
        """

    def best_candidates(
        self, found: Candidates, filled: int, keys: Tensor, count: int
    ) -> tuple[Tensor, Candidates]:
        """Returns the `count` with the highest keys, and their indices. Ties go to the first."""

    def below_roots(
        self, roots: Batch, token_ids: Tensor, first_node: int, depths: Tensor, above: Tensor
    ) -> Batch:
        """Makes a batch of `width` nodes for each root, numbered from `first_node`.

        The tensors are [sequences, width]. A node sees itself and the nodes in its mask `above`.
        """

    def accept(self, batch: Batch, picks: Tensor) -> Tensor:
        """Returns each segment's ancestor mask of the deepest node that `picks` lead to.

        With a forced depth, it is the deepest node within it. Zero for a segment without outputs.
        """
