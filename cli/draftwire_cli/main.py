"""The `draftwire` command. Subcommands import torch only when they run a model."""

from typing import Any

import click

from draftwire.errors import DraftwireError, StartupError
from draftwire_cli.commands.bench import bench
from draftwire_cli.commands.doctor import doctor
from draftwire_cli.commands.health import health
from draftwire_cli.commands.run import run
from draftwire_cli.commands.run_batch import run_batch
from draftwire_cli.commands.serve import serve
from draftwire_cli.launch.services import draft, gateway, target


class _OneLineErrors(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (StartupError, DraftwireError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    "draftwire",
    cls=_OneLineErrors,
    commands=[run, run_batch, serve, doctor, target, draft, gateway, bench, health],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="draftwire")
def main() -> None:
    """Serve open models faster, by speculative decoding, without one token changing."""
