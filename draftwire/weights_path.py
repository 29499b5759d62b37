"""Holds the folders that callers name within the one that the operator allows."""

import os
from pathlib import Path

from draftwire.errors import StartupError

FLAG = "--allowed-weights-path"


def resolve_within(allowed: str | None, path: str) -> Path:
    """Follows every symbolic link and `..`. A refusal does not tell what exists outside."""
    if allowed is None:
        raise StartupError(f"it reads no adapter or weights while it serves, as it has no {FLAG}")
    try:
        resolved = Path(os.path.realpath(path))
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"{path!r} is not a path") from error
    if not resolved.is_relative_to(os.path.realpath(allowed)):
        raise StartupError(f"{path!r} leads outside {FLAG}")
    return resolved


def readable_folder(allowed: str | None, path: str) -> Path:
    """Returns an absolute path, so that it cannot be taken for a name on the hub."""
    folder = resolve_within(allowed, path)
    try:
        for entry in folder.iterdir():
            if not entry.is_dir() and not resolve_within(allowed, str(entry)).is_file():
                raise StartupError(f"{str(entry)!r} is not a plain file")
    except OSError as error:
        raise StartupError(f"cannot read the folder {path!r}: {error.strerror}") from error
    return folder
