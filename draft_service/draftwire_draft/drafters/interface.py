"""What a drafter provides. A drafter can be wrong in any way; only speed depends on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from draftwire.sequence_table import SequenceKey, Update
from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2, draft_pb2


class Price(NamedTuple):
    """What the gateway's policy will pay for. ProposeRequest explains the fields."""

    tokens_per_second: float = 0.0
    least_chance: float = 0.0


UNPRICED = Price()


class Verified(NamedTuple):
    """An earlier round's tree, and the target's opinion at its root and at each node."""

    length: int
    tree: TokenTree
    top_logits: Sequence[common_pb2.TopLogits]


@dataclass(frozen=True, slots=True)
class DraftJob:
    update: Update
    node_budget: int  # Zero only advances the sequence.
    chain: bool = False
    # For rejection sampling, when not zero: draw from this many tokens, with noise of our own.
    # A drafter whose guesses do not depend on the noise can ignore it.
    draw_from: int = 0
    price: Price = UNPRICED
    verified: Verified | None = None
    features: bytes = b""  # A row for each of the update's tokens, but a sequence's first.


class Drafter(Protocol):
    max_model_len: int

    def describe(self) -> draft_pb2.DraftServiceInfoResponse:
        """The fields that are particular to it. The service fills in the rest."""

    def restore(self, key: SequenceKey, token_ids: list[int]) -> int:
        """Starts a sequence from as many of its tokens as cost no pass. Returns that number."""

    def reserve(self, job: DraftJob) -> bool:
        """Makes room for the job, or says no. It may raise Refusal."""

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        """Applies each job's update and returns its tree. Called at most once for a batch."""

    def release(self, key: SequenceKey) -> None: ...

    def load(self) -> common_pb2.WorkerLoad:
        """Its KV, if it has any."""
