"""Keeps a stream to a worker open: checks who answers, and reconnects when it ends."""

import asyncio
import logging
from abc import ABC, abstractmethod
from typing import Generic

import grpc

from draftwire.rpc import worker_channel
from draftwire_gateway.stream import BatchStream, ResponseT

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_RETRY_REFUSED_SECONDS = 2.0


class Mismatch(Exception):
    """The worker that answered is not one that this gateway can use."""


class WorkerLink(ABC, Generic[ResponseT]):
    role: str

    def __init__(self, address: str) -> None:
        self.address = address
        self._channel = worker_channel(address)
        self._stream: BatchStream[ResponseT] | None = None
        self.refusal: str | None = None  # Why the latest worker was refused, if it was.
        self.changed = asyncio.Condition()

    @property
    def stream(self) -> BatchStream[ResponseT] | None:
        """A new stream means a worker that holds none of our sequences."""
        return self._stream if self._stream and self._stream.is_open else None

    @abstractmethod
    async def _connect(self) -> BatchStream[ResponseT]:
        """Waits for the worker and opens a stream to it, or raises Mismatch."""

    async def settled(self) -> None:
        """Waits until a worker is connected or has been refused."""
        async with self.changed:
            await self.changed.wait_for(lambda: self.stream or self.refusal)

    async def maintain(self) -> None:
        try:
            while True:
                await self._hold_one_stream()
                await asyncio.sleep(_RETRY_REFUSED_SECONDS if self.refusal else _RETRY_SECONDS)
        finally:
            await self._channel.close()

    async def _hold_one_stream(self) -> None:
        try:
            stream = await self._connect()
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                await self._refuse(f"it is not a {self.role} service")
            return
        except Mismatch as mismatch:
            await self._refuse(str(mismatch))
            return
        if self._stream:
            logger.info("the %s at %s is back", self.role, self.address)
        self._stream, self.refusal = stream, None
        await self._announce()
        cause = await stream.ended()
        logger.warning("lost the %s at %s: %r", self.role, self.address, cause)
        await self._announce()

    async def _refuse(self, reason: str) -> None:
        self.refusal = f"cannot use the {self.role} at {self.address}: {reason}"
        await self._announce()

    async def _announce(self) -> None:
        async with self.changed:
            self.changed.notify_all()
