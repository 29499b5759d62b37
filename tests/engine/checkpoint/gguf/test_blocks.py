import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from draftwire_engine.checkpoint.gguf import blocks, tensors, types
from draftwire_engine.checkpoint.gguf.files import find_files
from draftwire_engine.checkpoint.gguf.header import read_header
from tests.support.gguf_files import write

ROWS, INPUTS = 12, 768
# gguf cannot dequantize these two, so test_llama_cpp.py checks them.
KINDS = [kind for kind in types.TYPES if kind.name not in ("Q1_0", "Q2_0")]
QUANTIZED = [kind for kind in KINDS if kind not in blocks.FLOATS]
# Memory over the file's size, as docs/models.md gives it. Every other type is within 1.04.
GROWTH = {"Q2_K": 1.19, "TQ1_0": 1.22, "IQ3_S": 1.25, "IQ3_XXS": 1.41, "IQ2_S": 1.39}
GROWTH |= {"IQ2_XS": 1.54, "IQ2_XXS": 1.61, "IQ1_S": 1.72, "IQ1_M": 2.04}


def random_blocks(kind):
    """Any bytes, but for scales that are not finite."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (2 * ROWS * INPUTS // weights, size), np.uint8)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(data, kind)).all(1)
    return data[is_finite][: ROWS * INPUTS // weights].reshape(ROWS, -1)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_every_weight_is_what_gguf_dequantizes_to(kind, tmp_path, monkeypatch):
    data = random_blocks(kind)
    monkeypatch.setattr(tensors, "_CHUNK_BYTES", 5 * data.shape[1])
    path = write(tmp_path / "x.gguf", {"general.architecture": "llama"}, {"x": (data, kind)})
    with (files := find_files(path, None)).open("x.gguf") as stream:
        stored = read_header("x.gguf", stream).tensors["x"]
    rows = torch.tensor([3, 11, 1, 4])
    weight = tensors.TensorReader(files).read(stored, rows)
    assert torch.equal(weight.float(), torch.from_numpy(gguf.dequantize(data, kind))[rows])
    growth = round(weight.nbytes / data[rows].nbytes, 2)
    assert growth == GROWTH[kind.name] if kind.name in GROWTH else 1 <= growth <= 1.04


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_any_inputs_can_be_selected(kind):
    weight, every = blocks.decode(kind, random_blocks(kind)), torch.arange(INPUTS)
    heads = every.view(2, 3, 128).transpose(0, 1).flatten()
    for inputs in (every[256:], every[384:], every[48:96], every[250:500], heads, heads[100:300]):
        assert torch.equal(tensors.select_inputs(weight, inputs).float(), weight.float()[:, inputs])
    assert tensors.select_inputs(weight, every[256:]).nbytes == weight.nbytes * 2 // 3


def test_the_header_is_what_gguf_reads(llama, tmp_path):
    path = write(tmp_path / "x.gguf", llama[0] | {"general.flags": [True, False]}, llama[1])
    theirs = gguf.GGUFReader(path)
    with (tmp_path / "x.gguf").open("rb") as stream:
        ours = read_header("x.gguf", stream)
    fields = {key: x.contents() for key, x in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata == fields | {"llama.attention.layer_norm_rms_epsilon": 1e-6}
    assert {name: (x.type, x.offset, x.nbytes) for name, x in ours.tensors.items()} == {
        x.name: (Type(x.tensor_type), x.data_offset, x.n_bytes) for x in theirs.tensors
    }
