"""Tells whether a model has an MTP layer, without its weights and seldom with torch.

`draftwire serve` asks before it starts any service, since it must divide a GPU between them.
"""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from draftwire_draft.target_probe import find_folder, read_config
from draftwire_engine.checkpoint import hub
from draftwire_engine.checkpoint.files import read_index, read_safetensors_header
from draftwire_engine.checkpoint.gguf.files import find_files, is_gguf
from draftwire_engine.options import EngineOptions

logger = logging.getLogger(__name__)

_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_PROJECTION = re.compile(r"^mtp\.fc\.|\.eh_proj\.")
# These families declare an MTP layer, but `Family.mtp` has no layout for it.
_NOT_RUN = ("mimo", "nemotron_h")
# A GGUF's metadata on the model comes before its tokenizer.
_GGUF_START_BYTES = 1 << 16


def declared_layers(fields: dict[str, Any]) -> int:
    text = fields.get("text_config") or fields
    # Qwen3-Next's config does not mention its layer.
    default = int(text.get("model_type") == "qwen3_next")
    return int(next((text[name] or 0 for name in _COUNTS if name in text), default))


def has_mtp(model: str, options: EngineOptions) -> bool:
    """False too for a model that cannot be read, which its target will explain."""
    try:
        is_stored = (_probe_gguf if is_gguf(model) else _probe_safetensors)(model, options)
    except Exception as error:
        logger.info("looking for an MTP layer failed: %s", error)
        return False
    if is_stored is False:
        logger.warning("the files of %s lack its MTP layer", model)
    return bool(is_stored)


def _probe_safetensors(model: str, options: EngineOptions) -> bool | None:
    """Whether the files have the layer. None if the config declares none that we run."""
    folder = find_folder(model, options)
    fields = read_config(folder, options)
    if not declared_layers(fields) or fields.get("model_type") in _NOT_RUN:
        return None
    return options.load_format == "dummy" or any(map(_PROJECTION.search, _tensors(model, folder)))


def _tensors(model: str, folder: Path) -> Iterable[str]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if index.exists() and not whole.exists():
        return read_index(index)
    is_local = whole.exists() or Path(model).expanduser().is_dir()
    with whole.open("rb") if is_local else hub.open_remote(model, folder, whole.name) as file:
        _, entries = read_safetensors_header(file)
    return entries


def _probe_gguf(model: str, options: EngineOptions) -> bool | None:
    files = find_files(model, options.revision)
    with files.open(files.names[0]) as file:
        if b".nextn_predict_layers" not in file.read(_GGUF_START_BYTES):
            return None
    from draftwire_engine.checkpoint.opening import open_checkpoint
    from draftwire_engine.models import read_family

    checkpoint = open_checkpoint(model, options)
    if not declared_layers(checkpoint.fields) or not (layout := read_family(checkpoint).mtp()):
        return None
    return checkpoint.has(f"{layout.projection}.weight")
