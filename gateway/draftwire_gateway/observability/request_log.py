"""One log line and one queue span for each request. Neither has any of its text."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from opentelemetry.trace import Span, set_span_in_context

from draftwire.tracing import Tracing
from draftwire_gateway.errors import RequestError
from draftwire_gateway.observability.stats import SequenceStats

logger = logging.getLogger(__name__)

_MAX_ID_LENGTH = 256


@dataclass
class RequestRecord:
    request_id: str
    arrived: float = field(default_factory=time.monotonic)
    queued: float = 0.0
    choices: list[SequenceStats] = field(default_factory=list)


@contextmanager
def logging_request(request_id: str, span: Span, tracing: Tracing) -> Iterator[RequestRecord]:
    record = RequestRecord(request_id := request_id[:_MAX_ID_LENGTH] or secrets.token_hex(16))
    span.set_attribute("draftwire.request_id", request_id)
    outcome = "internal"
    try:
        yield record
        outcome = ""
    except RequestError as error:
        outcome = error.grpc_status.name.lower()  # Its message may quote the prompt.
        raise
    except (GeneratorExit, asyncio.CancelledError):
        outcome = ""
        raise
    finally:
        now, choices = time.monotonic(), record.choices
        outcome = outcome or ",".join(sorted({each.reason for each in choices})) or "abort"
        line = f"{outcome} after {now - record.arrived:.3f} s"
        if choices:
            first, clock = choices[0], time.time_ns() - int(now * 1e9)
            waited = record.queued, first.scheduled or now
            line += (
                f", {waited[1] - waited[0]:.3f} s in the queue, {first.prompt_tokens} prompt tokens"
                f" ({first.cached_tokens} cached), {sum(each.emitted for each in choices)}"
                f" generated in {sum(each.counts.rounds for each in choices)} rounds"
            )
            start_ns, end_ns = (clock + int(each * 1e9) for each in waited)
            attributes = {"draftwire.request_id": request_id}
            tracing.record("queue", set_span_in_context(span), start_ns, end_ns, attributes)
        logger.info("request %r: %s", request_id, line)  # A repr keeps the id on one line.
