"""The adapters of --lora-modules, in vLLM's two forms."""

import json
from typing import NamedTuple, Self

MAX_ADAPTERS = 1024
_MAX_NAME_LENGTH = 256


class LoraModule(NamedTuple):
    name: str
    path: str  # It is a folder, or an id on the hub.
    revision: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads NAME=PATH or a JSON object. Raises ValueError."""
        name, _, path = text.partition("=")
        try:
            fields = json.loads(text) if text.lstrip()[:1] == "{" else {"name": name, "path": path}
            fields.pop("base_model_name", None)  # In vLLM it can only name the one served base.
            module = cls(**fields)
        except (ValueError, TypeError, RecursionError):
            module = cls("", "")
        if not (
            module.path
            and all(isinstance(each, str) for each in (*module[:2], module.revision or ""))
        ):
            raise ValueError(f'{text!r} is neither NAME=PATH nor JSON with "name" and "path".')
        check_adapter_name(module.name)
        return module

    def __str__(self) -> str:
        return json.dumps(self._asdict())


def check_adapter_name(name: str) -> None:
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"an adapter's name has 1 to {_MAX_NAME_LENGTH} printable characters")
