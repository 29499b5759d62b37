"""Keeps long prompts' hidden states until their gateway reads them, beside its Verify stream."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.v1 import target_pb2
from draftwire.worker.sequence_table import SequenceKey

# One stream's unread rows may take this much. A gateway stops prefilling well before that.
_MAX_UNREAD_BYTES = 256 << 20
# A response with tokens never waits behind more than one piece's serialization.
_PIECE_BYTES = 1 << 20


@dataclass(slots=True)
class _Transfer:
    key: SequenceKey
    start: int
    rows: Tensor  # [positions, bytes], on the host.
    copied: torch.cuda.Event | None  # On a GPU, `rows` is valid once this has completed.


class Transfers:
    """The model thread adds and releases, and the event loop reads. Each use of the dictionary
    is one atomic operation, so they need no lock."""

    def __init__(self, device: torch.device) -> None:
        self._by_ticket: dict[bytes, _Transfer] = {}
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def unread_bytes(self, stream: int) -> int:
        transfers = self._by_ticket.copy().values()
        return sum(each.rows.nbytes for each in transfers if each.key.stream == stream)

    def add(
        self, key: SequenceKey, start: int, rows: Tensor, message: target_pb2.AuxTransfer
    ) -> None:
        """Fills in the message, unless the stream has left too much unread. It does not wait."""
        if self.unread_bytes(key.stream) + rows.nbytes > _MAX_UNREAD_BYTES:
            return
        rows, copied = rows.view(torch.uint8), None
        if stream := self._copy_stream:  # The next pass runs beside the copy.
            host = torch.empty(rows.shape, dtype=torch.uint8, pin_memory=True)
            stream.wait_stream(torch.cuda.current_stream(rows.device))
            rows.record_stream(stream)
            with torch.cuda.stream(stream):
                rows = host.copy_(rows, non_blocking=True)
            copied = stream.record_event()
        message.ticket = secrets.token_bytes(16)
        message.start, message.end = start, start + len(rows)
        self._by_ticket[message.ticket] = _Transfer(key, start, rows, copied)

    def release(self, key: SequenceKey) -> None:
        for ticket, transfer in self._by_ticket.copy().items():
            if transfer.key == key:
                self._by_ticket.pop(ticket, None)

    async def read(self, ticket: bytes) -> AsyncGenerator[target_pb2.ReadAuxTransferResponse, None]:
        """It keeps no rows between pieces, so a release frees them even if the reader is stuck."""
        try:
            if copied := self._copied(ticket):
                await asyncio.to_thread(copied.synchronize)
            first = 0
            while found := self._piece(ticket, first):
                piece, first = found
                yield piece
        finally:
            self._by_ticket.pop(ticket, None)

    def _copied(self, ticket: bytes) -> torch.cuda.Event | None:
        transfer = self._by_ticket.get(ticket)
        return transfer.copied if transfer else None

    def _piece(
        self, ticket: bytes, first: int
    ) -> tuple[target_pb2.ReadAuxTransferResponse, int] | None:
        """Returns the piece that starts at row `first`, and the row after it."""
        if not (transfer := self._by_ticket.get(ticket)) or first >= len(transfer.rows):
            return None
        end = first + max(_PIECE_BYTES // transfer.rows.shape[1], 1)
        rows = transfer.rows[first:end].numpy().tobytes()
        return target_pb2.ReadAuxTransferResponse(start=transfer.start + first, rows=rows), end
