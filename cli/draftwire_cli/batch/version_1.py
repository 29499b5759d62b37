"""Finds the requests of the answers in a results file of version 1.

Such a row says nothing of the model's contents. Its id is one hash of the request and of some flags
as they were typed, so it can only be compared with the ids that likely flags would have given.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import click
from huggingface_hub import try_to_load_from_cache

from draftwire_cli.batch.model_identity import ModelFiles
from draftwire_cli.batch.requests import Batch, make_id
from draftwire_cli.batch.results import Row

_HASHED_FLAGS = (
    "model",
    "revision",
    "load_format",
    "dtype",
    "quantization",
    "hf_overrides",
    "max_model_len",
    "chat_template",
    "generation_config",
    "override_generation_config",
    "reasoning_parser",
    "tool_call_parser",
    "simulate_acceptance",
)


def current_ids(
    answers: list[Row], batch: Batch, values: Mapping[str, Any], identity: dict[str, str]
) -> dict[str, str]:
    """Maps the ids of version 1 to today's. Raises if nothing ties those answers to this model."""
    if not (old := [row for row in answers if row.model is None]):
        return {}
    is_confirmed = len(old) < len(answers)  # The run that added newer rows checked the model.
    written = {row.model_name for row in old}
    names = {each for each in written if is_confirmed or _is_this_model(each, values, identity)}
    settings = _likely_settings(values, names)
    ids, custom_ids = {row.id for row in old}, {row.custom_id for row in old}
    asked_before = [
        each for each in batch.requests + batch.repeats if each.url and each.custom_id in custom_ids
    ]
    found = {}
    for request in asked_before:
        body = json.loads(batch.body(request))
        keys = (make_id(each, request.custom_id, request.url, body) for each in settings)
        if key := next((each for each in keys if each in ids), None):
            found[key] = request.id
    if found or is_confirmed or (names and not asked_before):
        return found
    if names:
        raise click.ClickException(
            "the output has answers that an earlier release made with other flags or to other "
            "requests, so it is left as it is; give the flags that wrote it, or name another "
            "--output-file"
        )
    name = min(written)
    raise click.ClickException(
        f"the output has answers of another model, {name}, so it is left as it is; name another "
        f"--output-file or, if that model has only been renamed, add --served-model-name {name}"
    )


def _likely_settings(values: Mapping[str, Any], names: Iterable[str]) -> list[list[Any]]:
    choices = {flag: [values[flag]] for flag in _HASHED_FLAGS}
    choices["model"] += {*names} - {values["model"]}
    if values["max_model_len"] is not None:
        choices["max_model_len"].append(None)
    if values["reasoning_parser"] in ("auto", "none"):  # Version 1 stored the default as None.
        choices["reasoning_parser"].insert(0, None)
    return list(map(list, product(*choices.values())))


def _is_this_model(name: str, values: Mapping[str, Any], identity: dict[str, str]) -> bool:
    """Compares contents if the named model is still on this machine, and otherwise names."""
    if name == values["model"]:
        return True
    if _is_here(name):
        return ModelFiles({**values, "model": name}).identify() == identity
    return name in values["served_model_names"] or Path(name).name == Path(values["model"]).name


def _is_here(name: str) -> bool:
    with suppress(ValueError, OSError):  # The name may be neither a hub id nor a path.
        path = Path(name).expanduser()
        is_local = path.is_file() or (path / "config.json").exists()
        return is_local or isinstance(try_to_load_from_cache(name, "config.json"), str)
    return False
