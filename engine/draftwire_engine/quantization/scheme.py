"""How a checkpoint stores a quantized matrix, and which of its modules it stores that way."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from draftwire_engine.quantization.stored import StoredMatrix
from draftwire_engine.quantization.weight import MIN_GROUP, Code, QuantizedWeight

T = TypeVar("T")

# Tools seldom quantize these modules, and their configs do not always say so.
EMBEDDING = r"(.*\.)?(embed_tokens\w*|embeddings)$"
OUTPUT = r"(.*\.)?(lm_head|shared_head\.head)$"
ROUTER = r".*\.(gate|router(\.layer|\.proj)?|shared_expert_gate)$"
# Versions of transformers differ in these prefixes, and a config may use another's names.
_WRAPPERS = re.compile(r"^((language_)?model\.|backbone\.)+")


@dataclass(frozen=True)
class Scheme(ABC):
    """The fields are enough to count a matrix's bytes, or to make one up, without its file."""

    code: Code
    group: int = 0  # This many inputs share a scale. Zero means all.
    scale_dtype: torch.dtype = torch.float32
    symmetric: bool = True
    has_global_scale: bool = False

    def __post_init__(self) -> None:
        if type(self.group) is not int or self.group < 0 or self.group % MIN_GROUP:
            raise ValueError(
                f"it quantizes in groups of {self.group}; "
                f"draftwire supports multiples of {MIN_GROUP}"
            )

    @abstractmethod
    def holds(self, matrix: StoredMatrix) -> bool:
        """Returns False if the tool left this matrix unquantized."""

    @abstractmethod
    def read(self, matrix: StoredMatrix) -> QuantizedWeight: ...


class Modules:
    """Module names, each with the modules within it, and regexes that match a name's start."""

    def __init__(self, names: Iterable[str] = (), patterns: Iterable[str] = ()) -> None:
        self._names = {_WRAPPERS.sub("", name) for name in names}
        self._patterns = [re.compile(pattern) for pattern in patterns]

    @classmethod
    def not_converted(
        cls, entries: Iterable[str] | None, patterns: Iterable[str] = ()
    ) -> "Modules":
        """Reads transformers' `modules_to_not_convert`, whose regexes match parts of a name."""
        parts = [rf"(.*\.)?(?:{each})((?<=\.)|\.|$)" for each in entries or ()]
        return cls(patterns=[*parts, *patterns])

    def __contains__(self, module: str) -> bool:
        parts = _WRAPPERS.sub("", module).split(".")
        parents = (".".join(parts[: count + 1]) for count in range(len(parts)))
        return not self._names.isdisjoint(parents) or any(
            pattern.match(module) for pattern in self._patterns
        )


LINEAR_LAYERS = Modules(patterns=[rf"(?!{EMBEDDING}|{OUTPUT}|{ROUTER})"])


@dataclass(frozen=True)
class Quantization:
    """What a checkpoint's config says of its weights."""

    method: str
    targets: Sequence[tuple[Modules, Scheme]]  # A module takes the first scheme that lists it.
    ignored: Modules = field(default_factory=Modules)

    @property
    def float_dtype(self) -> torch.dtype:
        """Unquantized matrices have this type if the config names none."""
        return torch.float16 if self.method in ("awq", "gptq") else torch.bfloat16

    def expected(self, module: str) -> Scheme | None:
        """Finds a module's scheme from the config alone, for when the files are not at hand."""
        return None if module in self.ignored else self._targeted(module)

    def stored(self, matrix: StoredMatrix) -> Scheme | None:
        """Finds a matrix's scheme from its tensors, since a config's lists may be incomplete."""
        scheme = self._targeted(matrix.module)
        if scheme is None and self.targets:
            scheme = self.targets[-1][1]
        return scheme if scheme and scheme.holds(matrix) else None

    def _targeted(self, module: str) -> Scheme | None:
        return next((scheme for modules, scheme in self.targets if module in modules), None)


def dynamic_targets(
    config: dict[str, Any], scheme_of: Callable[[dict[str, Any]], Scheme]
) -> tuple[list[tuple[Modules, Scheme]], list[str]]:
    """Reads GPTQModel's overrides: modules with their own settings, and those skipped."""
    targets, skipped = [], []
    for pattern, changes in (config.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            skipped.append(pattern[2:])
        else:
            modules = Modules(patterns=[pattern.removeprefix("+:")])
            targets.append((modules, scheme_of(config | changes)))
    return targets, skipped


def one_of(setting: str, value: object, *supported: T) -> T:
    """Call it within `reading`, which adds the name of the checkpoint."""
    for each in supported:
        if each == value:
            return each
    choices = ", ".join(str(each) for each in supported if each is not None)
    raise ValueError(f"its quantization has {setting} {value}; draftwire supports {choices}")
