"""Finds a checkpoint's files, in a folder or on the hub, and reads its tensors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Protocol

import huggingface_hub
import torch
import xxhash
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars
from safetensors import safe_open

from draftwire.errors import StartupError
from draftwire_engine.parallel.shards import Extent, locate

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_ONLY_SAFETENSORS = "only safetensors beside the config are loaded, and never a pickle"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns whatever a library raises over a missing or damaged file into one line."""
    try:
        yield
    except (StartupError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"cannot read {what}: {cause}") from error


class Weights(Protocol):
    def has(self, name: str) -> bool: ...

    def tensor(self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype) -> torch.Tensor: ...


class Checkpoint:
    """A shard is downloaded on first use, so a model that we cannot run is refused before."""

    def __init__(self, name: str, folder: Path | None = None) -> None:
        """Given the `folder` of another Checkpoint of this name, it has the same revision."""
        self.name = name
        self._on_hub = not Path(name).expanduser().is_dir()
        self.folder = folder or (
            _download_small_files(name) if self._on_hub else Path(name).expanduser()
        )
        self._digest = xxhash.xxh3_128()
        self._read: set[str] = set()

    @property
    def digest(self) -> str:
        """A hash of the tensors read so far."""
        return self._digest.hexdigest()

    @property
    def unread(self) -> list[str]:
        return sorted(self._files.keys() - self._read)

    def has(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype) -> torch.Tensor:
        """Reads only the part that `shape` names."""
        whole, part = locate(shape)
        if name not in self._files:
            raise StartupError(f"{self.name} has no tensor {name}")
        # Opened anew each time: a mapping kept open would hold every page that was read.
        with (
            reading(f"{name} of {self.name}"),
            safe_open(self._fetch(self._files[name]), "pt") as file,
        ):
            stored = file.get_slice(name)
            if (found := tuple(stored.get_shape())) != whole:
                raise StartupError(
                    f"{name} of {self.name} has shape {found}; its config says {whole}"
                )
            tensor: torch.Tensor = stored[part].to(dtype).contiguous()
        self._read.add(name)
        self._digest.update(tensor.view(torch.uint8).numpy().data)
        return tensor

    @cached_property
    def _files(self) -> dict[str, str]:
        """The file that holds each tensor."""
        with reading(f"the safetensors weights of {self.name}"):
            if (index := self.folder / _INDEX_FILE).exists():
                files = dict(json.loads(index.read_bytes())["weight_map"])
                for name in set(files.values()):
                    if not name.endswith(".safetensors") or Path(name).name != name:
                        raise ValueError(f"its index names {name!r}; {_ONLY_SAFETENSORS}")
                return files
            try:
                single = safe_open(self._fetch(_SINGLE_FILE), "pt")
            except (FileNotFoundError, EntryNotFoundError) as error:
                raise ValueError(f"{_SINGLE_FILE} cannot be found; {_ONLY_SAFETENSORS}") from error
            with single as file:
                return dict.fromkeys(file.keys(), _SINGLE_FILE)

    def _fetch(self, filename: str) -> Path:
        if not self._on_hub or (self.folder / filename).exists():
            return self.folder / filename
        # A snapshot's folder is named after its commit, so all files come from one revision.
        return Path(huggingface_hub.hf_hub_download(self.name, filename, revision=self.folder.name))


def _download_small_files(name: str) -> Path:
    with reading(f"{name} from the hub"), disable_progress_bars():
        try:
            # The config's commit, as in transformers: a mirror may list one that it lacks.
            commit = Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name
            return Path(
                huggingface_hub.snapshot_download(
                    name, revision=commit, allow_patterns=_SMALL_FILES
                )
            )
        except GatedRepoError as error:
            raise StartupError(f"{name} is gated: ask for access, and set HF_TOKEN") from error
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise StartupError(f"{name} is neither a folder nor a model on the hub") from error
        except LocalEntryNotFoundError as error:
            raise StartupError(
                f"{name} is not a folder, is not cached, and could not be fetched from the hub"
            ) from error
        except EntryNotFoundError as error:
            raise StartupError(f"{name} has no config.json") from error
