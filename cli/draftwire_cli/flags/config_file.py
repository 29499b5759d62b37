"""--config FILE: flags in YAML, as vLLM writes them."""

import json
from pathlib import Path
from typing import Any

import click
import yaml

from draftwire_cli.flags.types import AccessOption
from draftwire_cli.flags.vllm import refuse_flags


def read_config_file(path: str, command: click.Command, ctx: click.Context) -> dict[str, Any]:
    try:
        raw = Path(path).read_bytes()
        typed, as_written = yaml.safe_load(raw), yaml.load(raw, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        # YAML's own message quotes the line, which may hold an API key.
        where = f" at line {mark.line + 1}" if (mark := error.problem_mark) else ""
        raise click.UsageError(
            f"cannot read {path}: it is not valid YAML{where}. Quote a value with special signs.",
            ctx,
        ) from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise click.UsageError(f"cannot read {path}: {error}", ctx) from error
    if not isinstance(typed, dict | None):
        raise click.UsageError(f"{path} must have lines such as `max-model-len: 32k`", ctx)
    # YAML would read the name 1.10 as the number 1.1, and the key 0123 as 83.
    settings = {
        str(key): _as_written(value, as_written.get(key, value))
        for key, value in (typed or {}).items()
    }
    return defaults_from(settings, command, ctx)


def _as_written(value: Any, text: Any) -> Any:
    """A null in a list becomes "", so that a missing API key does not become the key `null`."""
    if isinstance(value, list):
        return ["" if each is None else own for each, own in zip(value, text, strict=True)]
    return value if isinstance(value, dict | None) else text


def defaults_from(
    settings: dict[str, Any], command: click.Command, ctx: click.Context
) -> dict[str, Any]:
    """Makes a click default map of flags that are named without their leading dashes."""
    params = {name: each for each in command.params for name in each.opts + each.secondary_opts}
    if "model" in params:
        params["--model"] = params["model"]
    params.pop("--config", None)
    by_flag = {"--" + key.replace("_", "-"): value for key, value in settings.items()}
    unknown = {flag: by_flag.pop(flag) for flag in list(by_flag) if flag not in params}
    refuse_flags(unknown, params, [by_flag.get("--model")], ctx)
    defaults: dict[str, Any] = {}
    for flag, value in by_flag.items():
        param = params[flag]
        if isinstance(param, AccessOption) and value in (None, {}):
            value = ""  # The option refuses an empty value.
        if value is None:
            continue
        if param.multiple:
            several = value if isinstance(value, list | tuple) else [value]
            defaults[str(param.name)] = list(map(_as_text, several))
        elif flag in param.secondary_opts:
            defaults[str(param.name)] = not click.BOOL.convert(_as_text(value), param, ctx)
        else:
            defaults[str(param.name)] = _as_text(value)
    return defaults


def _as_text(value: object) -> str:
    """Each value is then checked as if it had been typed."""
    return json.dumps(value, default=str) if isinstance(value, dict | list | tuple) else str(value)
