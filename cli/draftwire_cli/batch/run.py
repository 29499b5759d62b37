"""Answers the requests of a batch that its results file lacks."""

import asyncio
import io
import json
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
import click
import grpc

from draftwire.errors import DraftwireError, StartupError
from draftwire_cli.batch.ledger import ADAPTER, Ledger, differences, require_same_model
from draftwire_cli.batch.model_identity import ModelFiles, identify_adapter, pin_adapter
from draftwire_cli.batch.requests import Batch, BatchRequest, read_batch
from draftwire_cli.batch.results import Json, ResultsFile, is_answer
from draftwire_cli.batch.version_1 import current_ids
from draftwire_cli.launch.adapters import with_base
from draftwire_cli.launch.cluster import Cluster
from draftwire_cli.offline import concurrency, progress_bar, without_queue_limit

_FAILURES_SHOWN = 5


def answer_file(input_file: Path, output_file: Path, values: dict[str, Any]) -> None:
    values = with_base(values)
    values["lora_modules"] = tuple(map(pin_adapter, values["lora_modules"]))
    adapters = _identify_adapters(values)
    named = {name: digest for name, digest in adapters.items() if name}
    with (
        read_batch(input_file, values["seed"], _chat_settings(values), named) as batch,
        ResultsFile(output_file) as results,
    ):
        _Run(batch, results, values, adapters).complete()


class _Run:
    def __init__(
        self, batch: Batch, results: ResultsFile, values: dict[str, Any], adapters: dict[str, str]
    ) -> None:
        """Refuses results of another model, and writes nothing."""
        self._batch, self._results, self._values = batch, results, values
        self._adapters = adapters
        self._failures = {each.line: each.fault for each in batch.requests if each.fault}
        answers = [row for row in results.read() if row.is_answer]
        self._model, self._identity = ModelFiles(values), dict[str, str]()
        if answers:
            self._identity = self._model.identify()
        elif not self._model.commit:  # A hub model is hashed after the target downloads it.
            with suppress(StartupError):  # The target will explain a bad file more clearly.
                self._identity = self._model.identify()
        require_same_model(answers, self._identity_with(*adapters))
        self._current_ids = current_ids(answers, batch, values, self._identity)
        self._pending = Ledger(batch, answers, self._current_ids).pending(values["max_model_len"])

    def complete(self) -> None:
        requests = self._batch.requests
        skipped = len(requests) - len(self._pending) - len(self._failures)
        if self._pending:
            self._answer_pending()
        for each in requests:
            if each.fault:
                self._results.add(each)
        ledger = Ledger(self._batch, self._results.read(), self._current_ids)
        current, earlier = ledger.current_rows(), ledger.earlier_answers()
        self._results.reorder(current + earlier)
        if len(current) < len(requests):
            raise click.ClickException("the output lost lines during the run; run it again")
        self._summarize(skipped, len(earlier))

    def _answer_pending(self) -> None:
        values, total = self._values, len(self._batch.requests)
        pinned = values | {"revision": self._model.commit or values["revision"]}
        with Cluster(without_queue_limit(pinned)) as cluster:
            before, self._identity = self._identity, self._model.identify()
            if parts := differences(before, self._identity):
                raise click.ClickException(f"the model's {parts} changed while it was loading")
            if _identify_adapters(values) != self._adapters:
                raise click.ClickException("an adapter changed while it was loading")
            with progress_bar() as bar:
                task = bar.add_task("Answering", total=total)
                bar.advance(task, total - len(self._pending))

                def record(request: BatchRequest, response: Json) -> None:
                    self._record(request, response)
                    bar.advance(task)

                at_once = concurrency(values)
                asyncio.run(_send_all(cluster.url, self._batch, self._pending, at_once, record))

    def _identity_with(self, *adapters: str) -> dict[str, str]:
        digests = ((name, self._adapters.get(name)) for name in adapters)
        return self._identity | {f"{ADAPTER} {name}".strip(): x for name, x in digests if x}

    def _record(self, request: BatchRequest, response: Json) -> None:
        if is_answer(response):
            cut_at = _cut_at(response["body"], self._values["max_model_len"])
            identity = self._identity_with("", request.adapter)
            self._results.add(request, response, model=identity, cut_at=cut_at)
        else:
            self._failures[request.line] = response["body"]["error"]["message"]
            self._results.add(request, response)

    def _summarize(self, skipped: int, earlier: int) -> None:
        total, failed = len(self._batch.requests), len(self._failures)
        for line in sorted(self._failures)[:_FAILURES_SHOWN]:
            click.echo(f"Line {line}: {self._failures[line]}", err=True)
        counts = f"{total - failed - skipped} answered, {skipped} already done, {failed} failed"
        kept = f"; {earlier} kept at the end, for requests that changed or left" if earlier else ""
        click.echo(counts + kept, err=True)
        if failed == total:
            raise click.ClickException("every request failed")


async def _send_all(
    url: str,
    batch: Batch,
    requests: list[BatchRequest],
    at_once: int,
    record: Callable[[BatchRequest, Json], None],
) -> None:
    queue = iter(requests)

    async def send(session: aiohttp.ClientSession) -> None:
        for request in queue:
            headers = {"x-request-id": request.id, "content-type": "application/json"}
            data = io.BytesIO(batch.body(request))
            async with session.post(request.url, data=data, headers=headers) as reply:
                body = await reply.json()
            if reply.status == HTTPStatus.SERVICE_UNAVAILABLE:  # The request is not at fault.
                raise DraftwireError(grpc.StatusCode.UNAVAILABLE, body["error"]["message"])
            record(request, {"status_code": reply.status, "request_id": request.id, "body": body})

    # A kept connection could be closed by the server just as it is used again.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    try:
        async with aiohttp.ClientSession(
            url, connector=connector, timeout=aiohttp.ClientTimeout()
        ) as session:
            await asyncio.gather(*(send(session) for _ in range(at_once)))
    except aiohttp.ClientError as error:
        raise DraftwireError(grpc.StatusCode.UNAVAILABLE, f"the gateway failed: {error}") from error


def _identify_adapters(values: dict[str, Any]) -> dict[str, str]:
    """Maps each adapter's name to its hash. One that is served as the model has the name ""."""
    served = next(filter(None, values["served_model_names"]), values["model"])
    return {"" if x.name == served else x.name: identify_adapter(x) for x in values["lora_modules"]}


def _chat_settings(values: dict[str, Any]) -> dict[str, str]:
    """Returns the flags that change a chat's answer, except those left to the checkpoint."""
    names = {
        "reasoning_parser": values["reasoning_parser"],
        "tool_call_parser": values["tool_call_parser"] or "auto",
    }
    if defaults := values["default_chat_template_kwargs"]:
        names["default_chat_template_kwargs"] = json.dumps(defaults, sort_keys=True)
    return {flag: name for flag, name in names.items() if name != "auto"}


def _cut_at(body: Json, max_model_len: int | None) -> int | None:
    """Returns the context limit, if it may have ended the answer."""
    reasons = [choice["finish_reason"] for choice in body.get("choices", ())]
    is_cut = "length" in reasons or body.get("status") == "incomplete"
    is_full = max_model_len is not None and body["usage"]["total_tokens"] >= max_model_len
    return max_model_len if is_cut and is_full else None
