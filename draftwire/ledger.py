"""A worker's record of how much of each sequence it holds, and the checks on updates to it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from draftwire.sampling import SamplingOptions
from draftwire.v1 import common_pb2


class SequenceKey(NamedTuple):
    """Gateways number their sequences independently, so an id belongs to its stream."""

    stream: int
    sequence_id: int


@dataclass(frozen=True, slots=True)
class Update:
    """A checked SequenceUpdate: `token_ids` go at positions `start` and up."""

    key: SequenceKey
    start: int
    token_ids: list[int]
    sampling: SamplingOptions

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Refusal(Exception):
    """An item that will not run. The rest of its batch does."""

    def __init__(
        self, status: common_pb2.ItemStatus, detail: str = "", held: int | None = None
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.held = held  # Set when the worker has less than its ledger says.

    @classmethod
    def resend(cls, held: int) -> "Refusal":
        return cls(common_pb2.ITEM_STATUS_RESEND, held=held)

    @classmethod
    def invalid(cls, detail: object) -> "Refusal":
        return cls(common_pb2.ITEM_STATUS_INVALID, str(detail))

    @classmethod
    def no_room(cls) -> "Refusal":
        return cls(common_pb2.ITEM_STATUS_NO_ROOM)

    @classmethod
    def failed(cls, error: Exception) -> "Refusal":
        return cls(common_pb2.ITEM_STATUS_FAILED, f"{type(error).__name__}: {error}")


class Ledger:
    def __init__(self, max_length: int | None, on_release: Callable[[SequenceKey], None]) -> None:
        self._max_length = max_length
        self._on_release = on_release
        self._held: dict[SequenceKey, int] = {}

    def __len__(self) -> int:
        return len(self._held)

    def check(
        self, key: SequenceKey, message: common_pb2.SequenceUpdate, seen: set[SequenceKey]
    ) -> Update:
        """Raises Refusal unless the update fits. `seen` gathers the batch's sequences."""
        if key in seen:
            raise Refusal.invalid("a batch has at most one item for each sequence")
        seen.add(key)
        if not message.token_ids:
            raise Refusal.invalid("an update needs at least one token")
        if self._max_length and message.held + len(message.token_ids) > self._max_length:
            raise Refusal.invalid(f"the sequence would pass the limit of {self._max_length} tokens")
        if message.held > self._held.get(key, 0):
            raise Refusal(common_pb2.ITEM_STATUS_RESEND)
        try:
            sampling = SamplingOptions.from_proto(message.sampling)
        except ValueError as error:
            raise Refusal.invalid(error) from error
        return Update(key, message.held, list(message.token_ids), sampling)

    def look_up(
        self,
        stream: int,
        lookups: Iterable[common_pb2.PrefixLookup],
        restore: Callable[[SequenceKey, list[int]], int],
    ) -> list[common_pb2.ItemOutcome]:
        """`restore` starts a sequence from what is cached, and says how many tokens that is."""
        outcomes = []
        for lookup in lookups:
            key = SequenceKey(stream, lookup.sequence_id)
            outcomes.append(self.advance(key, restore(key, lookup.token_ids[: self._max_length])))
        return outcomes

    def advance(self, key: SequenceKey, held: int) -> common_pb2.ItemOutcome:
        self._held[key] = held
        return common_pb2.ItemOutcome(
            sequence_id=key.sequence_id, status=common_pb2.ITEM_STATUS_OK, held=held
        )

    def refuse(self, key: SequenceKey, refusal: Refusal) -> common_pb2.ItemOutcome:
        if refusal.status == common_pb2.ITEM_STATUS_FAILED:
            self.release(key.stream, [key.sequence_id])  # The step may have half-written it.
        elif refusal.held is not None:
            self._held[key] = refusal.held
        return common_pb2.ItemOutcome(
            sequence_id=key.sequence_id,
            status=refusal.status,
            held=self._held.get(key, 0),
            detail=str(refusal),
        )

    def release(self, stream: int, sequence_ids: Iterable[int]) -> None:
        for sequence_id in sequence_ids:
            key = SequenceKey(stream, sequence_id)
            self._held.pop(key, None)
            self._on_release(key)

    def release_stream(self, stream: int) -> None:
        self.release(stream, [key.sequence_id for key in self._held if key.stream == stream])
