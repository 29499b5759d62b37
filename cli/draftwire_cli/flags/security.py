"""Flags for API keys and certificates."""

import os
import re
from pathlib import Path
from typing import Any

import click

from draftwire.tls import Tls
from draftwire_cli.flags.common import flag, together
from draftwire_cli.flags.types import AccessOption

VLLM_API_KEY = "VLLM_API_KEY"
_FILE: dict[str, Any] = {
    "type": click.Path(exists=True, dir_okay=False, path_type=Path),
    "cls": AccessOption,
}


def api_key(text: str) -> str:
    """Strips the newline and byte order mark that a key read from a file may have."""
    if not re.fullmatch(r"[!-~]+", key := text.strip().removeprefix("\ufeff")):
        raise ValueError("a key is one or more ASCII characters, without spaces.")
    return key


def _or_vllms_key(_: click.Context, __: click.Option, keys: tuple[str, ...]) -> tuple[str, ...]:
    """A deployment that moves from vLLM must not lose its authentication on the way."""
    if keys or VLLM_API_KEY not in os.environ:
        return keys
    try:
        return (api_key(os.environ[VLLM_API_KEY]),)
    except ValueError as error:
        raise click.UsageError(f"{VLLM_API_KEY} is set, but {error}") from None


API_KEY: dict[str, Any] = {"type": api_key, "metavar": "KEY"}

identity_flags = together(
    flag("--ssl-certfile", "The PEM certificate to present.", **_FILE),
    flag("--ssl-keyfile", "Its key.", **_FILE),
)
front_flags = together(
    flag(
        "--api-key",
        "A key that clients must send. Repeat for more.",
        to="api_keys",
        multiple=True,
        callback=_or_vllms_key,
        cls=AccessOption,
        **API_KEY,
    ),
    flag(
        "--share-cache-across-keys",
        "Let all keys share the prefix cache and earlier answers. Each can then guess the others' "
        "prompts.",
        is_flag=True,
    ),
    identity_flags,
)
mtls_flags = together(
    flag("--mtls-certfile", "This service's PEM certificate, for mutual TLS.", **_FILE),
    flag("--mtls-keyfile", "Its key.", **_FILE),
    flag("--mtls-ca-certs", "Who signs the other services' certificates.", **_FILE),
)
trust_flags = together(
    flag("--ssl", "Use TLS, trusting the usual authorities.", is_flag=True),
    flag("--ssl-ca-certs", "Use TLS, trusting these PEM certificates.", **_FILE),
)


def front_tls(values: dict[str, Any]) -> Tls | None:
    files = _all_or_none(values, "ssl_certfile", "ssl_keyfile")
    return Tls(*files) if files else None


def mutual_tls(values: dict[str, Any]) -> Tls | None:
    files = _all_or_none(values, "mtls_certfile", "mtls_keyfile", "mtls_ca_certs")
    return Tls(*files) if files else None


def client_tls(values: dict[str, Any]) -> Tls | None:
    identity = _all_or_none(values, "ssl_certfile", "ssl_keyfile")
    if identity or values["ssl"] or values["ssl_ca_certs"]:
        return Tls(values.get("ssl_certfile"), values.get("ssl_keyfile"), values["ssl_ca_certs"])
    return None


def _all_or_none(values: dict[str, Any], *names: str) -> list[Path]:
    given = [values[name] for name in names if values.get(name)]
    if 0 < len(given) < len(names):
        *others, last = ("--" + name.replace("_", "-") for name in names)
        raise click.UsageError(f"{', '.join(others)} and {last} go together")
    return given
