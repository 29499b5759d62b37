"""OpenAI's batch files: the requests, and the results, which a rerun picks up again."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")

_ID_PREFIX = "batch_req_"
_ROW_START = f'{{"id": "{_ID_PREFIX}'.encode()

Row = dict[str, Any]


@dataclass(frozen=True)
class BatchRequest:
    id: str  # A hash of all that decides the answer, by which a rerun knows it.
    line: int
    custom_id: str | None
    url: str = ""
    body: dict[str, Any] | None = None
    fault: str = ""  # Why it cannot be sent.

    def row(self, response: Row | None) -> Row:
        error = {"code": "invalid_request", "message": f"line {self.line}: {self.fault}"}
        return {
            "id": self.id,
            "custom_id": self.custom_id,
            "response": response,
            "error": error if self.fault else None,
        }


def succeeded(row: Row) -> bool:
    return bool(row["response"]) and row["response"].get("status_code") == 200


def read_requests(path: Path, seed: int, settings: object) -> list[BatchRequest]:
    """`settings` is whatever else decides the answers, as JSON."""
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw), "surrogateescape")
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"cannot read {path}: {error}") from error
    requests: list[BatchRequest] = []
    first_lines: dict[str, int] = {}
    # splitlines() would also split at U+2028, which a JSON string may hold unescaped.
    for number, written in enumerate(re.split(r"\r\n?|\n", text), start=1):
        if not (line := written.lstrip("\ufeff").strip()):  # Joined files keep their marks.
            continue
        custom_id = None
        try:
            fields = _parse(line)
            custom_id = fields["custom_id"]
            if (first := first_lines.setdefault(custom_id, number)) != number:
                raise ValueError(f"line {first} has the same custom_id")
            url, body = _check(fields)
        except ValueError as error:
            requests.append(BatchRequest(_id(number), number, custom_id, fault=str(error)))
            continue
        if body.get("seed") is None:
            # From its name, so that neither the order of the lines nor a rerun changes its text.
            body["seed"] = int(_hash(seed, custom_id)[:13], 16)
        key = _id(settings, custom_id, url, body)
        requests.append(BatchRequest(key, number, custom_id, url, body))
    if not requests:
        raise click.ClickException(f"{path} has no requests")
    return requests


def _parse(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line.encode())
    except UnicodeError:
        raise ValueError("it is not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg}: column {error.colno}"
        raise ValueError(f"it is not one JSON object on one line ({cause})") from None
    except (ValueError, RecursionError):
        raise ValueError("it is nested too deeply, or has too long a number") from None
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


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _id(*values: object) -> str:
    return _ID_PREFIX + _hash(*values)[:32]


class Results:
    """The output file. A result is appended as it arrives, so a kill loses at most that one."""

    def __init__(self, path: Path, requests: list[BatchRequest]) -> None:
        if path.exists() and not path.is_file():
            raise click.ClickException(f"{path} must be a plain file, which a rerun can read")
        self._path, self._requests = path.resolve(), requests
        ids, names = {each.id for each in requests}, {each.custom_id for each in requests}
        # An answer to a request that has since left the input is kept: it may have taken hours.
        self.rows = {
            row["id"]: row
            for row in self._read()
            if succeeded(row) and (row["id"] in ids or row["custom_id"] not in names)
        }

    def add(self, row: Row) -> None:
        self.rows[row["id"]] = row
        with self._naming_errors(), self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def rewrite(self) -> None:
        """In the order of the input, and in one step."""
        order = {each.id: each.line for each in self._requests}
        rows = sorted(self.rows.values(), key=lambda row: order.get(row["id"], float("inf")))
        temporary = self._path.with_name(f".{self._path.name}.tmp")
        with self._naming_errors():
            with temporary.open("w") as file:
                if self._path.exists():
                    temporary.chmod(self._path.stat().st_mode)
                file.writelines(json.dumps(row) + "\n" for row in rows)
            temporary.replace(self._path)

    def _read(self) -> Iterator[Row]:
        with self._naming_errors():
            raw = self._path.read_bytes() if self._path.exists() else b""
        for number, line in enumerate(raw.splitlines(), start=1):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            match row:
                case {"id": str(key), "custom_id": str() | None, "response": dict() | None} if (
                    key.startswith(_ID_PREFIX)
                ):
                    yield row
                # A blank line, or a result that a kill cut short.
                case None if _ROW_START.startswith(line.strip()[: len(_ROW_START)]):
                    pass
                case _:
                    raise click.ClickException(
                        f"line {number} of {self._path} is not a result of run-batch, so the file "
                        "is left as it is; delete it, or name another"
                    )

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise click.ClickException(f"cannot use {self._path}: {error.strerror}") from error
