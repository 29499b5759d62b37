"""What a drafter provides. A drafter can be wrong in any way; only speed depends on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from draftwire.ledger import SequenceKey, Update
from draftwire.tree import TokenTree
from draftwire.v1 import draft_pb2


@dataclass(frozen=True, slots=True)
class DraftJob:
    update: Update
    node_budget: int  # Zero only advances the sequence.
    chain: bool = False


class Drafter(Protocol):
    name: str
    tokenizer_fingerprint: str  # Empty when any tokenizer will do.
    max_model_len: int | None

    def reserve(self, job: DraftJob) -> bool:
        """Makes room for the job, or changes nothing and says no."""

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        """Applies each job's update and returns its tree. Called at most once for a batch."""

    def release(self, key: SequenceKey) -> None: ...

    def resources(self) -> draft_pb2.DraftServiceInfoResponse:
        """The `load` of its KV and its `graphs`, if it has any."""
