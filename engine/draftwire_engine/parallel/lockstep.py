"""Keeps ranks in step: rank 0 broadcasts each call, like vLLM's `collective_rpc`.

A call that raises at the same point on every rank is an ordinary error. Any other failure leaves a
rank in a collective that will never finish, or with different KV, and so ends all the ranks.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from draftwire.errors import DeviceLost, StartupError
from draftwire_engine.parallel.collectives import TIMEOUT, Collectives, join_store, open_store
from draftwire_engine.parallel.experts import exchange_rows
from draftwire_engine.parallel.processes import one_line
from draftwire_engine.parallel.ranks import Adder, Ranks, Value
from draftwire_engine.parallel.shards import Shard
from draftwire_engine.platform.device import synchronize

# A rank that failed waits this long to hear that the others did too.
_AGREEMENT_SECONDS = 3.0


class Followers(Protocol):
    channels: list[Connection]  # They lead to ranks 1, 2 and so on.
    replay_deadline: float  # Once time.monotonic() passes it, all the ranks are ended.

    def cause_of_loss(self) -> str | None:
        """Says why a follower exited, if one has. It waits briefly for one that is exiting."""

    def abort(self, reason: str) -> NoReturn: ...


class _Failure(NamedTuple):
    kind: str
    exchanges: int  # The count of collectives so far tells where in the call it failed.


class _Member(Ranks):
    _collectives: Collectives
    _row_counts: Sequence[int] = ()

    def stack(self, x: Tensor) -> Tensor:
        return x[None] if self.dp_attention else self._collectives.stack(x)

    def sum(self, x: Tensor) -> Tensor:
        return x if self.dp_attention else self._collectives.sum(x)

    def exchange_rows(self, experts: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if not self.dp_attention:
            return experts(*inputs)
        counts = self._row_counts or [len(inputs[0])] * self.group.size
        return exchange_rows(self._collectives, counts, experts, inputs)

    @contextmanager
    def with_rows(self, counts: Sequence[int]) -> Iterator[None]:
        self._row_counts = counts
        try:
            yield
        finally:
            self._row_counts = ()

    def gather(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        sent = [len(x)] + [0] * (len(counts) - 1)
        received = [0] * len(counts) if self.group.rank else counts
        if not sum(counts) * math.prod(x.shape[1:]):  # Then no rank has anything to send.
            return x.new_empty((sum(received), *x.shape[1:]))
        return self._collectives.all_to_all(x, sent, received)

    def _failure(self, error: Exception) -> _Failure:
        return _Failure(type(error).__name__, self._collectives.exchanges)


class Leader(_Member):
    def __init__(self, followers: Followers, dp_attention: bool = False) -> None:
        self.group, self.dp_attention = Shard(0, 1 + len(followers.channels)), dp_attention
        self._followers = followers

    def connect(self, device: torch.device, add: Adder) -> None:
        self._device = device
        store = open_store()
        self.share(store.port)
        self._collectives = Collectives(store, self.group, device, add)

    def share(self, value: Value) -> list[Value]:
        try:
            values = [value, *(channel.recv() for channel in self._followers.channels)]
            self._broadcast(values)
        except (EOFError, OSError) as error:
            raise StartupError(self._followers.cause_of_loss() or "a rank ended") from error
        return values

    def replay(self, graph: Callable[[], Value]) -> Value:
        """torch's NCCL watchdog does not track captured collectives, so they are timed here."""
        self._followers.replay_deadline = time.monotonic() + TIMEOUT.total_seconds()
        try:
            outputs = graph()
            synchronize(self._device)
        finally:
            self._followers.replay_deadline = math.inf
        return outputs

    @contextmanager
    def together(self, method: str, *arguments: object) -> Iterator[None]:
        try:
            self._broadcast((method, arguments))
            yield
        except Exception as error:
            if isinstance(error, DeviceLost) or not self._all_failed_alike(self._failure(error)):
                self._followers.abort(f"rank 0 failed: {one_line(error)}")
            raise

    def _all_failed_alike(self, failure: _Failure) -> bool:
        with suppress(EOFError, OSError):
            self._broadcast(failure)
            channels = self._followers.channels
            return all(each.poll(_AGREEMENT_SECONDS) and each.recv() for each in channels)
        return False

    def _broadcast(self, message: object) -> None:
        for channel in self._followers.channels:
            channel.send(message)


class Follower(_Member):
    def __init__(self, group: Shard, channel: Connection, dp_attention: bool = False) -> None:
        self.group, self._channel, self.dp_attention = group, channel, dp_attention

    def connect(self, device: torch.device, add: Adder) -> None:
        self._collectives = Collectives(join_store(self.share(0)[0]), self.group, device, add)

    def share(self, value: Value) -> list[Value]:
        self._channel.send(value)
        return list(self._channel.recv())

    def follow(self, methods: Mapping[str, Callable[..., object]]) -> NoReturn:
        """Runs rank 0's calls, and raises when this rank must exit."""
        while True:
            message = self._channel.recv()
            if isinstance(message, _Failure):
                self._channel.send(False)
                continue
            method, arguments = message
            try:
                methods[method](*arguments)
            except Exception as error:
                # If another rank's exit caused this error, the wait lets rank 0 name that rank.
                heard = self._channel.poll(_AGREEMENT_SECONDS) and self._channel.recv()
                if heard != self._failure(error):
                    raise
                self._channel.send(True)
