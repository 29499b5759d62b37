"""A worker's record of how much of each sequence it holds, and the checks on updates to it."""

from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from draftwire.sampling import SamplingOptions
from draftwire.v1 import common_pb2

# Without a cap, one message could hold millions of entries and stall every stream.
MAX_BATCH_ENTRIES = 8192
MAX_LOOKUP_TOKENS = 1 << 23  # A request's lookups find nothing past this many tokens.
MAX_SEQUENCES = 1 << 16  # An empty sequence takes no KV, so KV does not limit them.
_MAX_CACHED_SAMPLING_BYTES = 1024


class SequenceKey(NamedTuple):
    """Gateways number their sequences independently, so an id belongs to its stream."""

    stream: int
    sequence_id: int


@dataclass(slots=True)
class Update:
    """A checked SequenceUpdate: `token_ids` go at positions `start` and up."""

    key: SequenceKey
    start: int
    token_ids: list[int]
    sampling: SamplingOptions
    cache_salt: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Refusal(Exception):
    """An item that will not run. The rest of its batch does."""

    def __init__(
        self,
        status: common_pb2.ItemStatus,
        detail: str = "",
        num_computed_tokens: int | None = None,
    ) -> None:
        super().__init__(detail)
        self.status = status
        # It is set when the worker has computed fewer tokens than the table says.
        self.num_computed_tokens = num_computed_tokens

    @classmethod
    def resend(cls, num_computed_tokens: int) -> "Refusal":
        return cls(common_pb2.ITEM_STATUS_RESEND, num_computed_tokens=num_computed_tokens)

    @classmethod
    def invalid(cls, detail: object) -> "Refusal":
        return cls(common_pb2.ITEM_STATUS_INVALID, str(detail))

    @classmethod
    def no_room(cls) -> "Refusal":
        return cls(common_pb2.ITEM_STATUS_NO_ROOM)

    @classmethod
    def failed(cls, error: Exception) -> "Refusal":
        return cls(common_pb2.ITEM_STATUS_FAILED, f"{type(error).__name__}: {error}")


def check_token_ids(token_ids: Iterable[int], vocab_size: int) -> None:
    if max(token_ids, default=0) >= vocab_size:
        raise Refusal.invalid(f"token ids must be below {vocab_size}")


def refuse_oversized(**lists: Sized) -> common_pb2.ItemOutcome | None:
    """Returns one outcome for a whole request, if any of these lists in it is too long."""
    for name, entries in lists.items():
        if len(entries) > MAX_BATCH_ENTRIES:
            detail = f"a request has at most {MAX_BATCH_ENTRIES} {name}, not {len(entries)}"
            return common_pb2.ItemOutcome(status=common_pb2.ITEM_STATUS_INVALID, detail=detail)
    return None


class SequenceTable:
    def __init__(
        self, max_length: int, vocab_size: int, on_release: Callable[[SequenceKey], None]
    ) -> None:
        self._max_length, self._vocab_size = max_length, vocab_size
        self._on_release = on_release
        self._computed: dict[SequenceKey, int] = {}

    def __len__(self) -> int:
        return len(self._computed)

    def check(
        self,
        key: SequenceKey,
        message: common_pb2.SequenceUpdate,
        seen: set[SequenceKey],
        free_rows: int,
    ) -> Update:
        """Raises Refusal or ValueError. `seen` gathers the batch's sequences."""
        if key in seen:
            raise Refusal.invalid("a batch has at most one item for each sequence")
        seen.add(key)
        num_computed_tokens, token_ids = message.num_computed_tokens, message.token_ids
        if not token_ids:
            raise Refusal.invalid("an update needs at least one token")
        if num_computed_tokens + len(token_ids) > self._max_length:
            raise Refusal.invalid(f"the sequence would pass the limit of {self._max_length} tokens")
        if num_computed_tokens > self._computed.get(key, 0):
            raise Refusal(common_pb2.ITEM_STATUS_RESEND)
        if len(token_ids) > free_rows:
            raise Refusal.no_room()
        sampling = _read_sampling(message.sampling)
        return Update(
            key, num_computed_tokens, self._admit(key, token_ids[:]), sampling, _salt(message)
        )

    def look_up(
        self,
        stream: int,
        lookups: Sequence[common_pb2.PrefixLookup],
        restore: Callable[[SequenceKey, list[int], int], int],
    ) -> list[common_pb2.ItemOutcome]:
        """`restore` starts a sequence from what is cached, and says how many tokens that is."""
        outcomes, spare_tokens = [], MAX_LOOKUP_TOKENS
        for lookup in lookups[:]:
            key = SequenceKey(stream, lookup.sequence_id)
            token_ids = lookup.token_ids[: min(self._max_length, spare_tokens)]
            spare_tokens -= len(token_ids)
            try:
                num_computed_tokens = restore(key, self._admit(key, token_ids), _salt(lookup))
                outcomes.append(self.advance(key, num_computed_tokens))
            except Refusal as refusal:
                outcomes.append(self.refuse(key, refusal))
        return outcomes

    def advance(self, key: SequenceKey, num_computed_tokens: int) -> common_pb2.ItemOutcome:
        self._computed[key] = num_computed_tokens
        return common_pb2.ItemOutcome(
            sequence_id=key.sequence_id,
            status=common_pb2.ITEM_STATUS_OK,
            num_computed_tokens=num_computed_tokens,
        )

    def refuse(self, key: SequenceKey, cause: Refusal | ValueError) -> common_pb2.ItemOutcome:
        refusal = cause if isinstance(cause, Refusal) else Refusal.invalid(cause)
        if refusal.status == common_pb2.ITEM_STATUS_FAILED:
            self._release(key)  # The step may have half-written it.
        elif refusal.num_computed_tokens is not None:
            self._computed[key] = refusal.num_computed_tokens
        return common_pb2.ItemOutcome(
            sequence_id=key.sequence_id,
            status=refusal.status,
            num_computed_tokens=self._computed.get(key, 0),
            detail=str(refusal),
        )

    def release(self, stream: int, sequence_ids: Sequence[int]) -> None:
        for sequence_id in sequence_ids[:MAX_SEQUENCES]:
            self._release(SequenceKey(stream, sequence_id))

    def release_stream(self, stream: int) -> None:
        for key in [key for key in self._computed if key.stream == stream]:
            self._release(key)

    def _release(self, key: SequenceKey) -> None:
        self._computed.pop(key, None)
        self._on_release(key)

    def _admit(self, key: SequenceKey, token_ids: list[int]) -> list[int]:
        if key not in self._computed and len(self._computed) >= MAX_SEQUENCES:
            raise Refusal.no_room()
        check_token_ids(token_ids, self._vocab_size)
        return token_ids


def _salt(message: common_pb2.SequenceUpdate | common_pb2.PrefixLookup) -> int:
    """An adapter changes the KV, of a head as well as of the target."""
    return (
        int.from_bytes(message.cache_salt[:32])
        | int.from_bytes(message.adapter.encode()[:32]) << 256
    )


def _read_sampling(message: common_pb2.SamplingOptions) -> SamplingOptions:
    """A sequence sends the same options in every step, so the usual small ones are cached."""
    if len(serialized := message.SerializeToString()) > _MAX_CACHED_SAMPLING_BYTES:
        return SamplingOptions.from_proto(message)
    return _parse_sampling(serialized)


@lru_cache(maxsize=1024)
def _parse_sampling(serialized: bytes) -> SamplingOptions:
    return SamplingOptions.from_proto(common_pb2.SamplingOptions.FromString(serialized))
