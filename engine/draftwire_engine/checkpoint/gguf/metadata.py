"""A model's keys, with a record of which were read."""

from collections.abc import Callable
from typing import Any

from draftwire_engine.checkpoint.gguf.header import Header
from draftwire_engine.unsupported import refuse_if

_REQUIRED: Any = object()
# Other keys outside the architecture's own are only descriptive.
_ARITHMETIC = ("prism.", "xielu.")


class Metadata:
    """Keys are named without the architecture's prefix."""

    def __init__(self, header: Header, read_floats: Callable[[str], list[float]]) -> None:
        self.architecture: str = header.metadata.get("general.architecture", "unnamed")
        self.tensors, self.read_floats = header.tensors, read_floats
        self._values = header.metadata
        self._unread = {x for x in self._values if x.startswith((self._key(""), *_ARITHMETIC))}

    def __getitem__(self, key: str) -> Any:
        """Returns one value, though a file may repeat it for each layer."""
        return self.get(key, _REQUIRED)

    def get(self, key: str, default: Any = None) -> Any:
        values = self.each(key, default)
        if any(value != values[0] for value in values):
            raise ValueError(
                f"its {self._key(key)} differs by layer, which draftwire does not support"
            )
        return values[0]

    def each(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        self.ignore(key)
        if (value := self._values.get(self._key(key), default)) is _REQUIRED:
            raise ValueError(f"it has no {self._key(key)}")
        return value if isinstance(value, list) else [value]

    def uses(self, start: str) -> bool:
        """Tells whether a key that starts like this has a value other than zero."""
        return any(x for key, x in self._values.items() if key.startswith(self._key(start)))

    def ignore(self, key: str) -> None:
        self._unread.discard(self._key(key))

    def expect(self, key: str, *allowed: Any) -> None:
        """Refuses the key if it is present with any other value."""
        value = self.get(key, allowed[0])
        refuse_if(f"{self._key(key)} = {value}", value not in allowed)

    def refuse_unread(self) -> None:
        refuse_if(", ".join(sorted(self._unread)), self._unread)

    def _key(self, key: str) -> str:
        return f"{self.architecture}.{key}"
