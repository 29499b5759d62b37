"""`draftwire run`: one answer, or a chat, on the terminal."""

import sys
from contextlib import suppress
from typing import Any, cast

import click
import grpc

from draftwire.client.clients import Client
from draftwire.client.options import Options, Prompt
from draftwire.errors import DraftwireError
from draftwire.v1 import gateway_pb2
from draftwire_cli.flags import common as flags
from draftwire_cli.flags.command import VllmCommand
from draftwire_cli.launch.cluster import Cluster
from draftwire_cli.timing import Stopwatch
from draftwire_gateway.fallback import describe_fallbacks

# A model's text must not send escape sequences to the terminal. Tabs and line ends stay.
_CONTROL_CHARACTERS = dict.fromkeys(set(range(0x20)) - {0x09, 0x0A} | set(range(0x7F, 0xA0)))


@click.command(cls=VllmCommand)
@click.argument("model")
@click.argument("prompt", required=False)
@flags.flag("--max-tokens", "Most tokens in an answer. Default: no limit.", type=flags.POSITIVE)
@flags.sampling_flags
@flags.flag("--show-drafted", "On a terminal, colour the drafted tokens green.", is_flag=True)
@flags.cluster_flags
@flags.log_level_flag("warning")
def run(prompt: str | None, show_drafted: bool, **values: Any) -> None:
    """Answer PROMPT with MODEL, a hub id or a folder.

    Without PROMPT it chats on a terminal, and otherwise reads the prompt from standard input.
    """
    options = cast(Options, {name: values[name] for name in flags.REQUEST_OPTIONS})
    if prompt is None and not sys.stdin.isatty():
        prompt = _read_standard_input()
    if prompt is not None and not prompt.strip():
        raise click.UsageError("the prompt is empty")

    if sys.stderr.isatty():
        _note(f"Loading {values['model']} ...")
    with Cluster(values) as cluster, Client(cluster.address, resume_timeout=0) as client:
        info = client.info()
        _note(f"{info.model} on {info.kernels}, drafter: {info.drafter or 'none'}")
        if prompt is None:
            _chat(client, options, show_drafted)
        elif info.has_chat_template:
            _answer(client, [{"role": "user", "content": prompt}], options, show_drafted)
        else:
            _answer(client, prompt, options, show_drafted)


def _read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").strip()
    except UnicodeDecodeError as error:
        raise click.ClickException("standard input is not UTF-8 text") from error


def _chat(client: Client, options: Options, show_drafted: bool) -> None:
    _note("Ctrl-C stops an answer, and Ctrl-D leaves.")
    messages: list[dict[str, str]] = []
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            click.echo(">>> ", nl=False, err=True)
            if not (line := input().strip()):
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = _answer(client, asked, options, show_drafted)
            except KeyboardInterrupt:
                click.echo()
            except DraftwireError as error:
                if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                    raise
                click.echo(f"Error: {error}", err=True)
            else:
                messages = [*asked, reply]
    click.echo(err=True)


def _answer(client: Client, prompt: Prompt, options: Options, show_drafted: bool) -> dict[str, str]:
    """Returns the assistant's message."""
    stopwatch, is_thinking = Stopwatch(), False
    with client.generate(prompt, **options) as stream:
        for chunk in stream:
            stopwatch.count(len(chunk.token_ids))
            if chunk.reasoning:  # Reasoning goes to stderr, so a pipe gets only the answer.
                thought, is_thinking = chunk.reasoning.translate(_CONTROL_CHARACTERS), True
                click.secho(thought, nl=False, err=True, dim=True)
            if is_thinking and chunk.text:
                click.echo("\n", err=True)
                is_thinking = False
            _show(chunk, show_drafted)
    click.echo()
    finish = stream.finish
    tokens, rounds = finish.usage.completion_tokens, finish.speculation.rounds
    parts = [f"{tokens} tokens"]
    if stopwatch.decode_tokens:
        parts.append(f"{stopwatch.decode_tokens / stopwatch.decode_seconds:.1f} tokens/s")
    if rounds:
        parts.append(f"{tokens / rounds:.2f} tokens a round")
        parts.append(f"first token in {stopwatch.first_token_seconds:.2f} s")
    parts.append(f"seed {stream.start.seed}")
    if finish.reason == gateway_pb2.FINISH_REASON_LENGTH:
        parts.append("stopped at the length limit")
    if stream.start.simulated_acceptance:
        parts.append("acceptance simulated: this is not the model's text")
    reasons = dict(finish.speculation.fallback_rounds)
    _note(", ".join(parts) + (f"; {describe_fallbacks(reasons, rounds)}" if reasons else ""))
    return {"role": "assistant", "reasoning": stream.reasoning, "content": stream.text}


def _show(chunk: gateway_pb2.Chunk, show_drafted: bool) -> None:
    if not sys.stdout.isatty():
        click.echo(chunk.text, nl=False, color=True)  # `color` keeps click from editing the text.
        return
    split = chunk.drafted_text_length if show_drafted else 0
    drafted, rest = (
        part.translate(_CONTROL_CHARACTERS) for part in (chunk.text[:split], chunk.text[split:])
    )
    click.echo((click.style(drafted, fg="green") if drafted else "") + rest, nl=False)


def _note(line: str) -> None:
    click.secho(line, dim=True, err=True)
