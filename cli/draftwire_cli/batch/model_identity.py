"""Says what a model is, from the contents of its files and the flags that override them.

Results files store these hashes, so a model's must be the same in every release and on every
machine. That is why they are of the files' own fields, and not of what a library makes of them.
"""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

import xxhash

from draftwire.errors import StartupError
from draftwire.lora_modules import LoraModule
from draftwire_engine.checkpoint import hub
from draftwire_engine.checkpoint.files import (
    VOCABULARIES,
    read_index,
    read_safetensors_header,
    template_text,
    weight_candidates,
)
from draftwire_engine.checkpoint.gguf.files import find_files, is_gguf, refuse_untagged
from draftwire_engine.checkpoint.hf_overrides import override_fields
from draftwire_engine.lora.config import find_folder, find_weights, read_config
from draftwire_engine.options import ONLINE_QUANTIZATIONS
from draftwire_target.startup.generation_rules import APPLIED

Json = dict[str, Any]

_VOCABULARIES = (*VOCABULARIES, "tiktoken.model")
# These say how a file was saved, and change no answer.
_BOOKKEEPING = {"transformers_version", "name_or_path", "use_cache", "is_local", "local_files_only"}
_NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
_GENERATION_SETTINGS = (*_NEUTRAL, *APPLIED, "do_sample", "max_new_tokens")
_BLOCK_BYTES = 1 << 20
_CUT_OFF = "{} is cut off; download it again"


class ModelFiles:
    """The model that a command's flags name. A hub model is pinned to its current commit."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self._name = values, values["model"]
        self._gguf_files: tuple[str, ...] = ()
        self._hashed: dict[tuple[Path, int, int], list[str]] = {}
        with self._naming_errors():
            if is_gguf(self._name):
                files = find_files(self._name, values["revision"])
                self._folder, self._repository = files.folder, files.repository
                self._gguf_files = files.names
            elif (folder := Path(self._name).expanduser()).is_dir():
                self._folder, self._repository = folder, None
            else:
                self._folder = hub.download_small_files(self._name, values["revision"])
                self._repository = self._name

    @property
    def commit(self) -> str | None:
        return self._folder.name if self._repository else None

    def identify(self) -> dict[str, str]:
        """Hashes each part of the model, and downloads the weights if they are not cached."""
        with self._naming_errors():
            config = override_fields(self._json("config.json"), self._values["hf_overrides"] or {})
            own_dtype, older_dtype = config.pop("dtype", None), config.pop("torch_dtype", None)
            dtype, rounding = self._values["dtype"], self._values["quantization"]
            is_dummy = self._values["load_format"] == "dummy"
            parts = {
                "config": [_meaningful(config), *self._quantization_files()],
                "weights": [
                    self._weights(),
                    is_dummy,
                    rounding if rounding in ONLINE_QUANTIZATIONS else None,
                ],
                "dtype": (own_dtype or older_dtype) if dtype == "auto" else dtype,
                "tokenizer": self._tokenizer(),
                "chat_template": self._chat_templates(),
                "sampling_defaults": self._sampling_defaults(config),
                "simulated_acceptance": self._values["simulate_acceptance"],
            }
        return {name: _digest(part) for name, part in parts.items()}

    def _quantization_files(self) -> list[Json]:
        gptq = self._json("quantize_config.json")
        return [self._json("hf_quant_config.json"), *([gptq] if gptq else [])]

    def _weights(self) -> object:
        if self._values["load_format"] == "dummy" and not self._gguf_files:
            return None
        # A shard that the target never reads, such as a vision tower's, may be absent.
        paths = filter(Path.exists, map(self._fetch, self._gguf_files or self._weight_files()))
        with ThreadPoolExecutor(8) as pool:
            return sorted(chain.from_iterable(pool.map(self._hashes, paths)))

    def _weight_files(self) -> list[str]:
        for name in weight_candidates(self._json("config.json"), self._values["load_format"]):
            if (path := self._fetch(name)).exists():
                return sorted(set(read_index(path).values())) if path.suffix == ".json" else [name]
        raise ValueError("it has no weights")

    def _hashes(self, path: Path) -> list[str]:
        """Hashes a file once, and again only if it has changed."""
        status = path.stat()
        if (key := (path, status.st_size, status.st_ctime_ns)) not in self._hashed:
            with path.open("rb") as file:
                self._hashed[key] = (
                    _hash_tensors(file)
                    if path.suffix == ".safetensors"
                    else [_hash_bytes(file, status.st_size)]
                )
        return self._hashed[key]

    def _tokenizer(self) -> object:
        if self._gguf_files:
            return None
        settings = _meaningful(self._json("tokenizer_config.json"))
        settings.pop("chat_template", None)
        parts: list[object] = [settings]
        parts += map(self._json, ("special_tokens_map.json", "added_tokens.json"))
        if name := next((each for each in _VOCABULARIES if self._fetch(each).exists()), None):
            is_json = name.endswith(".json")
            parts.append(self._json(name) if is_json else self._hashes(self._folder / name))
        if name == "vocab.json":
            parts.append(self._text("merges.txt"))
        return parts

    def _chat_templates(self) -> dict[str, str]:
        if (given := self._values["chat_template"]) is not None:
            named = {"default": template_text(given)}
        elif own := self._text("chat_template.jinja"):
            tool_use = self._text("additional_chat_templates/tool_use.jinja")
            named = {"default": own, "tool_use": tool_use}
        elif isinstance(own := self._json("tokenizer_config.json").get("chat_template", ""), list):
            named = {each["name"]: each["template"] for each in own}
        else:
            named = {"default": own}
        # Jinja reads every line end alike, and drops the last.
        return {
            name: text.replace("\r\n", "\n").removesuffix("\n")
            for name, text in named.items()
            if text
        }

    def _sampling_defaults(self, config: Json) -> object:
        source = self._values["generation_config"]
        given = self._values["override_generation_config"] or {}
        if source not in ("auto", "vllm"):
            path = Path(source, "generation_config.json").expanduser()
            given = _meaningful(json.loads(path.read_bytes())) | given
        if self._gguf_files:  # A GGUF file's defaults are hashed with its weights.
            return [source == "auto", given]
        own = _meaningful(self._json("generation_config.json"))
        if not own:  # Older checkpoints keep these settings in config.json.
            own = {name: config[name] for name in _GENERATION_SETTINGS if name in config}
            own["eos_token_id"] = config.get("eos_token_id")
        sampling = {name: own.pop(name, None) for name in _NEUTRAL}
        if not own.pop("do_sample", False):
            sampling = {"temperature": 0, "repetition_penalty": sampling["repetition_penalty"]}
        if source != "auto":
            sampling, own = {}, {"eos_token_id": own.get("eos_token_id")}
        own = {name: value for name, value in own.items() if name not in given}
        chosen = {
            name: float(value) if name in _NEUTRAL else value
            for name, value in (sampling | given).items()
            if value not in (None, _NEUTRAL.get(name))
        }
        return [own, chosen]

    def _fetch(self, filename: str) -> Path:
        """Downloads the file if the hub has it. The returned path may not exist."""
        if self._repository and not (self._folder / filename).exists():
            hub.download(self._repository, self._folder, filename)
        return self._folder / filename

    def _text(self, filename: str) -> str:
        """Returns "" for a missing file, and for any file beside a GGUF, which ignores them."""
        path = self._folder / filename
        return path.read_text("utf-8-sig") if path.exists() and not self._gguf_files else ""

    def _json(self, filename: str) -> Json:
        try:
            return dict(json.loads(self._text(filename) or "{}"))
        except ValueError as error:
            raise ValueError(f"{filename} is not JSON: {error}") from error

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A damaged file, or the hub's client, may raise anything.
            if not is_gguf(self._name):
                refuse_untagged(self._name, self._values["revision"])
            if isinstance(error, StartupError):
                raise
            raise StartupError(f"cannot read the model {self._name}: {error}") from error


def pin_adapter(module: LoraModule) -> LoraModule:
    """An adapter on the hub gets its current commit."""
    if not hub.is_hub_id(module.path):
        return module
    return module._replace(revision=find_folder(module.path, module.revision).name)


def identify_adapter(module: LoraModule) -> str:
    """Hashes a pinned adapter's tensors, and the settings that scale them."""
    config = read_config(module.path, folder := find_folder(module.path, module.revision))
    patterns = [
        [(pattern.pattern, value) for pattern, value in each.items()]
        for each in (config.rank_pattern, config.alpha_pattern)
    ]
    try:
        with (path := find_weights(module.path, folder)).open("rb") as file:
            is_pickle, size = path.suffix == ".bin", path.stat().st_size
            weights = [_hash_bytes(file, size)] if is_pickle else sorted(_hash_tensors(file))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot read the adapter {module.path}: {error}") from error
    return _digest([config.rank, config.alpha, config.is_rank_stabilized, patterns, weights])


def _hash_tensors(file: IO[bytes]) -> list[str]:
    """Hashes each tensor separately, so that sharding does not change the result."""
    try:
        start, entries = read_safetensors_header(file)
    except ValueError as error:
        raise ValueError(f"{file.name} is not a safetensors file") from error
    if file.tell() < start:
        raise ValueError(_CUT_OFF.format(file.name))
    hashes = []
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        first, last = entry["data_offsets"]
        file.seek(start + first)
        values = _hash_bytes(file, last - first)
        hashes.append(_digest([name, entry["dtype"], entry["shape"], values]))
    return hashes


def _hash_bytes(file: IO[bytes], count: int) -> str:
    digest = xxhash.xxh3_128()
    while count > 0:
        if not (block := file.read(min(count, _BLOCK_BYTES))):
            raise ValueError(_CUT_OFF.format(file.name))
        digest.update(block)
        count -= len(block)
    return digest.hexdigest()


def _meaningful(fields: Json) -> Json:
    return {
        name: _meaningful(value) if name.endswith("_config") and isinstance(value, dict) else value
        for name, value in fields.items()
        if not name.startswith("_") and name not in _BOOKKEEPING
    }


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
