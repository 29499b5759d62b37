"""Pins a model on the hub to one commit, so that every worker and every restart loads the same."""

import json
from contextlib import suppress
from pathlib import Path

from draftwire.errors import StartupError


def resolve_revision(model: str, revision: str | None) -> str | None:
    """Returns the commit that `revision` names now. A folder or a file has none."""
    # The hub's client is slow to import.
    from draftwire_engine.checkpoint import hub
    from draftwire_engine.checkpoint.gguf.files import is_gguf, refuse_untagged

    if not hub.is_hub_id(model):
        return revision
    if is_gguf(model):
        return hub.find_snapshot(model.rpartition(":")[0], revision).name
    try:
        return hub.download_small_files(model, revision).name
    except StartupError:
        refuse_untagged(model, revision)
        raise


def remember_revision(model: str, revision: str | None, file: Path) -> str | None:
    """Returns the commit that an earlier start with these arguments kept in `file`, or today's."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        *asked, commit = json.loads(file.read_bytes())
        if asked == [model, revision]:
            return str(commit)
    if resolved := resolve_revision(model, revision):
        try:
            file.write_text(json.dumps([model, revision, resolved]))
        except OSError as error:
            raise StartupError(f"cannot write {file}: {error.strerror}") from error
    return resolved
