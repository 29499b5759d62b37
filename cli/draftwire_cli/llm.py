"""`draftwire.LLM`: the three services, for as long as a Python object lives."""

import os
import random
import secrets
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Integral
from queue import Empty, SimpleQueue
from typing import Any, Self, Unpack, cast

import click
import grpc

from draftwire.client.clients import Client
from draftwire.client.controls import Controls
from draftwire.client.interrupts import Shielded
from draftwire.client.options import Options, Prompt
from draftwire.client.shapes import is_message
from draftwire.client.streams import Stream
from draftwire.errors import DraftwireError, StartupError
from draftwire_cli.flags.command import VllmCommand
from draftwire_cli.flags.common import offline_flags
from draftwire_cli.flags.config_file import defaults_from
from draftwire_cli.launch.cluster import Cluster
from draftwire_cli.offline import concurrency, progress_bar, without_queue_limit

_UNAVAILABLE = grpc.StatusCode.UNAVAILABLE
_STREAM_INTERVAL = 64  # Nobody reads an answer before it has ended.


@click.command(cls=VllmCommand, add_help_option=False)
@offline_flags
def _flags() -> None:
    """This command never runs. It only checks LLM's keywords as the command line would."""


class LLM(Controls[None]):
    """Runs a model in child processes. They end on `close()`, at the end of a `with` block, when
    the object is collected, and when this process ends in any way."""

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        """`flags` are those of `draftwire run-batch`, such as `draft=` and `max_model_len=`."""
        key = secrets.token_hex()  # It keeps the machine's other users from the gateway.
        try:
            values = _parse(flags) | {"model": os.fspath(model)}
            values["api_keys"] = [key]
            # The flag also allows a pause and a reset of the cache. No folder lies within this one.
            values["allowed_weights_path"] = values["allowed_weights_path"] or os.devnull
            self._cluster = Cluster(without_queue_limit(values))
            self._cluster.start()
        except click.UsageError as error:
            code = grpc.StatusCode.INVALID_ARGUMENT
            raise DraftwireError(code, error.format_message()) from None
        except StartupError as error:
            raise DraftwireError(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from None
        self._client = Client(self._cluster.address, api_key=key, resume_timeout=0)
        self._finalizer = weakref.finalize(self, _stop, self._client, self._cluster, os.getpid())
        self._concurrency = concurrency(values)
        self._seeds = random.Random(values["seed"])

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        progress: bool = True,
        **options: Unpack[Options],
    ) -> list[Stream]:
        """Returns a finished answer for each prompt, in order. If one fails, or on Ctrl-C, the
        others are cancelled."""
        self._require_open()
        batch = _as_batch(prompts)
        if isinstance(tools := options.get("tools"), Iterator):
            options["tools"] = list(tools)  # Otherwise the first prompt would use them up.
        options.setdefault("stream_interval", _STREAM_INTERVAL)
        # Seeds are drawn here, in order, since the requests reach the gateway in any order.
        given = options.get("seed")
        seeds = [self._seeds.getrandbits(53) if given is None else given for _ in batch]
        job = _Job(
            self._client,
            [(prompt, options | {"seed": seed}) for prompt, seed in zip(batch, seeds, strict=True)],
        )
        try:
            with progress_bar(disable=not progress) as bar:
                task = bar.add_task("Generating", total=len(batch))
                job.start(self._concurrency)
                for _ in batch:
                    job.wait_for_one()
                    bar.advance(task)
        except BaseException as error:
            Shielded(job.cancel).result()
            is_lost = isinstance(error, DraftwireError) and error.code == _UNAVAILABLE
            if is_lost and (failure := self._cluster.failure()):
                raise DraftwireError(_UNAVAILABLE, str(failure)) from None
            raise
        return [job.streams[index] for index in range(len(batch))]

    def _control(self, method: str, request: object) -> None:
        self._require_open()
        self._client._control(method, request)

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise DraftwireError(grpc.StatusCode.FAILED_PRECONDITION, "this LLM is closed")

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Job:
    """Reads a batch's streams on threads. Ctrl-C within concurrent.futures can leave a future's
    lock held, and the script then never exits, so these share only a SimpleQueue."""

    def __init__(self, client: Client, requests: list[tuple[Prompt, Options]]) -> None:
        self.streams: dict[int, Stream] = {}
        self._client, self._requests = client, requests
        self._unsent = iter(range(len(requests)))
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        self._is_cancelled = False

    def start(self, threads: int) -> None:
        for _ in range(min(threads, len(self._requests))):
            threading.Thread(target=self._answer_some, daemon=True).start()

    def wait_for_one(self) -> None:
        while True:
            # The wait has a timeout, since a signal to another thread does not wake this one.
            with suppress(Empty):
                if error := self._outcomes.get(timeout=0.2):
                    raise error
                return

    def cancel(self) -> None:
        self._is_cancelled = True
        for stream in list(self.streams.values()):
            stream.cancel()

    def _answer_some(self) -> None:
        for index in self._unsent:
            prompt, options = self._requests[index]
            try:
                self.streams[index] = stream = self._client.generate(prompt, **options)
                if self._is_cancelled:
                    stream.cancel()
                stream.wait()
                self._outcomes.put(None)
            except DraftwireError as error:
                self._outcomes.put(DraftwireError(error.code, f"prompt {index}: {error}"))
            except Exception as error:
                self._outcomes.put(error)
            if self._is_cancelled:
                return


def _parse(flags: dict[str, Any]) -> dict[str, Any]:
    """Parses keywords as a command line, so that each overrides its DRAFTWIRE_* variable."""
    config = flags.pop("config", None)
    if isinstance(modules := flags.get("lora_modules"), Mapping):
        flags["lora_modules"] = [{"name": name, "path": path} for name, path in modules.items()]
    words = [f"--config={config}"] if config else []
    given = defaults_from(flags, _flags, click.Context(_flags))
    for option in _flags.params:
        if isinstance(option, click.Option) and (value := given.get(str(option.name))) is not None:
            if option.is_flag:
                is_on = click.BOOL.convert(value, option, None)
                words.append(option.opts[0] if is_on else f"--no-{option.opts[0][2:]}")
            else:
                words += [f"{option.opts[0]}={v}" for v in (value if option.multiple else [value])]
    return _flags.make_context("LLM", words).params


def _as_batch(prompts: Prompt | Iterable[Prompt]) -> list[Prompt]:
    """One text, one chat or one list of token ids is a batch of one."""
    if isinstance(prompts, str | bytes) or is_message(prompts):
        return [cast(Prompt, prompts)]
    items: list[Any] = list(prompts)
    is_one = items and (is_message(items[0]) or isinstance(items[0], Integral))
    return [items] if is_one else items


def _stop(client: Client, cluster: Cluster, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the finalizer.
        client.close()
        cluster.stop()
