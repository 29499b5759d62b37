"""`draftwire run-batch`: answers one of OpenAI's batch files."""

from pathlib import Path
from typing import Any

import click

from draftwire_cli.flags import common as flags
from draftwire_cli.flags.command import VllmCommand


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
@flags.offline_flags
def run_batch(input_file: Path, output_file: Path, **values: Any) -> None:
    """Answer a file in OpenAI's batch format with MODEL, a hub id or a folder."""
    if output_file.exists() and output_file.samefile(input_file):
        raise click.ClickException(
            f"{input_file} and {output_file} are the same file; name another --output-file"
        )
    from draftwire_cli.batch.run import answer_file  # Its imports would slow every command's start.

    answer_file(input_file, output_file, values)
