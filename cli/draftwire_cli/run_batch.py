"""`draftwire run-batch`: answers one of OpenAI's batch files."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

import click
import grpc

from draftwire.errors import DraftwireError
from draftwire_cli import flags
from draftwire_cli.batch_files import BatchRequest, Results, Row, read_requests, succeeded
from draftwire_cli.cluster import Cluster
from draftwire_cli.command import VllmCommand
from draftwire_cli.offline import concurrency, offline_flags, progress_bar, without_queue_limit

# A rerun with one of these changed answers everything again. The drafter changes no text.
_DECIDES_ANSWERS = (
    "model",
    "revision",
    "load_format",
    "dtype",
    "quantization",
    "hf_overrides",
    "max_model_len",
    "chat_template",
    "generation_config",
    "override_generation_config",
    "reasoning_parser",
    "tool_call_parser",
    "simulate_acceptance",
)
_FAILURES_SHOWN = 5


@click.command("run-batch", cls=VllmCommand)
@click.argument("model")
@flags.flag(
    "--input-file",
    "The requests, one JSON object a line.",
    alias="-i",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    required=True,
)
@flags.flag(
    "--output-file",
    "Where the results go. Requests that it has answers for are skipped.",
    alias="-o",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
)
@offline_flags
def run_batch(input_file: Path, output_file: Path, **values: Any) -> None:
    """Answer a file in OpenAI's batch format with MODEL, a hub id or a folder."""
    settings = [values[name] for name in _DECIDES_ANSWERS]
    requests = read_requests(input_file, values["seed"], settings)
    results = Results(output_file, requests)
    skipped = sum(each.id in results.rows for each in requests)
    results.rows |= {each.id: each.row(None) for each in requests if each.fault}
    if pending := [each for each in requests if each.id not in results.rows]:
        if not output_file.exists():
            results.rewrite()  # Fails on a bad path before the model loads.
        with (
            Cluster(values["model"], "127.0.0.1", 0, without_queue_limit(values)) as cluster,
            progress_bar() as bar,
        ):
            # Only now, so that a mistyped model does not cost the earlier answers.
            results.rewrite()
            task = bar.add_task("Answering", total=len(requests))
            bar.advance(task, len(requests) - len(pending))

            def record(row: Row) -> None:
                results.add(row)
                bar.advance(task)

            asyncio.run(send_all(cluster.url, pending, concurrency(values), record))
    results.rewrite()
    _summarize(requests, results, skipped)


async def send_all(
    url: str, requests: list[BatchRequest], at_once: int, record: Callable[[Row], None]
) -> None:
    import aiohttp  # Slow to import, and every service starts through this package.

    queue = iter(requests)

    async def send(session: aiohttp.ClientSession) -> None:
        for request in queue:
            headers = {"x-request-id": request.id}
            async with session.post(request.url, json=request.body, headers=headers) as reply:
                body = await reply.json()
            if reply.status == HTTPStatus.SERVICE_UNAVAILABLE:  # No fault of this line's.
                raise DraftwireError(grpc.StatusCode.UNAVAILABLE, body["error"]["message"])
            response = {"status_code": reply.status, "request_id": request.id, "body": body}
            record(request.row(response))

    # A kept connection could be closed by the server just as it is used again.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    try:
        async with aiohttp.ClientSession(
            url, connector=connector, timeout=aiohttp.ClientTimeout()
        ) as session:
            await asyncio.gather(*(send(session) for _ in range(at_once)))
    except aiohttp.ClientError as error:
        raise DraftwireError(grpc.StatusCode.UNAVAILABLE, f"the gateway failed: {error}") from error


def _summarize(requests: list[BatchRequest], results: Results, skipped: int) -> None:
    failed = [each for each in requests if not succeeded(results.rows[each.id])]
    for each in failed[:_FAILURES_SHOWN]:
        cause = each.fault or results.rows[each.id]["response"]["body"]["error"]["message"]
        click.echo(f"Line {each.line}: {cause}", err=True)
    answered = len(requests) - len(failed) - skipped
    click.echo(f"{answered} answered, {skipped} already done, {len(failed)} failed", err=True)
    if len(failed) == len(requests):
        raise click.ClickException("every request failed")
