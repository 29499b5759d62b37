"""A GGUF model, with the config and the tensor names of a Hugging Face checkpoint."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import Keys
from torch import Tensor
from transformers import GenerationConfig, TokenizersBackend

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.gguf import blocks
from draftwire_engine.checkpoint.gguf.architectures import config_fields
from draftwire_engine.checkpoint.gguf.files import find_files
from draftwire_engine.checkpoint.gguf.header import Header, StoredTensor, read_header
from draftwire_engine.checkpoint.gguf.metadata import Metadata
from draftwire_engine.checkpoint.gguf.names import TensorNames
from draftwire_engine.checkpoint.gguf.source import Source
from draftwire_engine.checkpoint.gguf.tensors import TensorReader, select_inputs
from draftwire_engine.checkpoint.gguf.tokenizer import build_tokenizer, generation_config
from draftwire_engine.checkpoint.hf_overrides import override_fields
from draftwire_engine.checkpoint.interface import Checkpoint, reading
from draftwire_engine.options import EngineOptions
from draftwire_engine.parallel.shards import Extent, Span, length, locate
from draftwire_engine.quantization.weight import Weight


class GgufCheckpoint(Checkpoint):
    """Only its headers are read at first. A file is downloaded when one of its weights is."""

    def __init__(self, name: str, options: EngineOptions, folder: Path | None = None) -> None:
        if options.load_format == "safetensors":
            raise StartupError(f"{name} is a GGUF, which --load-format safetensors does not read")
        with reading(name):
            self._files = find_files(name, options.revision, folder)
        self.name, self.folder = name, self._files.folder
        self._overrides = options.hf_overrides or {}
        self.metadata, self._tensors = header = self._read_headers()
        if options.load_format == "dummy" and self.quant_method:
            raise StartupError(
                f"{name} is a quantized GGUF, whose types --load-format dummy does not make"
            )
        self._unread = set(self._tensors)
        with reading(name):
            meta = Metadata(header, self._read_floats)
            fields = self._stored_fields = config_fields(meta)
        # With --dtype auto each matrix keeps its stored type, since f16 and bf16 round each other.
        self._auto_dtype = getattr(torch, fields["dtype"]) if options.dtype == "auto" else None
        self._names = TensorNames(meta.architecture, fields, self._tensors)
        self._reader = TensorReader(self._files)
        self._reader.digest.update(meta.architecture.encode())  # It decides the order of rows.

    @cached_property
    def fields(self) -> dict[str, Any]:
        with reading(f"the config of {self.name}"):
            return override_fields(self._stored_fields, self._overrides)

    def tokenizer(self) -> TokenizersBackend | None:
        return build_tokenizer(self.metadata)

    def generation_config(self) -> GenerationConfig:
        return generation_config(self.metadata)

    @property
    def digest(self) -> str:
        return self._reader.digest.hexdigest()

    @property
    def quant_method(self) -> str | None:
        is_plain = all(each.type in blocks.FLOATS for each in self._tensors.values())
        return None if is_plain else "gguf"

    def has(self, name: str) -> bool:
        return self._names.find(name) is not None

    def is_copy(self, name: str, original: str) -> bool:
        return False  # Tied embeddings are stored once.

    def tensor(self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype) -> Tensor:
        """Returns f32, as a GGUF keeps its small tensors so whatever its matrices' type."""
        whole, part = locate(shape)
        with reading(f"{name} of {self.name}"):
            source, stored = self._locate(name, whole)
            values = self._read_rows(source, stored, slice(None)).float().reshape(whole)
            return (source.restore(values) if source.restore else values)[part].float()

    def weight(
        self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype, *, transposed: bool = False
    ) -> Weight:
        name, shape = _unfused(name, shape)
        whole, (rows, columns) = locate(shape)
        with reading(f"{name} of {self.name}"):
            if halves := self._names.kv_b_halves(name):
                joined = self._join_kv_b(*halves).view(whole)
                return joined[rows, columns].to(self._dtype_of(halves, dtype))
            source, stored = self._locate(name, whole)
            weight = self._read_rows(source, stored, rows)
            if source.inputs is not None or length(shape[1]) < whole[1]:
                inputs = torch.arange(whole[1]) if source.inputs is None else source.inputs
                weight = select_inputs(weight, inputs[columns])
        if isinstance(weight, Tensor):
            return weight.to(self._dtype_of([source.name], dtype))
        return weight

    def placeholder(self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype) -> Weight:
        name, shape = _unfused(name, shape)
        outputs, inputs = map(length, shape)
        if halves := self._names.kv_b_halves(name):
            return torch.empty(outputs, inputs, dtype=self._dtype_of(halves, dtype), device="meta")
        with reading(f"{name} of {self.name}"):
            source, stored = self._locate(name, locate(shape)[0])
        if stored.type in blocks.FLOATS:
            dtype = self._dtype_of([source.name], dtype)
            return torch.empty(outputs, inputs, dtype=dtype, device="meta")
        return blocks.empty(stored.type, outputs, inputs, "meta")

    def refuse_unread(self, unneeded: str) -> None:
        unread = (name for name in self._unread if not self._names.is_unneeded(name, unneeded))
        self._refuse_tensors(unread, "metadata")

    def _read_headers(self) -> Header:
        headers = []
        for filename in self._files.names:
            with reading(self._files.describe(filename)), self._files.open(filename) as stream:
                headers.append(read_header(filename, stream))
        metadata = headers[0].metadata
        if (kind := metadata.get(Keys.General.TYPE, "model")) != "model":
            raise StartupError(f"{self.name} is a GGUF of the type {kind}, not a model")
        if (count := metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT) or 1) != len(headers):
            raise StartupError(
                f"{self.name} is one of {count} files, whose names must end as in "
                f"-00001-of-{count:05}.gguf"
            )
        tensors: dict[str, StoredTensor] = {}
        for index, (filename, part) in enumerate(zip(self._files.names, headers, strict=True)):
            where = self._files.describe(filename)
            if (number := part.metadata.get(Keys.Split.LLM_KV_SPLIT_NO, index)) != index:
                raise StartupError(f"{where} says that it is part {number + 1}")
            if repeated := tensors.keys() & part.tensors.keys():
                raise StartupError(f"{where} has {min(repeated)}, as an earlier part does")
            tensors |= part.tensors
        return Header(metadata, tensors)

    def _read_floats(self, name: str) -> list[float]:
        """Reads a vector that belongs to the config, without downloading the whole file."""
        if not (stored := self._tensors.get(name)):
            raise ValueError(f"it has no tensor {name}")
        self._unread.discard(name)
        with self._files.open(stored.file) as stream:
            stream.seek(stored.offset)
            data = np.frombuffer(bytearray(stream.read(stored.nbytes)), np.uint8)
        return blocks.decode(stored.type, data[None]).float().flatten().tolist()

    def _locate(self, name: str, whole: tuple[int, ...]) -> tuple[Source, StoredTensor]:
        if not (source := self._names.find(name)):
            raise StartupError(f"{self.name} has no tensor for {name}")
        stored = self._tensors[source.name]
        stored = stored if source.expert is None else stored.select(source.expert)
        found = stored.shape if source.rows is None else (len(source.rows), *stored.shape[1:])
        if source.name.endswith("ssm_norm.weight"):  # Mamba's has a row for each group.
            found = (math.prod(found),)
        # ggml drops dimensions of one.
        if [each for each in found if each != 1] != [each for each in whole if each != 1]:
            raise StartupError(
                f"{source.name} of {self.name} has shape {found}; its metadata says {whole}"
            )
        return source, stored._replace(shape=whole) if whole[0] == 1 < found[0] else stored

    def _join_kv_b(self, *halves: str) -> Tensor:
        keys, values = (
            self._read_rows(Source(name), stored := self._tensors[name], slice(None))
            .float()
            .view(stored.shape)
            for name in halves
        )
        return torch.cat([keys.mT, values], dim=1)

    def _dtype_of(self, names: Sequence[str], dtype: torch.dtype) -> torch.dtype:
        """Returns the type of an unpacked matrix that is made of these tensors."""
        kinds = {self._tensors[each].type for each in names}
        if not kinds <= blocks.FLOATS.keys():
            # kv_b's halves have blocks along different axes, so only f32 holds both unrounded.
            return torch.float32
        if dtype != self._auto_dtype:
            return dtype
        return reduce(torch.promote_types, (blocks.FLOATS[each] for each in kinds))

    def _read_rows(self, source: Source, stored: StoredTensor, part: slice) -> Weight:
        rows = torch.arange(stored.shape[0]) if source.rows is None else source.rows
        self._unread.discard(source.name)
        return self._reader.read(stored, rows[part])


def _unfused(name: str, shape: tuple[Extent, ...]) -> tuple[str, tuple[Extent, ...]]:
    """The converter splits Granite 4's shared MLP, and a read lies in its gate or in its up."""
    if not name.endswith("shared_mlp.input_linear.weight"):
        return name, shape
    (outputs, _), (rows, _) = locate(shape)
    is_up, start = divmod(rows.start, half := outputs // 2)
    name = name.replace("input_linear", "up_proj" if is_up else "gate_proj")
    return name, (Span(start, start + length(shape[0]), half), shape[1])
