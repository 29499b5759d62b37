"""A checkpoint as transformers saves it: a config.json beside safetensors or pickled weights."""

import json
import re
from collections.abc import Collection, Hashable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import GenerationConfig, PreTrainedConfig, TokenizersBackend

from draftwire.errors import StartupError
from draftwire_engine.checkpoint import hub
from draftwire_engine.checkpoint.files import read_index, weight_candidates
from draftwire_engine.checkpoint.hf_overrides import override_fields
from draftwire_engine.checkpoint.hf_tokenizer import load_hf_tokenizer
from draftwire_engine.checkpoint.interface import Checkpoint, reading
from draftwire_engine.checkpoint.unfinished import find_gap
from draftwire_engine.checkpoint.weight_files import WeightFile, open_weights
from draftwire_engine.options import EngineOptions
from draftwire_engine.parallel.shards import Extent, locate
from draftwire_engine.quantization import formats
from draftwire_engine.quantization.dummy import placeholder
from draftwire_engine.quantization.scheme import Quantization
from draftwire_engine.quantization.stored import FLOATS, StoredMatrix, TensorHeader
from draftwire_engine.quantization.weight import Weight
from draftwire_engine.unsupported import refuse_if

_INTEGERS = ("int32", "int64")
_LFS_POINTER = b"version https://git-lfs."
_COMPARED_ROWS = 8192


class HfCheckpoint(Checkpoint):
    def __init__(self, name: str, options: EngineOptions, folder: Path | None = None) -> None:
        self.name, path = name, Path(name).expanduser()
        self._overrides = options.hf_overrides or {}
        self._on_hub = not path.is_dir()
        if options.revision and not self._on_hub:
            raise StartupError(f"{name} is a folder, so it has no revision {options.revision}")
        with reading(f"{name} from the hub"):
            self.folder = folder or (
                hub.download_small_files(name, options.revision) if self._on_hub else path
            )
        self._load_format = options.load_format
        self._digest = xxhash.xxh3_128()
        self._opened: dict[str, WeightFile] = {}
        self._read: set[tuple[str, str]] = set()  # Each pair is a file and a tensor in it.
        self._copies: dict[tuple[str, str], bool] = {}
        self.gaps: dict[Hashable, str] = {}

    def small_file(self, filename: str) -> Path | None:
        if not (path := self.folder / filename).exists():
            return None
        with reading(f"{filename} of {self.name}"), path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise StartupError(
                    f"{filename} of {self.name} is a Git LFS pointer, not the file itself: "
                    "install git-lfs and run `git lfs pull` there"
                )
        return path

    def fetch(self, filename: str) -> Path | None:
        if self._on_hub and not (self.folder / filename).exists():
            with reading(f"{filename} of {self.name}"):
                hub.download(self.name, self.folder, filename)
        return self.small_file(filename)

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    @cached_property
    def fields(self) -> dict[str, Any]:
        with reading(f"the config of {self.name}"):
            fields = override_fields(self._stored_fields, self._overrides)
            # transformers would apply the adapter on top of the weights.
            refuse_if(
                "an adapter that is not merged "
                "(adapter_config.json, which merged weights do not need)",
                self.small_file("adapter_config.json"),
            )
        return fields

    @cached_property
    def _stored_fields(self) -> dict[str, Any]:
        if not self.small_file("config.json"):
            raise StartupError(f"{self.name} has no config.json")
        fields, _ = PreTrainedConfig.get_config_dict(self.folder)
        return fields

    @cached_property
    def quantization(self) -> Quantization | None:
        def fields_of(filename: str) -> dict[str, Any]:
            path = self.small_file(filename)
            return json.loads(path.read_bytes()) if path else {}

        with reading(f"the config of {self.name}"):
            return formats.read_quantization(self.fields, fields_of)

    def tokenizer(self) -> TokenizersBackend | None:
        return load_hf_tokenizer(self)

    def generation_config(self) -> GenerationConfig:
        if self.small_file("generation_config.json"):
            return GenerationConfig.from_pretrained(self.folder)
        # Older checkpoints keep these settings in config.json, and transformers reads them there.
        fields, known = self._stored_fields, GenerationConfig().to_dict().keys()
        settings = {name: value for name, value in fields.items() if name in known}
        eos = (fields.get("text_config", {}) | fields).get("eos_token_id")
        return GenerationConfig(**settings | {"eos_token_id": eos})

    def header(self, name: str) -> TensorHeader | None:
        return self._open(self._index[name]).headers.get(name) if name in self._index else None

    def has(self, name: str) -> bool:
        """A matrix counts in its quantized form too."""
        names = [name, *formats.packed_names(name)] if self.quantization else [name]
        return any(map(self.header, names))

    def is_copy(self, name: str, original: str) -> bool:
        """Tells whether two matrices hold the same values. If so, `name` counts as read."""
        if not (self.header(name) and self.header(original)):  # One of them is quantized.
            return False
        if (name, original) not in self._copies:
            ours, theirs = self._file_of(name), self._file_of(original)
            shape = ours.headers[name].shape
            with reading(f"{name} of {self.name}"):
                parts = [
                    (slice(i, i + _COMPARED_ROWS),) for i in range(0, shape[0], _COMPARED_ROWS)
                ]
                self._copies[name, original] = shape == theirs.headers[original].shape and all(
                    torch.equal(ours.read(name, part).float(), theirs.read(original, part).float())
                    for part in parts
                )
            if self._copies[name, original]:
                self._read.add((self._index[name], name))
        return self._copies[name, original]

    def tensor(self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype) -> torch.Tensor:
        return self.read(name, shape, FLOATS if dtype.is_floating_point else _INTEGERS).to(dtype)

    def read(self, name: str, shape: tuple[Extent, ...], dtypes: Collection[str]) -> torch.Tensor:
        """Reads only the part that `shape` names, in the type that it is stored in."""
        file, (whole, part) = self._file_of(name), locate(shape)
        header = file.headers[name]
        if header.dtype not in dtypes:
            raise StartupError(
                f"{name} of {self.name} is stored as {header.dtype}; "
                f"its config calls for {' or '.join(dtypes)}"
            )
        if header.shape != whole:
            raise StartupError(
                f"{name} of {self.name} has shape {header.shape}; its config says {whole}"
            )
        with reading(f"{name} of {self.name}"):
            stored = file.read(name, part).contiguous()
            self._digest.update(header.dtype.encode())  # It decides what the bytes mean.
            self._digest.update(stored.view(-1).view(torch.uint8).numpy().data)
        if stored.dtype == torch.float8_e4m3fn and _has_fp8_nan(stored):
            raise StartupError(f"{name} of {self.name} is damaged: it holds NaN")
        if gap := find_gap(name, stored, ends_file=name == next(reversed(file.headers))):
            self.gaps[name, shape] = f"{self._index[name]} seems half written, since {gap}"
        self._read.add((self._index[name], name))
        return stored

    def weight(
        self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype, *, transposed: bool = False
    ) -> Weight:
        matrix = StoredMatrix(self, name, shape, transposed)
        if self.quantization and (scheme := self.quantization.stored(matrix)):
            self._digest.update(repr(scheme).encode())
            with reading(f"{name} of {self.name}"):
                return scheme.read(matrix)
        # Early versions of AutoGPTQ and AutoAWQ kept their settings only in a file of their own.
        if not self.header(name) and (
            packed := next(filter(self.header, formats.packed_names(name)), None)
        ):
            raise StartupError(
                f"{packed} of {self.name} is quantized, but no quantization_config in its "
                "config.json describes it; --hf-overrides can give one"
            )
        return matrix.read(name, matrix.outputs, matrix.inputs, *FLOATS).contiguous().to(dtype)

    def placeholder(self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype) -> Weight:
        return placeholder(self.quantization, name, shape, dtype)

    def refuse_unread(self, unneeded: str) -> None:
        stored = {(file, name) for name, file in self._index.items() if file not in self._opened}
        stored |= {(file, name) for file, each in self._opened.items() for name in each.headers}
        unread = (
            name if self._index.get(name, file) == file else f"a second {name} in {file}"
            for file, name in stored - self._read
            if not self._is_unneeded(file, name, unneeded)
        )
        self._refuse_tensors(unread, "config")

    def _is_unneeded(self, file: str, name: str, unneeded: str) -> bool:
        if re.search(unneeded, name):
            return True
        if not self.quantization:
            return False
        if formats.UNNEEDED.search(name) or re.search(unneeded, formats.matrix_name(name)):
            return True
        if not formats.UNNEEDED_IF_ZERO.search(name):
            return False
        with reading(f"{name} of {self.name}"):
            return not self._open(file).read(name, ()).float().any()

    @cached_property
    def _index(self) -> dict[str, str]:
        """Maps each tensor to the file that holds it."""
        with reading(f"the weights of {self.name}"):
            candidates = weight_candidates(self._stored_fields, self._load_format)
            for filename in candidates:
                if not (path := self.fetch(filename)):
                    continue
                if path.suffix != ".json":
                    return dict.fromkeys(self._open(filename).headers, filename)
                return read_index(path)
        raise self._missing(f"the weights ({', '.join(candidates)})")

    def _missing(self, what: str) -> StartupError:
        where = " in the cache or, if it can be reached, on the hub" if self._on_hub else ""
        return StartupError(f"cannot find {what} of {self.name}{where}")

    def _file_of(self, name: str) -> WeightFile:
        if not self.header(name):
            where = f" in {self._index[name]}, where its index says" if name in self._index else ""
            raise StartupError(f"{self.name} has no tensor {name}{where}")
        return self._open(self._index[name])

    def _open(self, filename: str) -> WeightFile:
        if filename not in self._opened:
            if not (path := self.fetch(filename)):
                raise self._missing(filename)
            with reading(f"{filename} of {self.name}"):
                self._opened[filename] = open_weights(path)
        return self._opened[filename]


def _has_fp8_nan(tensor: torch.Tensor) -> bool:
    """The kernels would read FP8's two NaN codes, 0x7F and 0xFF, as 480 and -480."""
    codes = tensor.view(-1).view(torch.uint8).numpy()
    return bool(codes.max(initial=0) == 0xFF or codes.view("int8").max(initial=0) == 0x7F)
