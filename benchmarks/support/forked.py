"""The `draftwire` command, forked from a process that has its imports, so that it starts fast."""

import multiprocessing
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self, cast

import click

from draftwire_cli.main import main

_IMPORTS = [
    "draftwire_cli.main",
    "draftwire_draft.drafters",
    "draftwire_draft.service",
    "draftwire_gateway.service",
    "draftwire_target.service",
    "transformers.models.llama.configuration_llama",
    "transformers.models.auto.tokenization_auto",
]


class Forked:
    def __init__(self, arguments: Sequence[object], log: Path, *steps: Callable[[], None]) -> None:
        """`steps` run in the new process first, and must pickle."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_IMPORTS)
        self._log = log
        log.touch()
        self.process = context.Process(target=_run, args=(list(map(str, arguments)), log, steps))
        self.process.start()
        self.pid = cast(int, self.process.pid)

    @property
    def log(self) -> str:
        return self._log.read_text()

    @property
    def address(self) -> str:
        return self._wait_for(r"ready on (\S+)")

    @property
    def url(self) -> str:
        return self._wait_for(r"HTTP on (\S+)")

    def kill(self) -> None:
        self.process.kill()
        self.process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def _wait_for(self, pattern: str) -> str:
        while not (found := re.search(pattern, self.log)):
            if not self.process.is_alive():
                raise click.ClickException(f"a service did not start:\n{self.log}")
            time.sleep(0.02)
        return found[1]


def _run(arguments: list[str], log: Path, steps: Sequence[Callable[[], None]]) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), 2)
    for step in steps:
        step()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    main(arguments)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)


def set_environment(variables: dict[str, str]) -> None:
    """A step for `Forked`, whose processes otherwise have the fork server's environment."""
    os.environ.update(variables)
