"""What a checkpoint provides in any format. `opening.open_checkpoint` opens one."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from transformers import GenerationConfig, TokenizersBackend

from draftwire.errors import StartupError
from draftwire_engine.parallel.shards import Extent
from draftwire_engine.quantization.scheme import Quantization
from draftwire_engine.quantization.weight import Weight

_MAX_LISTED_TENSORS = 8


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns whatever a library raises over a missing or damaged file into one line."""
    try:
        yield
    except (StartupError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(f"cannot read {what}: {cause}") from error


class Weights(Protocol):
    @property
    def digest(self) -> str:
        """Returns a hash of the tensors read so far, as they are stored."""

    def has(self, name: str) -> bool: ...

    def is_copy(self, name: str, original: str) -> bool: ...

    def tensor(self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype) -> torch.Tensor: ...

    def weight(
        self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype, *, transposed: bool = False
    ) -> Weight:
        """Reads a matrix, which may be quantized. For stacked experts, `shape` selects one.

        `shape` ends in outputs and inputs. If `transposed`, a safetensors file may have those two
        swapped.
        """

    def placeholder(self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype) -> Weight:
        """Predicts the result of `weight`, on the meta device. It downloads nothing."""

    def refuse_unread(self, unneeded: str) -> None:
        """A tensor that was not read, such as a bias or a scale, means that the files hold another
        model than the one we built. `unneeded` is a regex for those known to be harmless."""


class Checkpoint(Weights, ABC):
    """Weights are downloaded on first use, so a model that we cannot run is refused before."""

    name: str
    folder: Path
    # It describes the zeros that may be unwritten parts of the tensors read so far, by tensor.
    gaps: Mapping[Hashable, str] = {}

    @property
    @abstractmethod
    def fields(self) -> dict[str, Any]:
        """Returns config.json's fields, or those that a GGUF implies, with --hf-overrides."""

    @property
    def quantization(self) -> Quantization | None:
        """Returns the format that the config names. In a GGUF, each tensor has its own."""
        return None

    @property
    def quant_method(self) -> str | None:
        return self.quantization.method if self.quantization else None

    @abstractmethod
    def tokenizer(self) -> TokenizersBackend | None: ...

    @abstractmethod
    def generation_config(self) -> GenerationConfig: ...

    def small_file(self, filename: str) -> Path | None:
        """Finds a config or tokenizer file. A GGUF has none, whatever lies beside it."""
        return None

    def fetch(self, filename: str) -> Path | None:
        """Finds any other file, and downloads it if need be."""
        return None

    def _refuse_tensors(self, unread: Iterable[str], described_by: str) -> None:
        if names := sorted(unread):
            rest = len(names) - _MAX_LISTED_TENSORS
            raise StartupError(
                f"{self.name} has tensors that its {described_by} has no use for: "
                + ", ".join(names[:_MAX_LISTED_TENSORS])
                + (f", and {rest} more" if rest > 0 else "")
            )
