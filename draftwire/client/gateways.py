"""A client's gateways, and the rules for failing over among them."""

import asyncio
import random
import time
from collections.abc import Awaitable, Sequence
from typing import Any, cast

import grpc
from opentelemetry import propagate

from draftwire.channels import DO_NOT_RETRY, QUICK_RECONNECTS, keepalive
from draftwire.errors import DraftwireError
from draftwire.v1 import gateway_pb2_grpc

# A server that stops cancels its calls.
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_PAUSE_SECONDS = 0.2  # The client waits this long each time that all gateways have failed.
# A client then returns to its first gateway. Otherwise a rolling restart would gather all on one.
_FALLBACK_SECONDS = 5
# A request that keeps starting and never gets a token may be what crashes the gateways.
_MAX_STARTS_WITHOUT_TOKENS = 4
# Without shuffling, every client of a DNS name would connect to that name's first address.
_SHUFFLED = '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}'


class Gateways:
    """Calls start at one gateway, chosen at random, or at a fallback shortly after a failure."""

    def __init__(
        self,
        api: Any,  # This is grpc or grpc.aio.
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
        self._fallback, self._fallback_until = 0, 0.0

    @property
    def current(self) -> int:
        return self._fallback if time.monotonic() < self._fallback_until else 0

    def pass_over(self, failed: int) -> int:
        self._fallback = following = (failed + 1) % len(self.stubs)
        self._fallback_until = time.monotonic() + _FALLBACK_SECONDS
        return following


class Attempts:
    """The retry state of one call."""

    def __init__(self, gateways: Gateways, timeout: float | None = None) -> None:
        self._gateways, self._at = gateways, gateways.current
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._headers = dict(gateways.headers)
        propagate.inject(self._headers)
        self._failures = self._starts_without_tokens = 0  # Each token resets these.
        self._has_started = False
        self._give_up_at: float | None = None  # A failure sets this, and a start clears it.

    def call(self, method: str, request: object) -> Any:
        if self._gateways.is_closed:
            raise DraftwireError(grpc.StatusCode.CANCELLED, "the client is closed")
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        return getattr(self._gateways.stubs[self._at], method)(
            request, timeout=timeout, metadata=tuple(self._headers.items())
        )

    def note_start(self) -> None:
        self._gateways.has_answered = self._has_started = True
        self._starts_without_tokens += 1
        self._give_up_at = None

    def note_tokens(self) -> None:
        self._failures = self._starts_without_tokens = 0

    def move_on(self, error: grpc.RpcError) -> float:
        """Returns the seconds to pause before the next try, or raises DraftwireError."""
        gateways, now, count = self._gateways, time.monotonic(), len(self._gateways.stubs)
        failure = DraftwireError(error.code(), error.details() or error.code().name)
        # A full queue rejects a new request, but must not end one that is being resumed.
        must_wait = self._has_started and error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        may_go_on = error.code() in _BROKEN or must_wait
        if not may_go_on or self._starts_without_tokens >= _MAX_STARTS_WITHOUT_TOKENS:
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
        # With the global pool, a new client would inherit another's reconnect backoff.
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
