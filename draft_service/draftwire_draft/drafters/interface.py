"""What a drafter provides. A drafter can be wrong in any way; only speed depends on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from draftwire.ledger import SequenceKey, Update
from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2


@dataclass(frozen=True, slots=True)
class DraftJob:
    update: Update
    node_budget: int  # Zero only advances the sequence.
    chain: bool = False
    # For rejection sampling, when not zero: draw from this many tokens, with noise of our own.
    # A drafter whose guesses do not depend on the noise can ignore it.
    draw_from: int = 0


class Drafter(Protocol):
    name: str
    tokenizer_fingerprint: str  # Empty when any tokenizer will do.
    max_model_len: int | None

    def restore(self, key: SequenceKey, token_ids: list[int]) -> int:
        """Starts a sequence from as many of its tokens as cost no pass. Returns that number."""

    def reserve(self, job: DraftJob) -> bool:
        """Makes room for the job, or says no. It may raise Refusal."""

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        """Applies each job's update and returns its tree. Called at most once for a batch."""

    def release(self, key: SequenceKey) -> None: ...

    def load(self) -> common_pb2.WorkerLoad:
        """Its KV, if it has any."""

    def graphs(self) -> list[common_pb2.GraphShape]: ...
