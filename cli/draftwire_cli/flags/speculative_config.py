"""Turns vLLM's --speculative-config into the flags that mean the same here."""

from typing import Any

import click
from click.core import ParameterSource

from draftwire_draft.names import MTP, NGRAM

_NGRAM = ("ngram", "ngram_gpu", "[ngram]")
# The draft service tells these apart by the checkpoint's config.
_WITH_CHECKPOINT = ("draft_model", "eagle", "eagle3", "dflash", "dspark", "gemma4_mtp")
_MTP = ("mtp", "deepseek_mtp", "glm4_moe_mtp", "qwen3_next_mtp", "qwen3_5_mtp")
_LOOKUP_KEYS = ("prompt_lookup_max", "prompt_lookup_min")


def apply_speculative_config(ctx: click.Context) -> None:
    if (config := ctx.params.get("speculative_config")) is None:
        return
    params = {each.name: each for each in ctx.command.params}
    try:
        for name, value in _translate(dict(config), ctx.params.get("model")).items():
            value = params[name].type.convert(str(value), params[name], ctx)
            is_given = ctx.get_parameter_source(name) != ParameterSource.DEFAULT
            if is_given and ctx.params[name] != value:
                raise ValueError(f"it disagrees with {params[name].opts[0]}; give only one.")
            ctx.params[name] = value
    except ValueError as error:
        raise click.BadParameter(str(error), ctx, params["speculative_config"]) from error


def _translate(config: dict[str, Any], target: str | None) -> dict[str, Any]:
    values = {
        "draft": _drafter(config.pop("method", None), config.pop("model", None), target),
        "draft_revision": config.pop("revision", None),
        "num_speculative_tokens": config.pop("num_speculative_tokens", None),
    }
    if config.pop("draft_tensor_parallel_size", None) not in (None, 1):
        raise ValueError("a drafter runs on one device, so draft_tensor_parallel_size must be 1.")
    lookup = [key for key in _LOOKUP_KEYS if config.pop(key, None) is not None]
    if config:
        raise ValueError(
            f"leave out {', '.join(config)}. It takes method, model, revision and "
            "num_speculative_tokens."
        )
    if lookup:  # vLLM's own examples all set these, and they cannot change the text.
        keys = " and ".join(lookup)
        click.echo(f"Warning: not applied: {keys}. ngram weighs matches of all lengths.", err=True)
    return {name: value for name, value in values.items() if value is not None}


def _drafter(method: object, model: object, target: str | None) -> object:
    if method in _NGRAM or (method is None and model in _NGRAM):
        if model not in (None, *_NGRAM):
            raise ValueError("the method ngram takes no model.")
        return NGRAM
    if method in _MTP and model in (None, target):
        return MTP
    if method not in (None, *_MTP, *_WITH_CHECKPOINT):
        methods = ", ".join((MTP, *_WITH_CHECKPOINT))
        raise ValueError(f"the method {method!r} is not built. Use ngram, {methods}.")
    if not model:
        raise ValueError("it needs a model, or the method ngram or mtp.")
    return model
