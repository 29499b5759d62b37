"""The results file of `run-batch`, whose format docs/offline.md describes.

Rows are appended as they arrive. Only `reorder` removes any, and it replaces the file in one step.
"""

import fcntl
import json
import os
import stat
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import click

from draftwire_cli.batch.requests import ID_PREFIX, BatchRequest

VERSION = 2

_ROW_START = f'{{"id": "{ID_PREFIX}'.encode()

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Row:
    """What a rerun needs to know of a line. Its text stays on disk."""

    id: str
    custom_id: str | None
    is_answer: bool
    model: dict[str, str] | None  # Failures and version 1 rows have no model identity.
    model_name: str  # Version 1 records only the model's name.
    cut_at: int | None  # This is --max-model-len, if that limit ended the answer.
    offset: int
    size: int  # The line end is not counted.


def is_answer(response: Json | None) -> bool:
    return response is not None and response.get("status_code") == 200


class ResultsFile:
    """Holds the file locked. Opening it creates it if need be, and otherwise changes nothing."""

    def __init__(self, path: Path) -> None:
        self._name, self._path = path, Path(os.path.realpath(path))
        self._torn_at: int | None = None
        with self._naming_errors():
            if path.exists() and not path.is_file():
                raise click.ClickException(f"{path} must be a plain file, which a rerun can read")
            self._fd = self._open_locked()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def read(self) -> list[Row]:
        rows: list[Row] = []
        shared: dict[str, Any] = {}
        self._torn_at, offset = None, 0
        # Latin-1 has a character for each byte, so a line's length is its size.
        with (
            self._naming_errors(),
            open(self._fd, encoding="latin-1", newline="", closefd=False) as file,
        ):
            file.seek(0)
            for number, text in enumerate(file, start=1):
                stored = text.encode("latin-1")
                # A power cut may leave zeros at the end of a file.
                line = stored.removeprefix(BOM_UTF8).strip(b"\0 \t\r\n")
                is_ended = stored.endswith((b"\r", b"\n"))
                try:
                    fields = json.loads(line)
                except (ValueError, RecursionError):
                    if not _is_torn(line, is_ended):
                        raise self._foreign(number) from None
                    self._torn_at = None if is_ended else offset
                else:
                    start = offset + stored.index(line[:1])
                    rows.append(self._row(fields, number, start, len(line), shared))
                offset += len(stored)
        return rows

    def add(self, request: BatchRequest, response: Json | None = None, **origin: Any) -> None:
        error = {"code": "invalid_request", "message": f"line {request.line}: {request.fault}"}
        fields = {
            "id": request.id,
            "custom_id": request.custom_id,
            "response": response,
            "error": error if request.fault else None,
            "draftwire": {"version": VERSION, **origin},
        }
        line = json.dumps(fields).encode() + b"\n"
        with self._naming_errors():
            if self._torn_at is not None:
                os.ftruncate(self._fd, self._torn_at)
            self._torn_at = end = os.fstat(self._fd).st_size  # A failed write is cut here.
            if end and os.pread(self._fd, 1, end - 1) != b"\n":
                line = b"\n" + line
            while line:
                line = line[os.write(self._fd, line) :]
            self._torn_at = None

    def reorder(self, rows: Sequence[Row]) -> None:
        """Keeps only `rows`, which come from the latest `read`. Nothing can be added afterwards."""
        with self._naming_errors():
            os.fsync(self._fd)
            status = os.fstat(self._fd)
            if self._is_in_place(self._fd) and _fill(rows, status.st_size):
                return
            # The lock keeps other runs off this name, and a rerun replaces a killed run's file.
            temporary = self._path.with_name(f".draftwire-{status.st_ino}.tmp")
            try:
                self._copy(rows, temporary, status)
            except BaseException:
                temporary.unlink(missing_ok=True)
                raise
            if self._path.exists() and not self._is_in_place(self._fd):
                spare = temporary.replace(f"{self._path}.{status.st_ino}")
                raise click.ClickException(
                    f"{self._name} was replaced during the run, so the results are in {spare}"
                )
            temporary.replace(self._path)

    def _copy(self, rows: Sequence[Row], path: Path, like: os.stat_result) -> None:
        path.unlink(missing_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            with suppress(PermissionError):
                os.fchown(file.fileno(), like.st_uid if os.geteuid() == 0 else -1, like.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(like.st_mode))
            file.writelines(os.pread(self._fd, x.size, x.offset) + b"\n" for x in rows)
            file.flush()
            os.fsync(file.fileno())  # Without this, a power cut could leave an empty file.

    def _open_locked(self) -> int:
        """The lock is on the file and not on its name, so it holds through any link."""
        while True:
            fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(fd)
                raise click.ClickException(
                    f"another run-batch is writing {self._name}; wait for it, or name another file"
                ) from None
            if self._is_in_place(fd):
                return fd
            os.close(fd)  # Another run replaced the file before we locked it.

    def _is_in_place(self, fd: int) -> bool:
        return self._path.exists() and os.path.samestat(os.fstat(fd), self._path.stat())

    def _row(self, fields: Any, number: int, offset: int, size: int, shared: Json) -> Row:
        """`shared` lets rows of one model hold one copy of its identity."""
        model, name, cut_at = None, "", None
        match fields:
            case {"draftwire": {"version": int(version)}} if version > VERSION:
                raise click.ClickException(
                    f"{self._name} was written by a newer draftwire; upgrade, or name another file"
                )
            case {"draftwire": {"model": dict(identity), "cut_at": int() | None as limit}}:
                model, cut_at = shared.setdefault(str(identity), identity), limit
            case {"draftwire": dict(), "response": dict() | None as reply} if not is_answer(reply):
                pass
            # This is a version 1 row. Its two equal ids tell it from OpenAI's own results.
            case {"id": key, "response": {"request_id": same, "body": dict(body)}} if key == same:
                name = shared.setdefault(name := str(body.get("model")), name)
            case {"response": None, "error": {"code": "invalid_request"}}:
                pass
            case _:
                raise self._foreign(number)
        match fields:
            case {"id": str(key), "custom_id": str() | None, "response": dict() | None as reply}:
                custom_id = fields["custom_id"]
                return Row(key, custom_id, is_answer(reply), model, name, cut_at, offset, size)
        raise self._foreign(number)

    def _foreign(self, number: int) -> click.ClickException:
        return click.ClickException(
            f"line {number} of {self._name} is not a result of run-batch, so the file is left as "
            "it is; name another, or take that line out"
        )

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise click.ClickException(
                f"cannot use {self._name}: {error.strerror}; any answers in it are kept, and the "
                "same command continues"
            ) from error


def _is_torn(line: bytes, is_ended: bool) -> bool:
    """Whether a line that is not JSON is blank, or a row that was cut short. One that was edited
    or joined to another may still hold an answer."""
    starts_a_row = _ROW_START.startswith(line[: len(_ROW_START)])
    return starts_a_row and line.count(_ROW_START) <= 1 and not (is_ended and line.endswith(b"}"))


def _fill(rows: Sequence[Row], size: int) -> bool:
    """Whether the rows, in this order, are the whole of a file of this size."""
    ends = [0, *(row.offset + row.size + 1 for row in rows)]
    return ends == [*(row.offset for row in rows), size]
