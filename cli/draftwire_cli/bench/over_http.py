"""Measures answers from an OpenAI-compatible server, ours or another.

This uses aiohttp because httpx's pool does work quadratic in its connections for each request,
which at hundreds of streams would be what is measured.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from urllib.parse import urlsplit

import aiohttp
from aiohttp.http import HttpProcessingError
from pydantic import ValidationError

from draftwire_cli.bench.openai_events import Event, Metrics, Models
from draftwire_cli.bench.server import (
    CONNECT_SECONDS,
    WARM_UP,
    Access,
    Measurement,
    Options,
    RequestFailed,
    Served,
    Speculation,
)
from draftwire_cli.prompts import BenchPrompt
from draftwire_cli.timing import Stopwatch

_CHAT_REFUSED = ("HTTP 400", "HTTP 404", "HTTP 422")


class HttpServer:
    def __init__(self, session: aiohttp.ClientSession, base_url: str, model: str) -> None:
        self._session, self._base_url, self._chat = session, base_url, True
        self.served = Served(model)
        self.can_switch_speculation = False

    async def probe(self) -> None:
        """Finds out what /v1/models does not say: whether it chats, and whether it is ours."""
        for chat in (True, False):
            self._chat = chat
            try:
                answer = await self.measure(WARM_UP, {"max_tokens": 1}, Stopwatch())
            except RequestFailed as error:
                if error.kind not in _CHAT_REFUSED:
                    break
            else:
                self.can_switch_speculation = answer.speculation is not None
                return
        self._chat = True  # The run's own requests will report what is wrong.

    async def measure(
        self, prompt: BenchPrompt, options: Options, stopwatch: Stopwatch
    ) -> Measurement:
        url = f"{self._base_url}/{'chat/' if self._chat else ''}completions"
        body = {
            "model": self.served.model,
            **({"messages": prompt.messages} if self._chat else {"prompt": prompt.text}),
            "stream": True,
            "stream_options": {"include_usage": True},
            **options,
        }
        if not self.can_switch_speculation:  # Another server may refuse the field.
            body.pop("cache_salt", None)
        pieces, usage, metrics = [], None, None
        with _translated_errors():
            async with self._session.post(url, json=body, allow_redirects=False) as response:
                await _check_status(response)
                async for event in _events(response):
                    usage, metrics = event.usage or usage, event.metrics or metrics
                    for choice in event.choices or ():
                        # A chunk that only names the role holds no token, and must not count.
                        if (piece := choice.piece) or choice.finish_reason:
                            stopwatch.count(1)
                            pieces.append(piece)
        if not (usage and pieces):
            raise RequestFailed("bad reply", "the stream ended without an answer and its usage")
        # A chunk may hold several tokens. Crediting all but one to decoding favours the server.
        stopwatch.decode_tokens = max(usage.completion_tokens - 1, 0)
        if metrics and metrics.draftwire:  # Over HTTP, only a response reports simulation.
            simulated = metrics.draftwire.simulated_acceptance
            self.served = Served(self.served.model, simulated_acceptance=simulated)
        details = usage.prompt_tokens_details
        return Measurement(
            prompt.group,
            stopwatch,
            "".join(pieces),
            usage.completion_tokens,
            usage.prompt_tokens,
            details.cached_tokens if details else None,
            _speculation(metrics),
        )


@asynccontextmanager
async def connect(access: Access) -> AsyncIterator[HttpServer]:
    address, trust = access.address, access.tls.client_context() if access.tls else True
    async with aiohttp.ClientSession(
        # Some servers close a connection after a stream without saying so. A request that reused
        # it would fail, and could not be told from one that the server had dropped.
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=trust),
        timeout=aiohttp.ClientTimeout(total=access.timeout),
        headers={"authorization": f"Bearer {access.api_key}"} if access.api_key else None,
    ) as session:
        try:
            with _translated_errors():
                base_url = address.rstrip("/") + (
                    "" if urlsplit(address).path.strip("/") else "/v1"
                )
                model = await _first_model(session, base_url)
        except RequestFailed as error:
            raise RequestFailed(error.kind, f"cannot list the models: {error}") from error
        server = HttpServer(session, base_url, model)
        await server.probe()
        yield server


async def _first_model(session: aiohttp.ClientSession, base_url: str) -> str:
    timeout = aiohttp.ClientTimeout(total=CONNECT_SECONDS)
    async with session.get(f"{base_url}/models", timeout=timeout, allow_redirects=False) as reply:
        await _check_status(reply)
        return Models.model_validate_json(await reply.read()).data[0].id


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    kind, cause = f"HTTP {response.status}", await response.text(errors="replace")
    with suppress(ValidationError):
        cause = Event.model_validate_json(cause).complaint or cause
    raise RequestFailed(kind, cause.strip() or kind)


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[Event]:
    async for line in response.content:
        if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
            event = Event.model_validate_json(data)
            if event.error:
                raise RequestFailed("error in stream", event.complaint or "no cause was given")
            yield event


def _speculation(metrics: Metrics | None) -> Speculation | None:
    if not (metrics and metrics.draftwire):
        return None
    ours, acceptance = metrics.draftwire, metrics.speculative_decoding
    histogram = acceptance.acceptance_histogram if acceptance else ()
    return Speculation(ours.rounds, histogram, ours.draft_seconds, ours.verify_seconds)


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise RequestFailed("timeout", "the server did not finish in time") from error
    except (aiohttp.ClientError, OSError) as error:
        raise RequestFailed("connection", str(error) or type(error).__name__) from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the reply"
        raise RequestFailed("bad reply", f"{where}: {first['msg']}") from error
    except (HttpProcessingError, ValueError) as error:  # A line may be too long, for example.
        raise RequestFailed("bad reply", str(error)) from error
