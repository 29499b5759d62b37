"""The types of flags' values."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from draftwire.lora_modules import LoraModule
from draftwire.rpc import join_address, split_address
from draftwire_engine.options import DTYPES
from draftwire_gateway.formats.template_variables import reserved_variable

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


class AccessOption(click.Option):
    """An option that guards access. click takes an empty variable, and YAML an empty value, as
    not given, so a secret that failed to arrive would leave the server open."""

    def consume_value(
        self, ctx: click.Context, opts: Mapping[str, Any]
    ) -> tuple[Any, ParameterSource]:
        value, source = super().consume_value(ctx, opts)
        if source is ParameterSource.COMMANDLINE:
            texts = value if self.multiple else [value]
            if any(not text.strip() or _is_flag(text, ctx.command) for text in texts):
                raise click.BadParameter("its value is empty or missing.", ctx, self)
        elif source is ParameterSource.DEFAULT_MAP:
            if value in ("", [], [""]):
                problem = "it is empty in --config. Quote a value that starts with #."
                raise click.BadParameter(problem, ctx, self)
        elif not os.getenv(str(self.envvar), "unset").strip():
            problem = "the variable is set but blank. Unset it to go without."
            raise click.BadParameter(problem, ctx, self)
        return value, source


def _is_flag(text: str, command: click.Command) -> bool:
    """In `--api-key $UNSET --enforce-eager`, the next flag would become the key."""
    name = text.partition("=")[0].replace("_", "-")
    return name.startswith("-") and any(name in p.opts + p.secondary_opts for p in command.params)


class Size(click.IntRange):
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])", str(value).strip()):
            number, unit = filter(None, match.groups())
            base = 1000 if unit.islower() else 1024
            value = int(Decimal(number) * base ** ("kmgt".index(unit.lower()) + 1))
        return super().convert(value, param, ctx)


class ContextLength(Size):
    """vLLM's auto and -1 ask for the longest context that fits, which is the default here."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return None if str(value).lower() in ("auto", "-1") else super().convert(value, param, ctx)


class Dtype(click.Choice[str]):
    def __init__(self) -> None:
        super().__init__([*DTYPES, *_DTYPE_ALIASES])

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        name = super().convert(value, param, ctx)
        return _DTYPE_ALIASES.get(name, name)


class Name(click.types.StringParamType):
    """A name may have spaces, at which click would split a variable into several."""

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return [rv]


class Module(Name):
    name = "NAME=PATH"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return LoraModule.parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return [rv] if rv.lstrip().startswith("{") else rv.split()


class Number(click.FloatRange):
    """NaN compares false with both ends of a range, and so would pass it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail("nan is not a number.", param, ctx)
        return number


def device_name(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", text.lower()):
        raise ValueError(f"{text!r} is not auto, cpu, cuda or cuda:N.")
    return text.lower()


def host_name(text: str) -> str:
    if not text.strip():  # An empty host would listen on every interface.
        raise ValueError("it is empty. To listen on every interface, give 0.0.0.0.")
    return text


def folder_name(text: str) -> str:
    """The folder need not exist, since a trainer may create it later."""
    if not text.strip():  # An empty path would allow the working folder.
        raise ValueError("it is empty.")
    return str(Path(text).expanduser().absolute())


def host_and_port(text: str) -> str:
    return join_address(*split_address(text))


def json_strings(value: str | Sequence[str]) -> tuple[str, ...]:
    with suppress(ValueError, RecursionError):
        names = json.loads(value) if isinstance(value, str) else list(value)
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return tuple(names)
    raise ValueError(f"""{value!r} is not a JSON list of strings, such as '["*"]'.""")


def template_variables(text: str) -> dict[str, Any]:
    if name := reserved_variable(variables := json_object(text)):
        raise ValueError(f"a template variable cannot be named {name}.")
    return variables


def json_object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{text!r} is not a JSON object.")
    return fields
