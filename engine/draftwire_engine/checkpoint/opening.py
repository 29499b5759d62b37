"""Opens a checkpoint by its name, whatever its format."""

from pathlib import Path

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from draftwire_engine.checkpoint.gguf.files import is_gguf, refuse_untagged
from draftwire_engine.checkpoint.hugging_face import HfCheckpoint
from draftwire_engine.checkpoint.interface import Checkpoint
from draftwire_engine.options import EngineOptions

_SIGNS_OF_WEIGHTS = ("*.safetensors", "*.bin", "*.index.json")


def open_checkpoint(
    name: str, options: EngineOptions | None = None, folder: Path | None = None
) -> Checkpoint:
    """Given the `folder` of an earlier checkpoint of this name, it opens the same commit."""
    options = options or EngineOptions()
    if is_gguf(name):
        return GgufCheckpoint(name, options, folder)
    try:
        checkpoint = HfCheckpoint(name, options, folder)
    except StartupError:
        refuse_untagged(name, options.revision)
        raise
    # A repository of GGUFs may have a config too.
    if not any(any(checkpoint.folder.glob(each)) for each in _SIGNS_OF_WEIGHTS):
        refuse_untagged(name, options.revision)
    return checkpoint
