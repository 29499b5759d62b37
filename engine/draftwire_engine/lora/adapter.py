"""An adapter's weights in host memory, read from a folder that PEFT saved."""

import hashlib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwire_engine.checkpoint.interface import Checkpoint, reading
from draftwire_engine.checkpoint.unfinished import find_gap, unchanged
from draftwire_engine.checkpoint.weight_files import WeightFile, open_weights
from draftwire_engine.layers.linear import ModuleSlice
from draftwire_engine.lora.config import (
    AdapterConfig,
    find_folder,
    find_weights,
    is_config_newer,
    read_config,
)
from draftwire_engine.lora.saved_tables import require_base_table
from draftwire_engine.quantization.stored import FLOATS

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_BASE_WEIGHT = re.compile(r"(\.base_layer)?\.weight$")
_WRAPPERS = re.compile(r"^(?:(?:base_model|model|language_model)\.)*")
_UNADAPTED = {
    r"\.experts\b": "routed experts",
    r"\.(gate|router|shared_expert_gate)\.": "routers",
    r"\.kv_b_proj\.": "kv_b_proj",
    r"embed_tokens_per_layer": "per-layer embeddings",
}
# A matrix is scaled so that its largest value is just below 2 to this power, near f16's limit.
_TOP_EXPONENT = 15
_LEAST_EXPONENT = -126  # A smaller unit's inverse would overflow f32.


class ModuleShape(NamedTuple):
    """A linear module of the whole model, before any rank takes its part."""

    inputs: int
    outputs: int


class AdaptedModel(NamedTuple):
    """What an adapter is checked against. The keys come from `short_name`."""

    shapes: Mapping[str, ModuleShape]
    tables: Mapping[str, ModuleSlice]  # It tells where the embedding and lm_head are stored.
    open_base: Callable[[], Checkpoint]
    unneeded: str  # This regex matches the parts of the base that text never passes through.
    max_rank: int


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


def read_adapter(name: str, revision: str | None, model: AdaptedModel) -> Adapter:
    folder = find_folder(name, revision)
    with reading(f"the adapter {name}"), unchanged(folder):
        config = read_config(name, folder)
        file = open_weights(path := find_weights(name, folder))
        pairs = _pair_tensors(file, model)
        for module, pair in pairs.items():
            _check_pair(
                file, pair, config, module, model.shapes[short_name(module)], model.max_rank
            )
        _require_same_targets(config, {*map(short_name, pairs)}, model, is_config_newer(path))
        modules = {
            short_name(module): (_read(file, x["A"]), _read(file, x["B"]), config.scale_of(module))
            for module, x in pairs.items()
        }
        _require_filled(modules, model)
        adapter = Adapter.of(modules)
        for module, factors in adapter.modules.items():
            if abs(factors.scale) > torch.finfo(torch.float32).max:
                raise ValueError(f"the weights of {module} overflow")
    return adapter


def _pair_tensors(file: WeightFile, model: AdaptedModel) -> dict[str, dict[str, str]]:
    """Maps each module, by PEFT's name for it, to the names of its tensors A and B."""
    pairs: dict[str, dict[str, str]] = {}
    shapes, unneeded = model.shapes, model.unneeded
    for tensor in sorted(file.headers):
        match = _TENSOR.fullmatch(tensor)
        if match and (short := short_name(match[1])) in shapes:
            if pairs.setdefault(match[1], {}).setdefault(match[2], tensor) != tensor:
                raise ValueError(f"it has {tensor} twice")
        elif table := model.tables.get(short_name(_BASE_WEIGHT.sub("", tensor))):
            require_base_table(file, tensor, model.open_base(), table)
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


def _require_same_targets(
    config: AdapterConfig, adapted: set[str], model: AdaptedModel, are_weights_older: bool
) -> None:
    """Refuses a config and weights of two saves, as far as `target_modules` shows it."""
    named = {
        target: {each for each in model.shapes if f".{each}".endswith(ending)}
        for target, ending in ((each, f".{short_name(each)}") for each in config.targets)
    }
    # PEFT adapts a tied table without naming it.
    if named and (extra := adapted.difference(model.tables, *named.values())):
        raise ValueError(f"it has weights for {min(extra)}, which target_modules does not name")
    # Weights that are newer than their config may have had modules removed on purpose.
    if are_weights_older and not config.skips_targets:
        for target, modules in named.items():
            if modules and modules.isdisjoint(adapted):
                raise ValueError(f"target_modules names {target}, which the older weights lack")


def _require_filled(
    modules: Mapping[str, tuple[Tensor, Tensor, float]], model: AdaptedModel
) -> None:
    """Training starts with one matrix of each module at random, and only the other at zero. A is
    the random one, except in an embedding and in some initializations of all modules."""
    has_a = {name for name, (a, _, _) in modules.items() if a.numpy().any()}
    is_a_random = bool(has_a - model.tables.keys())
    for name in sorted(modules.keys() - has_a):
        if (is_a_random and name not in model.tables) or not modules[name][1].any():
            raise ValueError(f"it seems half written, since lora_A of {name} has only zeros")


def _read(file: WeightFile, name: str) -> Tensor:
    stored = file.read(name, ()).contiguous()
    tensor = stored.to(torch.float32, copy=True)
    if not np.isfinite(tensor.numpy()).all():
        raise ValueError(f"{name} holds NaN or infinity")
    # An embedding's A stays zero for each token that training has not met.
    if "embedding_A" not in name and (gap := find_gap(name, stored)) and stored.any():
        raise ValueError(f"it seems half written, since {gap}")
    return tensor


def _to_half(matrix: NDArray[np.float32]) -> tuple[NDArray[np.float16], float]:
    """Returns the matrix in units of a power of two, and that unit.

    f16 has three more bits than bf16, and the unit keeps a barely trained B from underflowing.
    """
    exponent = max(math.frexp(np.abs(matrix).max())[1] - _TOP_EXPONENT, _LEAST_EXPONENT)
    scaled = torch.from_numpy(matrix * np.float32(2.0**-exponent))  # numpy rounds to f16 slowly.
    return scaled.half().contiguous().numpy(), 2.0**exponent
