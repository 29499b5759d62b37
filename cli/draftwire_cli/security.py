"""Flags for API keys and certificates."""

import os
import re
from pathlib import Path
from typing import Any

import click

from draftwire.tls import Tls
from draftwire_cli.flags import flag, together

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def api_key(text: str) -> str:
    """Strips the newline and byte order mark that a key read from a file may have."""
    if not re.fullmatch(r"[!-~]+", key := text.strip().removeprefix("\ufeff")):
        raise ValueError("a key is one or more ASCII characters, without spaces.")
    return key


def _refuse_blank(_: click.Context, option: click.Option, keys: tuple[str, ...]) -> tuple[str, ...]:
    """click treats a blank variable as unset, so an empty secret would turn authentication off."""
    if not keys and str(option.envvar) in os.environ:
        raise click.BadParameter("the variable is set but blank. Unset it to serve without a key.")
    return keys


API_KEY: dict[str, Any] = {"type": api_key, "metavar": "KEY"}

identity_flags = together(
    flag("--ssl-certfile", "The PEM certificate to present.", type=_FILE),
    flag("--ssl-keyfile", "Its key.", type=_FILE),
)
front_flags = together(
    flag(
        "--api-key",
        "A key that clients must send. Repeat for more.",
        to="api_keys",
        multiple=True,
        callback=_refuse_blank,
        **API_KEY,
    ),
    identity_flags,
)
mtls_flags = together(
    flag("--mtls-certfile", "This service's PEM certificate, for mutual TLS.", type=_FILE),
    flag("--mtls-keyfile", "Its key.", type=_FILE),
    flag("--mtls-ca-certs", "Who signs the other services' certificates.", type=_FILE),
)
trust_flags = together(
    flag("--ssl", "Use TLS, trusting the usual authorities.", is_flag=True),
    flag("--ssl-ca-certs", "Use TLS, trusting these PEM certificates.", type=_FILE),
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
