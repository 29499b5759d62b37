"""What a drafter provides. A wrong proposal costs speed, and never changes the text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2, draft_pb2
from draftwire.worker.sequence_table import SequenceKey, Update

# This limits a sequence if the drafter's own context does not.
MAX_TOKENS = 1 << 21


class Thresholds(NamedTuple):
    """The policy's thresholds for another pass and another node. See ProposeRequest."""

    tokens_per_second: float = 0.0
    min_prob: float = 0.0


NO_THRESHOLDS = Thresholds()


@dataclass(frozen=True, slots=True)
class DraftJob:
    update: Update
    node_budget: int  # Zero only prefills the update's tokens.
    chain: bool = False
    # Under rejection sampling, tokens below this are drawn with noise that is independent of the
    # target's. It is zero otherwise. A drafter that uses no noise can ignore it.
    draw_from: int = 0
    thresholds: Thresholds = NO_THRESHOLDS
    # There is a row of bf16 for each of the update's tokens, except at position 0.
    aux_hidden_states: bytes = b""
    skipped_tokens: int = 0  # The drafter left out this many tokens of a long prompt.
    # A draft model of another tokenizer needs the target's length and last token. Its own last
    # token is left out of the update, so that the tree can replace it with a longer one.
    target_length: int = 0
    target_root: int = 0
    healed_token: int | None = None


class Drafter(Protocol):
    max_model_len: int

    def describe(self) -> draft_pb2.DraftServiceInfoResponse:
        """Returns the drafter's own fields. The service fills in the rest."""

    def restore(
        self, key: SequenceKey, token_ids: list[int], cache_salt: int = 0, prompt_tokens: int = 0
    ) -> int:
        """Starts a sequence from its longest cached prefix. Returns that prefix's length.

        `prompt_tokens` is as in ProposeRequest.
        """

    def reserve(self, job: DraftJob) -> bool:
        """Allocates the job's KV. False if there is no room. It may raise Refusal."""

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        """Applies each job's update and returns its tree. Called at most once for a batch."""

    def release(self, key: SequenceKey) -> None: ...

    def load(self) -> common_pb2.WorkerLoad:
        """Reports its KV cache usage, if it has a cache."""


@runtime_checkable
class BorrowsTensors(Protocol):
    """A drafter that has some of the target's weights."""

    def follow_target(self, folder: Path) -> None:
        """Empties its KV cache. After a StartupError it still has the old weights."""
