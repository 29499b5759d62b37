"""Finds the files of a GGUF model: by a path, or by a tag in a repository or a folder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from draftwire.errors import StartupError
from draftwire_engine.checkpoint import hub

_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(r"(?<![^-._/])((?:UD-)?(?:[IT]?Q\d|MXFP4|NVFP4)[A-Z\d_]*|B?FP?(?:16|32))\b")
# These files hold only a vision tower, an importance matrix or MTP layers.
_NOT_A_MODEL = re.compile(r"mmproj|(^|[-._])imatrix(_[a-z]+)?\.gguf$|^mtp-", re.IGNORECASE)


@dataclass(frozen=True)
class GgufFiles:
    folder: Path
    names: tuple[str, ...]  # They are relative to `folder`. A split model has several.
    repository: str | None = None  # It is set if `folder` is a snapshot of a hub repository.

    def describe(self, filename: str) -> str:
        return (
            f"{filename} of {self.repository}" if self.repository else f"{self.folder / filename}"
        )

    def open(self, filename: str) -> IO[bytes]:
        """Streams a file that is on the hub, instead of downloading it."""
        if self.repository and not (self.folder / filename).exists():
            return hub.open_remote(self.repository, self.folder, filename)
        return (self.folder / filename).open("rb")

    def fetch(self, filename: str) -> Path:
        if self.repository and not (self.folder / filename).exists():
            hub.download(self.repository, self.folder, filename)
        return self.folder / filename


def is_gguf(name: str) -> bool:
    """A file need not have the suffix, since no other kind of model is a single file."""
    path = Path(name).expanduser()
    return not path.is_dir() and (path.is_file() or name.lower().endswith(".gguf") or ":" in name)


def find_files(name: str, revision: str | None, snapshot: Path | None = None) -> GgufFiles:
    """`snapshot` is the folder that an earlier call found, which pins the commit."""
    path, (source, _, tag) = Path(name).expanduser(), name.rpartition(":")
    if path.is_file():
        files = GgufFiles(path.parent, _splits(path.name))
    elif not source:
        raise StartupError(f"{name} is not a file; a GGUF on the hub is named as repository:Q4_K_M")
    elif (folder := Path(source).expanduser()).is_dir():
        files = GgufFiles(folder, _splits(_choose(source, tag, _files_in(folder))))
    else:
        folder = snapshot or hub.find_snapshot(source, revision)
        listed = hub.list_files(source, folder.name)
        where = source if listed else f"the cached copy of {source}"
        return GgufFiles(folder, _splits(_choose(where, tag, listed or _files_in(folder))), source)
    if revision:
        raise StartupError(f"{name} is a file, so it has no revision {revision}")
    return files


def refuse_untagged(name: str, revision: str | None) -> None:
    """If a repository or a folder has weights only as GGUF, says how to choose among them."""
    folder = Path(name).expanduser()
    files = _files_in(folder) if folder.is_dir() else hub.list_files(name, revision) or []
    if (tags := _tags(files)) and not any(x.endswith((".safetensors", ".bin")) for x in files):
        raise StartupError(
            f"{name} has only GGUF files; choose one, as in {name}:{tags[0]}, "
            f"from {', '.join(tags)}"
        )


def _files_in(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _splits(filename: str) -> tuple[str, ...]:
    if not (match := _SPLIT.search(filename)):
        return (filename,)
    numbers = range(1, max(int(match[1]), 1) + 1)
    return tuple(_SPLIT.sub(f"-{each:05}-of-{match[1]}", filename) for each in numbers)


def _models(files: Iterable[str]) -> dict[str, str]:
    """Maps each model's first file to its tag."""
    firsts = {
        _splits(each)[0]
        for each in files
        if each.lower().endswith(".gguf") and not _NOT_A_MODEL.search(PurePosixPath(each).name)
    }
    return {each: [each, *_TAG.findall(each.upper())][-1] for each in sorted(firsts)}


def _tags(files: Iterable[str]) -> list[str]:
    return sorted(set(_models(files).values()))


def _choose(where: str, tag: str, files: list[str]) -> str:
    """A file's own name serves as a tag too."""
    models, wanted = _models(files), tag.upper()
    found = [each for each, its in models.items() if wanted in (each.upper(), its)]
    found = found or [each for each, its in models.items() if its == f"UD-{wanted}"]
    if len(found) > 1:
        raise StartupError(
            f"{where} has several files of {tag}; put one of these after the colon: "
            f"{', '.join(found)}"
        )
    if not found:
        others = f"; it has {', '.join(_tags(files))}" if models else ", or any other"
        raise StartupError(f"{where} has no GGUF tagged {tag}{others}")
    return found[0]
