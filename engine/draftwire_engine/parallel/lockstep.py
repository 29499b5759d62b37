"""Keeps ranks in step: rank 0 gives orders, and the others carry them out in turn.

An order that fails at the same point on every rank is just an error. Any other failure leaves some
rank in an exchange that will never finish, or with other KV than the rest, and so ends them all.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from draftwire.errors import DeviceLost, StartupError
from draftwire_engine.parallel.collectives import Collectives, join_store, open_store
from draftwire_engine.parallel.processes import one_line
from draftwire_engine.parallel.ranks import Ranks, Value
from draftwire_engine.parallel.shards import Shard

# How long a rank that failed waits to hear that the others did too.
_AGREEMENT_SECONDS = 3.0


class Followers(Protocol):
    channels: list[Connection]  # To rank 1, 2 and so on.

    def cause_of_loss(self) -> str | None:
        """Why a follower ended, if one has or does in a moment."""

    def abort(self, reason: str) -> NoReturn: ...


class _Failure(NamedTuple):
    kind: str
    exchanges: int


class _Member(Ranks):
    _collectives: Collectives

    def stack(self, x: Tensor) -> Tensor:
        return self._collectives.stack(x)

    def sum(self, x: Tensor) -> Tensor:
        return self._collectives.sum(x)

    def _failure(self, error: Exception) -> _Failure:
        return _Failure(type(error).__name__, self._collectives.exchanges)


class Leader(_Member):
    def __init__(self, followers: Followers) -> None:
        self.shard = Shard(0, 1 + len(followers.channels))
        self._followers = followers

    def connect(self, device: torch.device) -> None:
        store = open_store()
        self.share(store.port)
        self._collectives = Collectives(store, self.shard, device)

    def share(self, value: Value) -> list[Value]:
        try:
            values = [value, *(channel.recv() for channel in self._followers.channels)]
            self._tell(values)
        except (EOFError, OSError) as error:
            raise StartupError(self._followers.cause_of_loss() or "a rank ended") from error
        return values

    @contextmanager
    def together(self, order: str, *arguments: object) -> Iterator[None]:
        try:
            self._tell((order, arguments))
            yield
        except Exception as error:
            if isinstance(error, DeviceLost) or not self._all_had(self._failure(error)):
                self._followers.abort(f"rank 0 failed: {one_line(error)}")
            raise

    def _all_had(self, failure: _Failure) -> bool:
        with suppress(EOFError, OSError):
            self._tell(failure)
            channels = self._followers.channels
            return all(each.poll(_AGREEMENT_SECONDS) and each.recv() for each in channels)
        return False

    def _tell(self, message: object) -> None:
        for channel in self._followers.channels:
            channel.send(message)


class Follower(_Member):
    def __init__(self, shard: Shard, channel: Connection) -> None:
        self.shard, self._channel = shard, channel

    def connect(self, device: torch.device) -> None:
        self._collectives = Collectives(join_store(self.share(0)[0]), self.shard, device)

    def share(self, value: Value) -> list[Value]:
        self._channel.send(value)
        return list(self._channel.recv())

    def follow(self, orders: Mapping[str, Callable[..., object]]) -> NoReturn:
        """Raises when this rank must end."""
        while True:
            message = self._channel.recv()
            if isinstance(message, _Failure):
                self._channel.send(False)
                continue
            order, arguments = message
            try:
                orders[order](*arguments)
            except Exception as error:
                # The wait also lets rank 0 see first the end of a rank that caused this error.
                heard = self._channel.poll(_AGREEMENT_SECONDS) and self._channel.recv()
                if heard != self._failure(error):
                    raise
                self._channel.send(True)
