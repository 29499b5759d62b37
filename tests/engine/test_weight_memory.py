"""Rounding at load, what weights take in memory, and the reading of their files."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from draftwire.errors import StartupError
from draftwire_engine import memory
from draftwire_engine.checkpoint import weight_files
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.kernels.reference.ops import ReferenceOps
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS
from draftwire_engine.layers.loader import Loader, WeightCounter, WeightSizes
from draftwire_engine.models import read_family
from draftwire_engine.quantization.online import quantize_to_int4
from draftwire_engine.quantization.weight import Code
from tests.support.checkpoints import random_family, save
from tests.support.engines import load


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    model = random_family("qwen3-moe")
    return model, save(model, tmp_path_factory.mktemp("moe"), corpus=None)


def test_int4_is_nearer_than_plain_rounding_and_takes_any_width():
    torch.manual_seed(0)
    weight = torch.randn(50, 320) * torch.logspace(-3, 2, 50)[:, None]
    groups = weight.view(50, -1, 32)
    steps = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
    plain = ((groups / steps).round().clamp(-8, 7) * steps).flatten(1)
    errors = (quantize_to_int4(weight).float() - weight).norm(dim=1)
    assert (errors < (plain - weight).norm(dim=1)).all()

    weight[3], weight[4] = 0, 1e-12
    held = quantize_to_int4(weight[:, :72])
    assert held.nbytes == 50 * (36 + 3 * 2)
    assert not held.float()[3:5].any()
    assert torch.equal(held.float()[:, :64], quantize_to_int4(weight).float()[:, :64])


def test_int4_spares_the_tables_and_the_routers(moe):
    model, folder = moe
    loader = Loader(
        open_checkpoint(folder), ReferenceOps(), torch.bfloat16, 1, online_quantization="int4"
    )
    kinds = {}
    for name, each in model.state_dict().items():
        if each.ndim == 2:
            held = loader.weight(name, *each.shape)
            kinds[name.split(".")[-2]] = held.dtype if torch.is_tensor(held) else held.code
    assert kinds.pop("gate") == torch.float32
    assert kinds.pop("embed_tokens") == kinds.pop("lm_head") == Code.UINT8
    assert set(kinds.values()) == {Code.UINT4}


def test_each_rounding_is_another_model_and_a_cpu_draft_takes_int8(moe):
    engines = [
        load(moe[1], max_model_len=32, **options)
        for options in ({}, {"quantization": "int8"}, {"quantization": "int4"}, {"is_draft": True})
    ]
    plain, int8, int4, draft = engines
    assert plain.pass_bytes > int8.pass_bytes == draft.pass_bytes > int4.pass_bytes
    assert len({each.numerics_id for each in engines}) == 3


def test_a_pass_reads_only_a_tokens_experts_and_no_input_table(moe):
    model, folder = moe
    checkpoint = open_checkpoint(folder)
    read_family(checkpoint).build(counter := WeightCounter(checkpoint, ReferenceOps()))
    share = model.config.num_experts_per_tok / model.config.num_experts
    active = sum(
        each.numel() * (share if ".experts." in name else "embed_tokens" not in name)
        for name, each in model.state_dict().items()
    )
    assert counter.sizes.nbytes == 4 * model.num_parameters()
    assert counter.sizes.pass_bytes(tied_embeddings=False) == pytest.approx(4 * active, abs=1)


def test_what_a_refusal_advises_does_fit(moe, monkeypatch):
    def advice(free, **options):
        monkeypatch.setattr(memory, "_free_host_memory", lambda _: free)
        with pytest.raises(StartupError, match=r"not enough memory.* more memory$") as refusal:
            load(moe[1], **options)
        flags = re.findall(r"--([a-z-]+) (\w+)", str(refusal.value).partition("would fit")[2])
        changes = {flag.replace("-", "_"): int(x) if x.isdigit() else x for flag, x in flags}
        if changes:
            load(moe[1], **options | changes)
        return changes

    short = {"max_model_len": PAGE_TOKENS, "kv_cache_memory_bytes": None}
    plain, int8, int4 = (load(moe[1], quantization=x, **short) for x in (None, "int8", "int4"))
    page = plain.kv_sizes.context_bytes(1)
    for engine, rounding in ((int8, "int8"), (int4, "int4")):
        assert advice(engine.weight_sizes.nbytes + page + 5000, **short) == {
            "quantization": rounding
        }
    assert not advice(int4.weight_sizes.nbytes, **short | {"quantization": "int4"})
    with pytest.raises(StartupError, match=r"--quantization int4 and [\d.]+ MB more memory, or"):
        load(moe[1], **short)
    free, long = int4.weight_sizes.nbytes + 3 * page, {"quantization": "int4", "max_model_len": 128}
    assert list(advice(free, **short | long)) == ["max_model_len"]
    assert len(advice(free, **long, kv_cache_memory_bytes=free)) == 2


def test_a_quantized_checkpoint_is_told_what_size_or_how_many_gpus_would_fit():
    q8 = WeightSizes(parameters=1600, nbytes=1700)
    assert memory.smaller_weights(q8, None, None, excess=690) == [
        "a quantization of at most 5 bits a weight (this one has 8.5)"
    ]
    assert memory.smaller_weights(q8, None, 2, excess=1100) == ["--tensor-parallel-size 8 or more"]


@pytest.mark.parametrize("kept", [0, 5, 300, -1])
def test_a_cut_off_file_is_refused_by_name(tiny, tmp_path, kept):
    path = Path(shutil.copytree(tiny, tmp_path / "model"), "model.safetensors")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(StartupError, match=r"model\.safetensors of .*: it is cut off after"):
        load(str(path.parent))


def test_a_header_is_parsed_once_and_its_tensors_need_no_alignment(tmp_path, monkeypatch):
    values = torch.arange(6.0).view(2, 3)
    text = json.dumps({"x": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}).ljust(81)
    path = tmp_path / "model.safetensors"
    path.write_bytes((81).to_bytes(8, "little") + text.encode() + values.numpy().tobytes())
    file = weight_files.open_weights(path)
    monkeypatch.delattr(weight_files, "safe_open")
    monkeypatch.delattr(weight_files, "read_safetensors_header")
    assert torch.equal(file.read("x", (slice(1, 2), slice(1, 3))), values[1:, 1:])
