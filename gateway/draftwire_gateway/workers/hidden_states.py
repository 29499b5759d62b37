"""Holds the target's features, undecoded, until the drafter reads the tokens that they go with."""

import sys
from collections import defaultdict
from itertools import count

from draftwire.hidden_states import MAX_HIDDEN_STATE_BYTES
from draftwire.v1 import common_pb2

_MAX_HELD_BYTES = 128 << 20


class HeldFeatures:
    """A token goes to the drafter with the row of the position before it.

    Any row may be missing, since the target can make it again. With no `row_bytes` the drafter
    needs none, and so none is ever missing.
    """

    def __init__(self, row_bytes: int = 0) -> None:
        self._row_bytes = row_bytes
        self.rows_in_a_message = MAX_HIDDEN_STATE_BYTES // row_bytes if row_bytes else sys.maxsize
        self._rows: defaultdict[int, dict[int, bytes]] = defaultdict(dict)  # By sequence, position.
        # Where a sequence's latest recall ended, and how long the sequence was.
        self._recalled: dict[int, tuple[int, int]] = {}

    @property
    def are_wanted(self) -> bool:
        return bool(self._row_bytes)

    @property
    def is_full(self) -> bool:
        return sum(map(len, self._rows.values())) * self._row_bytes > _MAX_HELD_BYTES

    def add(self, sequence_id: int, features: common_pb2.Features) -> None:
        if (size := self._row_bytes) and (data := features.rows):
            for index in range(len(data) // size):
                self._rows[sequence_id][features.start + index] = data[
                    index * size : (index + 1) * size
                ]

    def readable(self, sequence_id: int, start: int, end: int) -> int:
        """How many of the tokens from `start` to `end` can go out, from the first on."""
        if not self._row_bytes:
            return end - start
        rows = self._rows.get(sequence_id, {})
        return next(at for at in count(start) if at >= end or (at and at - 1 not in rows)) - start

    def first_gap(self, sequence_id: int, start: int, end: int) -> range:
        """The first run of positions whose rows those tokens lack."""
        first, rows = (
            start + self.readable(sequence_id, start, end) - 1,
            self._rows.get(sequence_id, {}),
        )
        return range(first, next(at for at in count(first) if at >= end - 1 or at in rows))

    def roughly_missing(self, sequence_id: int, unread_tokens: int) -> int:
        return (
            max(unread_tokens - 1 - len(self._rows.get(sequence_id, ())), 0)
            if self._row_bytes
            else 0
        )

    def write(self, sequence_id: int, start: int, end: int, into: common_pb2.Features) -> None:
        """For readable tokens."""
        if self._row_bytes:
            rows, into.start = self._rows[sequence_id], max(start - 1, 0)
            into.rows = b"".join([rows[position] for position in range(into.start, end - 1)])

    def note_read(self, sequence_id: int, tokens: int) -> None:
        """The last token's row is kept, as that token may be sent again."""
        if rows := self._rows.get(sequence_id):
            self._rows[sequence_id] = {at: row for at, row in rows.items() if at >= tokens - 2}

    def may_recall(self, sequence_id: int, position: int, length: int) -> bool:
        """Rows that were recalled and lost again wait until the sequence has grown by as many. So
        a drafter that keeps failing can at most double the target's work."""
        end, length_then = self._recalled.get(sequence_id, (0, 0))
        return position >= end or length >= length_then + end

    def add_recalled(self, sequence_id: int, features: common_pb2.Features, length: int) -> None:
        if self._row_bytes and features.rows:
            self.add(sequence_id, features)
            self._recalled[sequence_id] = (
                features.start + len(features.rows) // self._row_bytes,
                length,
            )

    def release(self, sequence_id: int) -> None:
        self._rows.pop(sequence_id, None)
        self._recalled.pop(sequence_id, None)

    def trim(self) -> None:
        while self.is_full:
            del self._rows[max(self._rows, key=lambda each: len(self._rows[each]))]
