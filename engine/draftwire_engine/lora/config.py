"""PEFT's adapter_config.json. Free of torch, so that the command line can read it quickly."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from draftwire.errors import StartupError
from draftwire_engine.checkpoint import hub
from draftwire_engine.unsupported import refuse_if

MERGE = "merge the adapter into its base, and serve that"
_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # PEFT prefers the first.
# PEFT reads these settings to choose the modules or to train. The saved tensors show their result.
_TRAINING_KEYS = {
    "astra_config",
    "auto_mapping",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_config",
    "megatron_core",
    "merge_weights",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "task_type",
}
_FEATURES = {
    "alora_invocation_tokens": "Activated LoRA",
    "layer_replication": "replicated layers",
    "lora_bias": "trained biases",
    "target_parameters": "LoRA on experts or other parameters",
    "trainable_token_indices": "trained embeddings",
    "use_dora": "DoRA",
}
# The others, such as PiSSA, OLoRA and LoftQ, also change the base's weights.
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


class Base(NamedTuple):
    """The model that an adapter was trained on, and the adapter's highest rank."""

    model: str
    revision: str | None
    rank: int


@dataclass(frozen=True)
class AdapterConfig:
    base: str | None
    base_revision: str | None
    rank: int
    alpha: float
    rank_pattern: Mapping[re.Pattern[str], int]
    alpha_pattern: Mapping[re.Pattern[str], float]
    is_rank_stabilized: bool
    targets: tuple[str, ...]  # These end the adapted modules' names. A regex gives none.
    skips_targets: bool  # Other settings leave out some of the modules that they name.

    def rank_of(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.rank))

    def scale_of(self, module: str) -> float:
        rank, alpha = self.rank_of(module), _first_match(self.alpha_pattern, module, self.alpha)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)


def find_base(name: str, revision: str | None = None) -> Base | None:
    """Returns None unless `name`, a folder or a hub id, is an adapter."""
    if hub.is_hub_id(name) and hub.is_cached_without(name, revision, _CONFIG):
        return None
    try:
        folder = find_folder(name, revision)
    except StartupError:
        return None  # Opening it as a model will say what is wrong.
    if any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        return None
    config = read_config(name, folder)
    if not config.base:
        raise StartupError(f"the adapter {name} names no base in base_model_name_or_path")
    return Base(
        config.base, config.base_revision, max([config.rank, *config.rank_pattern.values()])
    )


def find_folder(name: str, revision: str | None) -> Path:
    """Of an adapter on the hub, it downloads only the config."""
    folder = Path(name).expanduser()
    if not folder.exists():
        return hub.download_config(name, revision, _CONFIG)
    if revision:
        raise StartupError(f"{name} is a folder, so it has no revision {revision}")
    if not (folder / _CONFIG).is_file():
        raise StartupError(f"{name} has no {_CONFIG}")
    return folder


def find_weights(name: str, folder: Path) -> Path:
    for filename in _WEIGHT_FILES:
        if not Path(name).expanduser().exists() and not (folder / filename).exists():
            hub.download(name, folder, filename)
        if (folder / filename).exists():
            return folder / filename
    raise StartupError(f"{name} has no {' or '.join(_WEIGHT_FILES)}")


def is_config_newer(weights: Path) -> bool:
    return weights.with_name(_CONFIG).stat().st_mtime_ns > weights.stat().st_mtime_ns


def read_config(name: str, folder: Path) -> AdapterConfig:
    try:
        return _parse(json.loads((folder / _CONFIG).read_bytes()))
    except (OSError, ValueError, OverflowError, RecursionError, re.error) as error:
        raise StartupError(f"cannot read {_CONFIG} of {name}: {error}") from error


def _parse(fields: Any) -> AdapterConfig:
    """The defaults are PEFT's."""
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    kind, bias = fields.pop("peft_type", "LORA"), fields.pop("bias", "none")
    refuse_if(f"the peft_type {kind}", kind != "LORA")
    refuse_if(f"trained biases (bias is {bias})", bias != "none")
    init = fields.pop("init_lora_weights", True)
    refuse_if(
        f"init_lora_weights {init}, and so a changed base",
        init is not None and str(init).lower() not in _PLAIN_INITS,
    )
    if saved := fields.pop("modules_to_save", None):
        raise ValueError(f"it has fully trained modules (modules_to_save is {saved}); {MERGE}")
    targets = fields.pop("target_modules", None)
    base, revision = fields.pop("base_model_name_or_path", None), fields.pop("revision", None)
    config = AdapterConfig(
        str(base) if base else None,
        str(revision) if revision else None,
        _rank("r", fields.pop("r", 8)),
        _alpha("lora_alpha", fields.pop("lora_alpha", 8)),
        {key: _rank(where, x) for key, where, x in _pop_patterns(fields, "rank_pattern")},
        {key: _alpha(where, x) for key, where, x in _pop_patterns(fields, "alpha_pattern")},
        bool(fields.pop("use_rslora", False)),
        tuple(map(str, targets)) if isinstance(targets, list) else (),
        any(fields.get(key) is not None for key in ("exclude_modules", "layers_to_transform")),
    )
    # Each variant of LoRA has a key that is off by default, so this also refuses future ones.
    for key, value in fields.items():
        feature = f"{_FEATURES[key]} ({key})" if key in _FEATURES else key
        refuse_if(feature, value and key not in _TRAINING_KEYS)
    return config


def _pop_patterns(fields: dict[str, Any], name: str) -> list[tuple[re.Pattern[str], str, Any]]:
    """Lists each regex, its name in an error and its value."""
    if not isinstance(patterns := fields.pop(name, None) or {}, dict):
        raise ValueError(f"{name} is not a JSON object")
    # As in PEFT, a pattern matches the end of a module's name, from a dot.
    return [(re.compile(rf"(.*\.)?({key})$"), f"{key} in {name}", x) for key, x in patterns.items()]


def _rank(where: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{where} is {value!r}, not a positive integer")
    return value


def _alpha(where: str, value: Any) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"{where} is {value!r}, not a number")
    return float(value)


def _first_match(patterns: Mapping[re.Pattern[str], float], module: str, default: float) -> float:
    return next((x for key, x in patterns.items() if key.match(module)), default)
