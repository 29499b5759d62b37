"""`draftwire bench`: times a server."""

from typing import Any

import click

from draftwire_cli.bench.flags import load_flags, prompt_flags, server_flags
from draftwire_cli.flags import common as flags


@click.command()
@server_flags
@prompt_flags
@flags.flag("--ignore-eos", "Make every answer --max-tokens long.", is_flag=True)
@flags.sampling_flags
@load_flags
@flags.flag("--json", "Print JSON instead of a table.", is_flag=True)
def bench(**values: Any) -> None:
    """Time the server at --address, one request at a time or under load."""
    from draftwire_cli.bench.run import run_bench  # Its imports would slow every command's start.

    run_bench(values)
