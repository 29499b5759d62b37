"""Reads a file of requests in OpenAI's batch format."""

import hashlib
import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import click

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
ID_PREFIX = "batch_req_"

_TOO_DEEP = "it is nested too deeply, or has too long a number"


@dataclass(frozen=True, slots=True)
class BatchRequest:
    id: str  # A rerun recognizes the request by this hash of its contents.
    line: int
    custom_id: str | None
    url: str = ""
    offset: int = 0  # The body starts here in the batch's temporary file.
    adapter: str = ""  # It names the adapter of --lora-modules that the request asks for.
    fault: str = ""  # If set, this says why the request cannot be sent.


class Batch:
    """The bodies wait in a temporary file, since the input may be large, a pipe, or edited during
    the run."""

    def __init__(
        self, spool: IO[bytes], seed: int, parsers: dict[str, str], adapters: dict[str, str]
    ) -> None:
        self.requests: list[BatchRequest] = []
        # These lines are valid but repeat a custom_id. An earlier run may have answered one.
        self.repeats: list[BatchRequest] = []
        self._spool, self._seed, self._parsers = spool, seed, parsers
        self._adapters = adapters
        self._first_lines: dict[str, int] = {}

    def body(self, request: BatchRequest) -> bytes:
        self._spool.seek(request.offset)
        return self._spool.readline()

    def add(self, number: int, line: str) -> None:
        custom_id = None
        try:
            fields = _parse(line)
            custom_id = fields["custom_id"]
            first = self._first_lines.setdefault(custom_id, number)
            request = self._store(number, custom_id, *_check(fields))
            if first != number:
                self.repeats.append(request)
                raise ValueError(f"line {first} has the same custom_id")
        except (ValueError, RecursionError) as error:
            fault = str(error) if isinstance(error, ValueError) else _TOO_DEEP
            request = BatchRequest(make_id(number), number, custom_id, fault=fault)
        self.requests.append(request)

    def _store(self, number: int, custom_id: str, url: str, body: dict[str, Any]) -> BatchRequest:
        if body.get("seed") is None:
            # The seed comes from the custom_id, so line order and reruns cannot change the text.
            body["seed"] = int(_hash(self._seed, custom_id)[:13], 16)
        adapter = next((name for name in self._adapters if name == body.get("model")), "")
        contents = [self._adapters[adapter]] if adapter else []
        key = make_id(custom_id, url, _asked(body), self._parsers, *contents)
        offset = self._spool.tell()
        self._spool.write(json.dumps(body).encode() + b"\n")
        return BatchRequest(key, number, custom_id, url, offset, adapter)


@contextmanager
def read_batch(
    path: Path, seed: int, parsers: dict[str, str], adapters: dict[str, str]
) -> Iterator[Batch]:
    """`parsers` are those that the user chose. They count as part of every request, and an
    adapter's hash in `adapters` as part of the requests that name it."""
    with tempfile.TemporaryFile() as spool:
        batch = Batch(spool, seed, parsers, adapters)
        try:
            for number, line in _lines(path):
                batch.add(number, line)
            spool.flush()
        except OSError as error:
            spool.raw.close()  # Closing the buffered file would retry the failed write.
            raise click.ClickException(
                f"cannot copy the requests to {tempfile.gettempdir()}: {error.strerror}; "
                "TMPDIR names another folder"
            ) from error
        if not batch.requests:
            raise click.ClickException(f"{path} has no requests")
        yield batch


def make_id(*values: object) -> str:
    return ID_PREFIX + _hash(*values)[:32]


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")
            for number, written in enumerate(text, start=1):
                if line := written.lstrip("\ufeff").strip():  # Joined files have inner BOMs.
                    yield number, line
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"cannot read {path}: {error}") from error


def _parse(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line.encode())
    except UnicodeError:
        raise ValueError("it is not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg}: column {error.colno}"
        raise ValueError(f"it is not one JSON object on one line ({cause})") from None
    except (ValueError, RecursionError):
        raise ValueError(_TOO_DEEP) from None
    if not isinstance(fields, dict) or not isinstance(fields.get("custom_id"), str):
        raise ValueError("it must be a JSON object whose custom_id is a string")
    return fields


def _check(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if fields.get("method") != "POST":
        raise ValueError("method must be POST")
    if fields.get("url") not in URLS:
        raise ValueError(f"url must be one of {', '.join(URLS)}")
    if not isinstance(body := fields.get("body"), dict):
        raise ValueError("body must be a JSON object")
    if body.get("stream"):
        raise ValueError("a batch cannot stream; leave out stream")
    return fields["url"], body


def _asked(body: dict[str, Any]) -> dict[str, Any]:
    """Normalizes a body, so that saving the file again or renaming the model keeps its id.
    Deeper keys keep their order, since a schema's or a tool's decides the text."""
    asked = {}
    for name, value in sorted(body.items()):
        if name in ("messages", "input") and isinstance(value, list):
            value = [dict(sorted(x.items())) if isinstance(x, dict) else x for x in value]
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is not None and name not in ("model", "stream"):
            asked[name] = value
    return asked


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
