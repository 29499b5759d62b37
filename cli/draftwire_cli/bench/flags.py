"""The flags of `draftwire bench`, and the checks that span several of them."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from draftwire.client.clients import DEFAULT_ADDRESS
from draftwire_cli.bench.server import Access, is_http
from draftwire_cli.bench.traffic import Level
from draftwire_cli.flags import security
from draftwire_cli.flags.common import POSITIVE, flag, together
from draftwire_cli.flags.types import Number
from draftwire_cli.prompts import DEFAULT_PROMPTS

# Every request of a run is made beforehand, and kept until the run ends.
MAX_REQUESTS = 1_000_000
MAX_LOAD = 100_000


def several(each: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def values_of(text: str) -> list[Any]:
        values = [each(word.strip()) for word in text.split(",")]
        if len(set(values)) < len(values):
            raise ValueError(f"{text!r} has a value twice.")
        return sorted(values)

    return values_of


def address(text: str) -> str:
    if is_http(text):
        url = urlsplit(text)
        if not url.hostname or url.port == 0 or url.query or url.fragment:
            raise ValueError(f"{text!r} is not like http://HOST:PORT or http://HOST:PORT/v1.")
    return text


def request_rate(text: str) -> float:
    rate: float = click.FLOAT(text)
    if not (0.001 <= rate <= MAX_LOAD or rate == math.inf):
        raise ValueError(f"{text} is neither inf nor between 0.001 and {MAX_LOAD}.")
    return rate


_CONCURRENCY: dict[str, Any] = {"type": several(click.IntRange(1, MAX_LOAD)), "metavar": "N,..."}

server_flags = together(
    flag(
        "--address",
        "A gateway's gRPC HOST:PORT, or any OpenAI server's http://HOST:PORT.",
        type=address,
        metavar="TEXT",
        default=DEFAULT_ADDRESS,
    ),
    flag("--request-timeout", "Seconds after which a request fails.", type=Number(0.001, 86400)),
    flag("--api-key", "The key to send.", **security.API_KEY),
    security.trust_flags,
)

prompt_flags = together(
    flag(
        "--prompts",
        "Spec-Bench's JSON Lines, or one prompt a line.",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        default=DEFAULT_PROMPTS,
        show_default="a small built-in set",
    ),
    flag("--per-group", "Take only this many prompts of each group.", type=POSITIVE),
    flag("--max-tokens", "Most tokens in an answer.", type=POSITIVE, default=128),
)

load_flags = together(
    flag("--concurrency", "Requests in flight, such as 1,4,16: a run for each.", **_CONCURRENCY),
    flag("--max-concurrency", "vLLM's name for --concurrency.", **_CONCURRENCY),
    flag(
        "--request-rate",
        "Poisson arrivals a second, such as 0.5,2,8: a run for each. inf sends all at once.",
        type=several(request_rate),
        metavar="RATE,...",
    ),
    flag(
        "--num-prompts",
        "Requests in each run. Default: every prompt, and enough for the load.",
        type=click.IntRange(1, MAX_REQUESTS),
    ),
    flag(
        "--compare/--no-compare",
        "Run each load with speculation off too. Default: with --report.",
        default=None,
    ),
    flag(
        "--prefix-cache",
        "cold, the default, makes every prompt new to the server. warm sends each beforehand.",
        type=click.Choice(["cold", "warm"]),
    ),
    flag(
        "--report",
        "Write a page of plots to this HTML file.",
        type=click.Path(dir_okay=False, path_type=Path),
    ),
)


def access_from(values: dict[str, Any]) -> Access:
    tls = security.client_tls(values)
    if tls and values["address"].lower().startswith("http://"):
        raise click.UsageError("--ssl and --ssl-ca-certs need https://, not http://")
    return Access(values["address"], values["request_timeout"], values["api_key"], tls)


def levels_from(
    concurrency: Sequence[int] | None, rates: Sequence[float] | None, num_prompts: int | None
) -> list[Level]:
    if len(concurrency or ()) > 1 and len(rates or ()) > 1:
        raise click.UsageError("only one of --concurrency and --request-rate may be a list")
    caps: Sequence[int | None] = concurrency or [None if rates else 1]
    levels = [
        Level(cap, rate if rate < math.inf else None)
        for rate in rates or [math.inf]
        for cap in caps
    ]
    streams = max((each.concurrency or 0 for each in levels if not each.request_rate), default=0)
    if num_prompts and num_prompts < streams:
        raise click.UsageError(f"--num-prompts {num_prompts} cannot fill --concurrency {streams}")
    return levels


def check_writable(report: Path, prompts: Path) -> None:
    """Leaves an earlier report as it is, in case this run never gets to write its own."""
    try:
        if not report.exists():
            report.touch()
            report.resolve().unlink()
        elif report.samefile(prompts):
            raise click.UsageError("--report would overwrite the file of --prompts")
        else:
            report.open("a").close()
    except OSError as error:
        raise click.UsageError(f"--report cannot write {report}: {error.strerror}") from error
