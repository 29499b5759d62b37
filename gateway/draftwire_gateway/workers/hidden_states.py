"""Holds the target's auxiliary hidden states until a draft head has read them."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from itertools import count

from draftwire.hidden_states import MAX_HIDDEN_STATE_BYTES

_MAX_HELD_BYTES = 128 << 20

Row = bytes | memoryview


@dataclass(slots=True)
class _Transfer:
    """A long prompt's rows, which arrive beside the target's later passes."""

    sequence_id: int
    rows_left: int


class HiddenStateBuffer:
    """A head reads each token with the row of the position before it.

    Any row may be missing, since the target can recompute it. A drafter that is no head has a
    `row_bytes` of zero, and never misses one.
    """

    def __init__(self, row_bytes: int = 0) -> None:
        self.row_bytes = row_bytes
        self.rows_in_a_message = MAX_HIDDEN_STATE_BYTES // row_bytes if row_bytes else sys.maxsize
        # The rows are keyed by sequence id, and then by position.
        self._rows: defaultdict[int, dict[int, Row]] = defaultdict(dict)
        self._transfers: dict[asyncio.Task[None], _Transfer] = {}
        self._small_views: list[tuple[int, range]] = []
        # Each value is where the latest recompute ended, and the sequence's length then.
        self._recomputed: dict[int, tuple[int, int]] = {}

    @property
    def is_full(self) -> bool:
        """Rows on their way count too, so that a slow transfer holds back further prefills."""
        rows = sum(map(len, self._rows.values()))
        rows += sum(each.rows_left for each in self._transfers.values())
        return rows * self.row_bytes > _MAX_HELD_BYTES

    def receive(
        self, sequence_id: int, rows: int, pieces: AsyncIterator[tuple[int, bytes]]
    ) -> None:
        """Adds each piece as it arrives, without waiting for it."""
        transfer = _Transfer(sequence_id, rows)

        async def read() -> None:
            async for start, data in pieces:
                transfer.rows_left -= len(self.add(sequence_id, start, memoryview(data)))

        self._transfers[task := asyncio.create_task(read())] = transfer
        task.add_done_callback(lambda _: self._transfers.pop(task, None))

    def rows_on_their_way(self, sequence_id: int) -> int:
        transfers = self._transfers.values()
        return sum(each.rows_left for each in transfers if each.sequence_id == sequence_id)

    async def wait_for_transfers(self) -> None:
        if self._transfers:
            await asyncio.wait(self._transfers)

    def cancel_transfers(self, sequence_id: int | None = None) -> None:
        """Cancels one sequence's, or all."""
        for task, transfer in list(self._transfers.items()):
            if sequence_id in (None, transfer.sequence_id):
                task.cancel()
                del self._transfers[task]

    def add(self, sequence_id: int, start: int, data: memoryview) -> range:
        size, rows = self.row_bytes, self._rows[sequence_id]
        positions = range(start, start + len(data) // size)
        for index, position in enumerate(positions):
            rows[position] = data[index * size : (index + 1) * size]
        if 2 * len(data) < memoryview(data.obj).nbytes:
            self._small_views.append((sequence_id, positions))
        return positions

    def copy_leftovers(self) -> None:
        """A view keeps its whole message alive, so unread rows from a small part are copied."""
        for sequence_id, positions in self._small_views:
            rows = self._rows.get(sequence_id, {})
            rows.update({at: bytes(rows[at]) for at in positions if at in rows})
        self._small_views.clear()

    def readable(self, sequence_id: int, start: int, end: int) -> int:
        """How many of the tokens from `start` to `end` have their rows, from the first on."""
        if not self.row_bytes:
            return end - start
        rows = self._rows.get(sequence_id, {})
        return next(at for at in count(start) if at >= end or (at and at - 1 not in rows)) - start

    def first_gap(self, sequence_id: int, start: int, end: int) -> range:
        """The first run of positions whose rows the tokens from `start` to `end` lack."""
        first = start + self.readable(sequence_id, start, end) - 1
        rows = self._rows.get(sequence_id, {})
        return range(first, next(at for at in count(first) if at >= end - 1 or at in rows))

    def roughly_missing(self, sequence_id: int, unread_tokens: int) -> int:
        rows = self._num_rows(sequence_id)
        return max(unread_tokens - 1 - rows, 0) if self.row_bytes else 0

    def rows_for(self, sequence_id: int, start: int, end: int) -> list[Row]:
        """The tokens must be readable. A sequence's first token has no row."""
        rows = self._rows[sequence_id]
        return [rows[position] for position in range(max(start - 1, 0), end - 1)]

    def note_read(self, sequence_id: int, tokens: int) -> None:
        """The last token's row is kept, as that token may be sent again."""
        if rows := self._rows.get(sequence_id):
            self._rows[sequence_id] = {at: row for at, row in rows.items() if at >= tokens - 2}

    def may_recompute(self, sequence_id: int, position: int, length: int) -> bool:
        """Rows that were recomputed and lost again wait until the sequence has grown by as many.
        So a drafter that keeps failing can at most double the target's work."""
        end, length_then = self._recomputed.get(sequence_id, (0, 0))
        return position >= end or length >= length_then + end

    def add_recomputed(self, sequence_id: int, start: int, data: bytes, length: int) -> None:
        if data:
            positions = self.add(sequence_id, start, memoryview(data))
            self._recomputed[sequence_id] = positions.stop, length

    def release(self, sequence_id: int) -> None:
        self.cancel_transfers(sequence_id)
        self._rows.pop(sequence_id, None)
        self._recomputed.pop(sequence_id, None)

    def trim(self) -> None:
        while self.is_full:
            receiving = (each.sequence_id for each in self._transfers.values())
            largest = max([*self._rows, *receiving], key=self._num_rows)
            self.cancel_transfers(largest)
            self._rows.pop(largest, None)

    def _num_rows(self, sequence_id: int) -> int:
        return len(self._rows.get(sequence_id, ())) + self.rows_on_their_way(sequence_id)
