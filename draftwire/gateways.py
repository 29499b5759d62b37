"""A client's gateways, and when a call that failed goes on at the next one."""

import asyncio
import random
import time
from collections.abc import Awaitable, Sequence
from typing import Any, cast

import grpc
from opentelemetry import propagate

from draftwire.errors import DraftwireError
from draftwire.rpc import DO_NOT_RETRY, QUICK_RECONNECTS, keepalive
from draftwire.v1 import gateway_pb2_grpc

# A server that stops cancels its calls.
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_PAUSE_SECONDS = 0.2  # After each gateway has had its try.
# Not for good, or a rolling restart would leave every client at one gateway.
_AWAY_SECONDS = 5
# A request that gateways take up and then never answer may be what ends them.
_MAX_FRUITLESS_STARTS = 4
# Or every client of a name would connect to its first address.
_SHUFFLED = '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}'


class Gateways:
    """A client's calls start at its home, which is drawn at random, unless one just failed."""

    def __init__(
        self,
        api: Any,  # grpc or grpc.aio
        addresses: str | Sequence[str],
        api_key: str | None,
        credentials: grpc.ChannelCredentials | None,
        resume_timeout: float,
    ) -> None:
        names = [addresses] if isinstance(addresses, str) else list(addresses)
        if not names:
            raise ValueError("a client needs at least one address")
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError("an API key has only printable ASCII characters")
        self.channels = [
            api.secure_channel(name, credentials, _channel_options(name))
            if credentials
            else api.insecure_channel(name, _channel_options(name))
            for name in random.SystemRandom().sample(names, len(names))
        ]
        self.stubs = [gateway_pb2_grpc.GatewayServiceStub(each) for each in self.channels]
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self.resume_timeout = resume_timeout
        self.has_answered = self.is_closed = False
        self._stand_in, self._home_at = 0, 0.0

    @property
    def current(self) -> int:
        return self._stand_in if time.monotonic() < self._home_at else 0

    def pass_over(self, failed: int) -> int:
        self._stand_in = following = (failed + 1) % len(self.stubs)
        self._home_at = time.monotonic() + _AWAY_SECONDS
        return following


class Attempts:
    """The tries at one call."""

    def __init__(self, gateways: Gateways, timeout: float | None = None) -> None:
        self._gateways, self._at = gateways, gateways.current
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._headers = dict(gateways.headers)
        propagate.inject(self._headers)
        self._failures = self._fruitless_starts = 0  # Since the last token.
        self._has_started = False
        self._give_up_at: float | None = None  # Counted from the loss of a call that had started.

    def call(self, method: str, request: object) -> Any:
        if self._gateways.is_closed:
            raise DraftwireError(grpc.StatusCode.CANCELLED, "the client is closed")
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        return getattr(self._gateways.stubs[self._at], method)(
            request, timeout=timeout, metadata=tuple(self._headers.items())
        )

    def note_start(self) -> None:
        self._gateways.has_answered = self._has_started = True
        self._fruitless_starts += 1
        self._give_up_at = None

    def note_tokens(self) -> None:
        self._failures = self._fruitless_starts = 0

    def move_on(self, error: grpc.RpcError) -> float:
        """Returns the seconds to pause before the next try, or raises DraftwireError."""
        gateways, now, count = self._gateways, time.monotonic(), len(self._gateways.stubs)
        failure = DraftwireError(error.code(), error.details() or error.code().name)
        # A full queue turns a new request away, but must not end one that is under way.
        must_wait = self._has_started and error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        may_go_on = error.code() in _BROKEN or must_wait
        if not may_go_on or self._fruitless_starts >= _MAX_FRUITLESS_STARTS:
            raise failure from error
        if self._give_up_at is None:
            self._give_up_at = now + gateways.resume_timeout
        self._failures += 1
        self._at = gateways.pass_over(self._at)
        if self._failures < count:
            return 0
        # A wrong address or certificate should not take the whole timeout to show.
        is_refused = DO_NOT_RETRY in list(cast(Any, error.trailing_metadata()) or ())
        if is_refused or not gateways.has_answered or now >= self._give_up_at:
            raise failure from error
        return 0 if self._failures % count else _PAUSE_SECONDS


def _channel_options(address: str) -> list[tuple[str, Any]]:
    # gRPC would send even loopback traffic to the environment's HTTP proxy.
    is_local = address.startswith(("127.", "localhost:", "[::1]:"))
    return [
        *keepalive(2_000, 4_000),
        *QUICK_RECONNECTS,
        ("grpc.service_config", _SHUFFLED),
        # Or a new client would inherit another's failure to connect, until that one tries again.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", int(not is_local)),
        ("grpc.max_receive_message_length", -1),  # A long prompt's logprobs come in one message.
    ]


async def reply_to(call: Awaitable[Any]) -> Any:
    """grpc.aio raises CancelledError for a cancelled call too, in a task that nobody cancelled."""
    try:
        return await call
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        cause = "the call was cancelled, or its client closed"
        raise DraftwireError(grpc.StatusCode.CANCELLED, cause) from None
