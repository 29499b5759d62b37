"""An adapter's weights in host memory, read from a folder that PEFT saved."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwire_engine.checkpoint.interface import reading
from draftwire_engine.checkpoint.weight_files import WeightFile, open_weights
from draftwire_engine.lora.config import AdapterConfig, find_folder, find_weights, read_config
from draftwire_engine.quantization.stored import FLOATS

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_WRAPPERS = re.compile(r"^(?:(?:base_model|model|language_model)\.)*")
_UNADAPTED = {
    r"\.experts\b": "routed experts",
    r"\.(gate|router|shared_expert_gate)\.": "routers",
    r"\.kv_b_proj\.": "kv_b_proj",
    r"embed_tokens|lm_head": "embeddings or lm_head",
}
# A matrix is scaled so that its largest value is just below 2 to this power, near f16's limit.
_TOP_EXPONENT = 15


class ModuleShape(NamedTuple):
    """A linear module of the whole model, before any rank takes its part."""

    inputs: int
    outputs: int


class Factors(NamedTuple):
    """A module's output gains `scale * (x @ a @ b)`. numpy's arrays can be sent to other ranks."""

    a: NDArray[np.float16]  # [inputs, rank]
    b: NDArray[np.float16]  # [rank, outputs]
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    modules: Mapping[str, Factors]  # The keys come from `short_name`.
    digest: str  # It follows the weights and scales, and not their names, types or files.

    @staticmethod
    def of(modules: Mapping[str, tuple[Tensor, Tensor, float]]) -> "Adapter":
        """Takes each module's A, B and scale, with the matrices in f32 and in PEFT's shapes."""
        digest, factors = hashlib.sha256(), {}
        for name, (a, b, scale) in sorted(modules.items()):
            digest.update(repr((name, tuple(a.shape), tuple(b.shape), scale)).encode())
            for each in (a, b):
                digest.update(each.contiguous().numpy().data)
            (a_half, a_unit), (b_half, b_unit) = _to_half(a.numpy().T), _to_half(b.numpy().T)
            factors[name] = Factors(a_half, b_half, scale * a_unit * b_unit)
        return Adapter(factors, digest.hexdigest()[:32])

    @property
    def rank(self) -> int:
        return max(len(each.b) for each in self.modules.values())

    @property
    def nbytes(self) -> int:
        return sum(each.a.nbytes + each.b.nbytes for each in self.modules.values())


def short_name(module: str) -> str:
    """Drops the wrappers' prefixes, which differ between classes and versions of transformers."""
    return _WRAPPERS.sub("", module)


def random_adapter(shapes: Mapping[str, ModuleShape], rank: int, seed: int = 0) -> Adapter:
    """Makes an adapter for checks and benchmarks. It adds a tenth of an input's typical size."""
    generator = torch.Generator().manual_seed(seed)

    def matrix(outputs: int, inputs: int) -> Tensor:
        return (torch.rand(outputs, inputs, generator=generator) - 0.5) * math.sqrt(12 / inputs)

    return Adapter.of(
        {name: (matrix(rank, x.inputs), matrix(x.outputs, rank), 0.1) for name, x in shapes.items()}
    )


def read_adapter(
    name: str, revision: str | None, shapes: Mapping[str, ModuleShape], unneeded: str, max_rank: int
) -> Adapter:
    """The regex `unneeded` matches the parts of the base that text never passes through."""
    folder = find_folder(name, revision)
    config = read_config(name, folder)
    with reading(f"the adapter {name}"):
        before = (path := find_weights(name, folder)).stat()
        file = open_weights(path)
        pairs = _pair_tensors(file, shapes, unneeded)
        for module, pair in pairs.items():
            _check_pair(file, pair, config, module, shapes[short_name(module)], max_rank)
        _require_filled(file, pairs)
        adapter = Adapter.of(
            {
                short_name(module): (
                    _read(file, pair["A"]),
                    _read(file, pair["B"]),
                    config.scale_of(module),
                )
                for module, pair in pairs.items()
            }
        )
        if path.stat().st_mtime_ns != before.st_mtime_ns:
            raise ValueError(f"{path.name} changed while it was being read")
        for module, factors in adapter.modules.items():
            if abs(factors.scale) > torch.finfo(torch.float32).max:
                raise ValueError(f"the weights of {module} overflow")
    return adapter


def _pair_tensors(
    file: WeightFile, shapes: Mapping[str, ModuleShape], unneeded: str
) -> dict[str, dict[str, str]]:
    """Maps each module, by PEFT's name for it, to the names of its tensors A and B."""
    pairs: dict[str, dict[str, str]] = {}
    for tensor in sorted(file.headers):
        match = _TENSOR.fullmatch(tensor)
        if match and (short := short_name(match[1])) in shapes:
            if pairs.setdefault(match[1], {}).setdefault(match[2], tensor) != tensor:
                raise ValueError(f"it has {tensor} twice")
        elif not (match and any(re.search(unneeded, f"{x}{short}.weight") for x in ("", "model."))):
            kinds = (kind for names, kind in _UNADAPTED.items() if re.search(names, tensor))
            why = f"draftwire does not adapt {kind}" if (kind := next(kinds, "")) else ""
            raise ValueError(f"no module of the model takes {tensor}{why and ': '}{why}")
    if not pairs:
        raise ValueError("it has no tensors for the language model")
    if len(set(map(short_name, pairs))) < len(pairs):
        raise ValueError("it has two names for one module")
    return pairs


def _check_pair(
    file: WeightFile,
    pair: dict[str, str],
    config: AdapterConfig,
    module: str,
    shape: ModuleShape,
    max_rank: int,
) -> None:
    if (rank := config.rank_of(module)) > max_rank:
        raise ValueError(f"{module} has rank {rank}, above --max-lora-rank {max_rank}")
    for letter, expected in {"A": (rank, shape.inputs), "B": (shape.outputs, rank)}.items():
        if letter not in pair:
            raise ValueError(f"{module} has no lora_{letter}")
        header = file.headers[pair[letter]]
        if header.dtype not in FLOATS:
            raise ValueError(f"{pair[letter]} is stored as {header.dtype}")
        if header.shape != expected:
            raise ValueError(
                f"{pair[letter]} has shape {header.shape}; this model and its rank need {expected}"
            )


def _require_filled(file: WeightFile, pairs: Mapping[str, Mapping[str, str]]) -> None:
    """Some writers give a file its full size first, so that a half-written one ends in zeros. An
    untrained module has one zero matrix, but never two."""
    modules = {tensor: module for module, pair in pairs.items() for tensor in pair.values()}
    last = next(modules[tensor] for tensor in reversed(list(file.headers)) if tensor in modules)
    if not any(_read(file, tensor).any() for tensor in pairs[last].values()):
        raise ValueError(f"it seems half written, since its last module, {last}, has only zeros")


def _read(file: WeightFile, name: str) -> Tensor:
    tensor = file.read(name, ()).to(torch.float32, copy=True)
    if not np.isfinite(tensor.numpy()).all():
        raise ValueError(f"{name} holds NaN or infinity")
    return tensor


def _to_half(matrix: NDArray[np.float32]) -> tuple[NDArray[np.float16], float]:
    """Returns the matrix in units of a power of two, and that unit.

    f16 has three more bits than bf16, and the unit keeps a barely trained B from underflowing.
    """
    exponent = math.frexp(np.abs(matrix).max())[1] - _TOP_EXPONENT
    return np.ldexp(matrix, -exponent).astype(np.float16, order="C"), 2.0**exponent
