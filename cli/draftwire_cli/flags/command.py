"""A click command that also reads the forms in which vLLM takes its flags."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from draftwire_cli.flags.config_file import read_config_file
from draftwire_cli.flags.redundant import WITH_VALUE
from draftwire_cli.flags.speculative_config import apply_speculative_config
from draftwire_cli.flags.vllm import refuse_flags

_SEVERAL_VALUES = ("served_model_names", "api_keys", "lora_modules")


class VllmCommand(click.Command):
    """Takes --max_model_len, --model M, --no-FLAG, --api-key A B, --hf-overrides.key VALUE and
    --config FILE, by rewriting them to what click parses."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # The shell is asking for completions.
            return super().parse_args(ctx, args)
        line = _CommandLine(self, ctx, args)
        if "config" in line.options_by_name and (path := line.value_of("config")):
            ctx.default_map = {**(ctx.default_map or {}), **read_config_file(path, self, ctx)}
        rest = super().parse_args(ctx, line.words(has_model="model" in (ctx.default_map or {})))
        ctx.params.update(line.switches)
        apply_speculative_config(ctx)
        return rest


class _CommandLine:
    def __init__(self, command: click.Command, ctx: click.Context, args: list[str]) -> None:
        self._ctx = ctx
        options = [each for each in command.get_params(ctx) if isinstance(each, click.Option)]
        self.options_by_name = {each.name: each for each in options}
        self._options = {name: each for each in options for name in each.opts + each.secondary_opts}
        self._arguments = [each.name for each in command.params if isinstance(each, click.Argument)]
        self._flags: list[tuple[str, str | None]] = []
        self._objects: dict[str, dict[str, Any]] = {}  # These come as --FLAG.key VALUE.
        self._model: list[str] = []
        # Each bare word is kept with the flag before it, if that flag takes several values.
        self._loose: list[tuple[str, str | None]] = []
        self._unknown: dict[str, Any] = {}  # This maps the flags that we lack to their values.
        self.switches: dict[str, bool] = {}  # A --no-FLAG turned these off.
        self._read(iter(args))
        models = [*self._model, *(word for word, _ in self._loose)]
        refuse_flags(self._unknown, self._options, models, ctx)

    def value_of(self, name: str) -> str | None:
        option = self.options_by_name[name]
        given = [value for flag, value in self._flags if flag in option.opts]
        if len(given) > 1:  # Ignoring either one could drop an API key.
            raise click.UsageError(f"give {option.opts[0]} only once", self._ctx)
        return given[0] if given else option.resolve_envvar_value(self._ctx)

    def words(self, *, has_model: bool) -> list[str]:
        # In `serve --api-key KEY MODEL`, the last value is the command's argument.
        given = len(self._model) + sum(flag is None for _, flag in self._loose)
        missing = len(self._arguments) - max(given, has_model)
        arguments: list[str] = []
        values: list[tuple[str, str | None]] = []
        for word, flag in reversed(self._loose):
            if flag and missing <= 0:
                values.insert(0, (flag, word))
            else:
                arguments.insert(0, word)
                missing -= flag is not None
        objects = [(flag, json.dumps(value)) for flag, value in self._objects.items()]
        flags = [*self._flags, *values, *objects]
        words = [word for pair in flags for word in pair if word is not None]
        return [*words, "--", *self._model, *arguments]

    def _read(self, words: Iterator[str]) -> None:
        takes_more = None
        for word in words:
            if word == "--":
                self._loose += [(each, None) for each in words]
            elif word.startswith("-") and word != "-":
                takes_more = self._read_flag(word, words)
            else:
                self._loose.append((word, takes_more))

    def _read_flag(self, word: str, words: Iterator[str]) -> str | None:
        """Returns the flag if more values may follow it."""
        written, equals, inline = word.partition("=")
        flag, *keys = written.split(".")
        flag = flag.replace("_", "-")

        def value() -> str:
            if (text := inline if equals else next(words, None)) is None:
                raise click.UsageError(f"Option '{flag}' requires an argument.", self._ctx)
            return text

        option, negated = self._options.get(flag), self._options.get(flag.replace("--no-", "--"))
        if flag == "--model" and "model" in self._arguments:
            self._model = [value()]
        elif option is None and negated and negated.is_flag:
            self.switches[str(negated.name)] = False
        elif option is None and flag.lstrip("-") in WITH_VALUE:
            _set_nested(self._unknown, [flag, *keys], value())
        elif option is None:
            self._unknown[flag] = inline if equals else True
        elif option.is_flag:
            self._flags.append((flag + equals + inline, None))
            self.switches.pop(str(option.name), None)
        elif keys:
            _set_nested(self._objects.setdefault(option.opts[0], {}), keys, value())
        else:
            self._flags.append((flag, value()))
            return flag if option.name in _SEVERAL_VALUES else None
        return None


def _set_nested(fields: dict[str, Any], keys: list[str], text: str) -> None:
    for key in keys[:-1]:
        if not isinstance(fields.get(key), dict):
            fields[key] = {}
        fields = fields[key]
    fields[keys[-1]] = text
    with suppress(ValueError, RecursionError):
        fields[keys[-1]] = json.loads(text)
