"""What a benchmark sees of a server, whichever protocol it speaks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import click

from draftwire.tls import Tls
from draftwire_cli.prompts import BenchPrompt
from draftwire_cli.timing import Stopwatch

CONNECT_SECONDS = 10
WARM_UP = BenchPrompt("warm-up", "Count to ten.", 0)

# Request fields that have the same name over gRPC and HTTP.
Options = Mapping[str, Any]


def is_http(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))


def printable(text: str) -> str:
    """Keeps control characters in a file's or a server's text from reaching the terminal."""
    return text if text.isprintable() else ascii(text)


class RequestFailed(click.ClickException):
    """`kind` is what failures are counted by, such as "UNAVAILABLE" or "HTTP 429"."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(printable(message[:500]))
        self.kind = kind


@dataclass(frozen=True)
class Served:
    """A field is None if the protocol does not report it."""

    model: str
    drafter: str | None = None
    kernels: str | None = None
    simulated_acceptance: float | None = None

    def __str__(self) -> str:
        if self.kernels is None:
            return printable(self.model)
        return printable(f"{self.model} on {self.kernels}, drafter: {self.drafter or 'none'}")


@dataclass(frozen=True)
class Speculation:
    """See SpeculationCounts in gateway.proto."""

    rounds: int
    acceptance_histogram: tuple[int, ...]
    draft_seconds: float
    verify_seconds: float


@dataclass(frozen=True)
class Measurement:
    group: str
    stopwatch: Stopwatch
    text: str
    tokens: int
    prompt_tokens: int
    cached_tokens: int | None
    speculation: Speculation | None  # Only draftwire reports it.


@dataclass(frozen=True)
class Access:
    address: str
    timeout: float | None = None  # Each whole answer may take this many seconds.
    api_key: str | None = None
    tls: Tls | None = None


class Server(Protocol):
    served: Served
    can_switch_speculation: bool

    async def measure(
        self, prompt: BenchPrompt, options: Options, stopwatch: Stopwatch
    ) -> Measurement:
        """Streams one answer, or raises RequestFailed."""
