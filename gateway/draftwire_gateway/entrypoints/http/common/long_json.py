"""Writes JSON of any length without blocking the event loop.

A thread would not do: the encoder holds the GIL for a whole call.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.json_wire import Json, to_json

# With 20 top logprobs each, this many take a millisecond or two.
POSITIONS_A_TURN = 32
BYTES_A_WRITE = 256 << 10

Positions = Sequence[gateway_pb2.Logprobs]


@dataclass(frozen=True)
class Written:
    """A value that is JSON already. Values that repeat a piece share its bytes."""

    pieces: Sequence[bytes]


class Pacer:
    """Lets other requests run between the slices of one reply, however many prompts it has."""

    def __init__(self) -> None:
        self._positions = 0
        self._turn = asyncio.Lock()

    async def before(self, positions: int) -> None:
        self._positions += positions
        if self._positions >= POSITIONS_A_TURN:
            async with self._turn:
                await asyncio.sleep(0)
                self._positions = 0

    async def columns(
        self, positions: Positions, convert: Callable[[Positions], Json]
    ) -> dict[str, list[bytes]]:
        """`convert` gives named lists. Each comes back as runs of items, for `array`."""
        columns: dict[str, list[bytes]] = {name: [] for name in convert([])}
        for start in range(0, len(positions), POSITIONS_A_TURN):
            await self.before(POSITIONS_A_TURN)
            for name, column in convert(positions[start : start + POSITIONS_A_TURN]).items():
                columns[name].append(inside(column))
        return columns


def inside(value: str | list[object]) -> bytes:
    """Returns a value's JSON without its quotes or brackets."""
    return to_json(value)[1:-1].encode()


def array(runs: Iterable[bytes]) -> Written:
    separated = [piece for run in runs for piece in (b",", run)]
    return Written([b"[", *separated[1:], b"]"])


def pieces_of(value: object) -> Iterator[bytes]:
    """Yields the JSON of a value whose dicts may hold Written ones."""
    if isinstance(value, Written):
        yield from value.pieces
    elif isinstance(value, dict) and value:
        for index, (name, member) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(name)}:".encode()
            yield from pieces_of(member)
        yield b"}"
    else:
        yield to_json(value).encode()


def writes(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Joins pieces to a size that is worth a write, and quick to copy."""
    pending = bytearray()
    for piece in pieces:
        pending += piece
        if len(pending) >= BYTES_A_WRITE:
            yield bytes(pending)
            pending.clear()
    if pending:
        yield bytes(pending)
