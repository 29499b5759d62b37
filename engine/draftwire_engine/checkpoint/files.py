"""Which files make up a checkpoint. Free of torch, so that the command line can read it quickly."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

# Each list is in transformers' order of preference.
VOCABULARIES = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json")
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_MAX_HEADER_BYTES = 100_000_000  # The safetensors format sets this limit.


def weight_candidates(config: Mapping[str, Any], load_format: str) -> tuple[str, ...]:
    """The first of these files that exists is the weights, or their index."""
    if named := config.get("transformers_weights"):
        _require_beside(named, "config", ".safetensors", ".safetensors.index.json")
        return (named,)
    return _SAFETENSORS + (() if load_format == "safetensors" else _PICKLES)


def read_index(path: Path) -> dict[str, str]:
    """Returns the shard that holds each tensor."""
    shards = dict(json.loads(path.read_bytes())["weight_map"])
    for shard in set(shards.values()):
        _require_beside(shard, "index", path.suffixes[-3])
    return shards


def read_safetensors_header(file: IO[bytes]) -> tuple[int, dict[str, Any]]:
    """Returns where the tensors begin, and an entry for each. A cut-off header has no entries."""
    size = int.from_bytes(file.read(8), "little")
    if size > _MAX_HEADER_BYTES:
        raise ValueError("it is not a safetensors file")
    text = file.read(size)
    entries = json.loads(text) if text and len(text) == size else {}
    entries.pop("__metadata__", None)
    return 8 + size, entries


def template_text(file_or_text: str) -> str:
    """Reads a --chat-template. A mistyped path must not become a template that renders it."""
    if "{{" in file_or_text or "{%" in file_or_text:
        return file_or_text
    return Path(file_or_text).expanduser().read_text(encoding="utf-8-sig")


def _require_beside(filename: str, source: str, *endings: str) -> None:
    """A checkpoint must not name a file outside its folder, or a pickle among safetensors."""
    if Path(filename).name != filename or not filename.endswith(endings):
        raise ValueError(f"its {source} names {filename!r}, not a {endings[0]} file beside it")
