"""Holds the folders that callers name within the one that the operator allows."""

import os
from pathlib import Path

from draftwire.errors import StartupError

FLAG = "--allowed-weights-path"


def require_allowed(allowed: str | None) -> str:
    if allowed is None:
        raise StartupError(f"it takes no changes, since it was started without {FLAG}")
    return allowed


def resolve_within(allowed: str | None, path: str) -> Path:
    """Follows every symbolic link and `..`. A refusal does not tell what exists outside."""
    root = os.path.realpath(require_allowed(allowed))
    try:
        resolved = Path(os.path.realpath(path))
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"{path!r} is not a path") from error
    if not resolved.is_relative_to(root):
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
