"""What a head provides: a small model that drafts from the target's auxiliary hidden states.

Row j of a sequence takes the hidden states of position j, and token j + 1. So the last row, the
root, has the newest token, which the target has not run yet.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.config import ModelConfig
from draftwire_engine.kv_layouts.pages import KvCache, PageLayout
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models.family import ROTARY_BUFFERS, Family

Fields: TypeAlias = dict[str, Any]


class Guess(NamedTuple):
    """A pass's results, with a row for each output."""

    logits: Tensor  # They cover the target's vocabulary.
    states: Tensor  # An output's children take its hidden state as input.
    confidences: Tensor | None = None


# Takes a batch of nodes, and their parents' states.
Extend: TypeAlias = Callable[[Batch, Tensor], Guess]


class Head(ABC):
    """`aux_hidden_states` is [rows, values], in f32."""

    @abstractmethod
    def read(self, batch: Batch, aux_hidden_states: Tensor, cache: KvCache) -> None:
        """Stores the rows' KV and predicts nothing, as a prefill does."""

    @abstractmethod
    def begin(
        self, roots: Batch, aux_hidden_states: Tensor, cache: KvCache
    ) -> tuple[Guess, Extend]:
        """Stores the rows' KV, and predicts the token after each root."""


class HeadKind(ABC):
    """A head's config, and how to build its model. Its constructor raises ValueError with the
    reason if it cannot draft for the target."""

    config: ModelConfig
    state_layers: Sequence[int]
    kv_layers: Sequence[int] = ()
    # A block head scores this many positions in one pass, which needs this many KV entries.
    block_depth, block_rows = 0, 0
    # t2d is the inverse of d2t, and speculators needs the target's last modules only for its loss.
    unneeded = rf"{ROTARY_BUFFERS}|^t2d$|^verifier_(lm_head|norm)\.weight$"

    def __init__(self, fields: Fields, target: Family) -> None:
        self.fields, self.target = fields, target

    @property
    def page_layouts(self) -> Sequence[PageLayout]:
        return self.config.kv_shapes

    @abstractmethod
    def build(self, own: Loader, targets: Loader) -> Head:
        """`targets` reads the target's checkpoint."""


def require_same(what: str, expected: object, found: object) -> None:
    """`expected` is what the head's config says of its target, if anything."""
    if expected is not None and expected != found:
        raise ValueError(f"it was made for a target whose {what} is {expected}, not {found}")
