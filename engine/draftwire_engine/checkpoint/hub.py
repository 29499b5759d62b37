"""Downloads a checkpoint's files, all from one commit."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from draftwire.errors import StartupError

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


class Unreachable(StartupError):
    """The hub does not answer."""


def is_hub_id(name: str) -> bool:
    """Tells a hub id from a local path. Either may end in a GGUF's tag."""
    source = name.rpartition(":")[0] or name
    is_path = any(Path(each).expanduser().exists() for each in (name, source))
    return not (is_path or source.lower().endswith(".gguf"))


def download_small_files(name: str, revision: str | None) -> Path:
    """Returns the snapshot's folder, which is named after its commit."""
    with _fetching(name, revision):
        # Like transformers, this takes the config's commit, since a mirror may list one it lacks.
        config = Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision))
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=config.parent.name, allow_patterns=_SMALL_FILES
            )
        )


def download_config(name: str, revision: str | None, filename: str) -> Path:
    """Returns the folder of a snapshot that has at least this file."""
    with _fetching(name, revision, filename):
        return Path(huggingface_hub.hf_hub_download(name, filename, revision=revision)).parent


def is_cached_without(name: str, revision: str | None, filename: str) -> bool:
    """Tells whether the cache has a model's config.json but not this file, without the hub."""
    with suppress(HFValidationError):
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        return isinstance(config, str) and not Path(config).with_name(filename).exists()
    return False


def find_snapshot(name: str, revision: str | None) -> Path:
    """Returns the snapshot's folder, for a repository that may have no config."""
    with _fetching(name, revision):
        # Every repository has this file, and the client warns of a pattern that matches none.
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=".gitattributes"
            )
        )


def find_cached_safetensors(name: str) -> Path | None:
    """Returns the cached main branch if it has weights. It does not ask the hub."""
    config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    folder = Path(config).parent if isinstance(config, str) else None
    return folder if folder and any(folder.glob("*.safetensors")) else None


def download_safetensors(name: str) -> Path:
    """Returns a snapshot with weights. Without a hub, it fails after one try."""
    with _fetching(name, None):
        # This request fails quickly, whereas a download would retry for minutes.
        url = huggingface_hub.hf_hub_url(name, "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    snapshot = download_small_files(name, None)
    with _fetching(name, None):
        huggingface_hub.snapshot_download(
            name, revision=snapshot.name, allow_patterns="model*.safetensors"
        )
    if not any(snapshot.glob("*.safetensors")):
        raise StartupError(f"{name} has no safetensors")
    return snapshot


@contextmanager
def offline() -> Iterator[None]:
    """Makes the whole process act as under HF_HUB_OFFLINE=1."""
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def list_files(name: str, revision: str | None) -> list[str] | None:
    """Returns None if the hub does not answer."""
    try:
        return huggingface_hub.list_repo_files(name, revision=revision)
    except Exception:  # The client's errors depend on its version's HTTP library.
        return None


def open_remote(name: str, snapshot: Path, filename: str) -> IO[bytes]:
    """Fetches only the ranges that are read."""
    files = huggingface_hub.HfFileSystem()
    return cast(IO[bytes], files.open(f"{name}/{filename}", revision=snapshot.name))


def download(name: str, snapshot: Path, filename: str) -> None:
    """Adds the file to the snapshot, unless the commit has none or the hub is out of reach."""
    with suppress(EntryNotFoundError):
        huggingface_hub.hf_hub_download(name, filename, revision=snapshot.name)


@contextmanager
def _fetching(name: str, revision: str | None, config: str = "config.json") -> Iterator[None]:
    pinned = f" at revision {revision}" if revision else ""
    with disable_progress_bars():
        try:
            yield
        except GatedRepoError as error:
            raise StartupError(f"{name} is gated: ask for access, and set HF_TOKEN") from error
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise StartupError(f"{name} is neither a folder nor a model on the hub") from error
        except RevisionNotFoundError as error:
            raise StartupError(f"{name} has no revision {revision or 'main'}") from error
        except LocalEntryNotFoundError as error:
            raise StartupError(
                f"{name} is not a folder, is not cached{pinned}, and could not be fetched from "
                "the hub"
            ) from error
        except EntryNotFoundError as error:
            raise StartupError(f"{name} has no {config}{pinned}") from error
        except Exception as error:  # The client's other errors depend on its HTTP library.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            kind = StartupError if isinstance(error, HfHubHTTPError) else Unreachable
            raise kind(f"cannot read {name} from the hub: {cause}") from error
