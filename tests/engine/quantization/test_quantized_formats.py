import copy
import shutil
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.dummy_weights import DummyWeights
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.models import read_family
from draftwire_engine.options import EngineOptions
from draftwire_engine.parallel.shards import Span
from draftwire_engine.quantization.weight import QuantizedWeight
from tests.support.checkpoints import edit_json, edit_tensors, random_family, random_llama, save
from tests.support.engines import CPU, load, run, segment
from tests.support.quantized import (
    pack_words,
    projections,
    write_compressed_tensors,
    write_fp8,
    write_integers,
)
from tests.target_service import test_tensor_parallel

spread = test_tensor_parallel.spread

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
DOWN = "model.layers.0.mlp.down_proj"
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = random_llama(**SIZES, num_key_value_heads=4, num_hidden_layers=1)
    return model, save(model, tmp_path_factory.mktemp("plain"), corpus=None)


@pytest.fixture
def model(original):
    return copy.deepcopy(original[0])


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original[1], tmp_path / "model"))


def logits(folder, **options):
    engine = load(str(folder), max_model_len=32, **options)
    return run(engine, segment(engine, "prompt", 0, [5, 17, 200, 9, 31]))


def assert_holds(folder, expected, rtol=0):
    """Whole and as ranks cut it, and in as many bytes as the config alone says."""
    checkpoint = open_checkpoint(str(folder))
    for name, weights in expected.items():
        outputs, inputs = shape = weights.shape
        held = checkpoint.weight(name, shape, torch.bfloat16)
        assert isinstance(held, QuantizedWeight)
        assert_close(held.float().to(weights.dtype), weights, rtol=rtol, atol=0)
        counted = checkpoint.placeholder(name, shape, torch.bfloat16)
        assert counted.nbytes == pytest.approx(held.nbytes, rel=0.02)
    for start, stop in pairwise((0, 48, 64, 112, inputs)):
        part = Span(13, 77, outputs), Span(start, stop, inputs)
        cut = checkpoint.weight(name, part, torch.bfloat16)
        assert torch.equal(cut.float(), held.float()[13:77, start:stop])
    return {name: checkpoint.weight(name, x.shape, None).float() for name, x in expected.items()}


def assert_runs(folder, plain, weights, tmp_path):
    """As the unquantized checkpoint of the same weights does."""
    twin = shutil.copytree(plain, tmp_path / "twin")
    edit_tensors(twin, {name: each.contiguous() for name, each in weights.items()})
    expected = logits(twin, kernels="reference", dtype="float32")
    assert_close(logits(folder, kernels="reference"), expected, atol=1e-3, rtol=0)
    # The C kernels round activations to 8 bits.
    assert (logits(folder) - expected).norm() < 0.1 * expected.norm()


def scheme(weights, targets=("Linear",)):
    if isinstance(weights, str):
        return preset_name_to_scheme(weights, list(targets))
    return {"targets": list(targets), "weights": weights}


@pytest.mark.parametrize(
    "weights",
    [
        *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8A16", "NVFP4", "MXFP4A16"),
        *("W8A8", "W8A16", "W4A16", "W4A16_ASYM", "W4A8"),
        {"num_bits": 8, "strategy": "channel", "symmetric": False},
        {"num_bits": 4, "strategy": "tensor", "symmetric": False},
        {"num_bits": 4, "strategy": "block", "block_structure": [32, 64]},
    ],
    ids=str,
)
def test_compressed_tensors(folder, model, weights):
    expected = write_compressed_tensors(folder, model, {"group": scheme(weights)})
    assert len(expected) == 7
    assert_holds(folder, expected)
    load(str(folder), kernels="reference", max_model_len=32)  # No tensor is left unread.


def test_compressed_tensors_of_several_schemes(folder, model, original, tmp_path):
    groups = {
        "rest": scheme(INT4 | {"symmetric": False}),
        "attention": scheme("FP8_DYNAMIC", ["re:.*self_attn.*"]),
        "named": scheme("NVFP4A16", ["model.layers.0.self_attn.v_proj", "lm_head"]),
        "table": scheme({"num_bits": 8, "strategy": "channel"}, ["Embedding"]),
    }
    expected = write_compressed_tensors(folder, model, groups, ignore=["re:.*up_proj"])
    assert len(expected) == 8
    assert_runs(folder, original[1], assert_holds(folder, expected), tmp_path)
    up = "model.layers.0.mlp.up_proj.weight"
    assert open_checkpoint(str(folder)).placeholder(up, (256, 128), torch.half).dtype == torch.half


def test_compressed_tensors_in_act_order(folder, model):
    """Its current version no longer writes these, so the columns of its file are regrouped."""
    write_compressed_tensors(folder, model, {"group": scheme(INT4)})
    name, group_of = f"{DOWN}.weight", torch.randperm(256) // 32
    before = open_checkpoint(str(folder)).weight(name, (128, 256), None)
    edit_tensors(folder, {f"{name}_g_idx": group_of.int()})
    assert_holds(folder, {name: (before.codes - 8.0) * before.scales[0].values[:, group_of]})


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_block_size": (64, 32)},
        {"weight_block_size": (128, 128), "scale_fmt": "ue8m0"},
        {"weight_block_size": None},
    ],
)
def test_fp8_with_a_module_left_out(folder, original, tmp_path, settings):
    weights = projections(folder)
    del weights["model.layers.0.self_attn.k_proj.weight"]
    expected = write_fp8(folder, weights, **settings)
    scales = (f"{DOWN}.input_scale", "model.layers.0.self_attn.k_scale")
    edit_tensors(folder, dict.fromkeys(scales, torch.tensor(2.0)))
    assert_runs(folder, original[1], assert_holds(folder, expected), tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        AWQ,
        GPTQ,
        GPTQ | {"format": "gptq_v2", "bits": 8, "group_size": -1},
        GPTQ | {"bits": 8, "desc_act": True},
        GPTQ | {"sym": True, "desc_act": True, "group_size": 32},
    ],
)
def test_awq_and_gptq(folder, original, tmp_path, config):
    expected = write_integers(folder, **config)
    assert_runs(folder, original[1], assert_holds(folder, expected), tmp_path)


V2 = {"format": "gptq_v2"}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("written", "label"), [(V2, "gptq"), ({}, "gptq_v2")])
def test_symmetric_gptq_under_the_wrong_label(folder, bits, written, label):
    config = GPTQ | {"sym": True, "bits": bits}
    expected = write_integers(folder, **config | written)
    edit_json(folder / "config.json", quantization_config=config | {"checkpoint_format": label})
    assert_holds(folder, expected)


def test_zero_points_that_vary_are_read_whatever_sym_says(folder):
    expected = write_integers(folder, **GPTQ)[f"{DOWN}.weight"]
    edit_json(folder / "config.json", quantization_config=GPTQ | {"sym": True})
    held = open_checkpoint(str(folder)).weight(f"{DOWN}.weight", expected.shape, None)
    assert torch.equal(held.float(), expected)


def test_symmetric_gptq_with_another_zero_point_is_refused(folder):
    write_integers(folder, **GPTQ | {"sym": True})
    edit_tensors(folder, {f"{DOWN}.qzeros": pack_words(torch.zeros(4, 128), 4)})
    with pytest.raises(StartupError, match=r"down_proj.* sym.* stored as 0"):
        load(str(folder), kernels="reference")


@pytest.mark.parametrize(
    ("inside", "beside"), [({}, {"checkpoint_format": "gptq_v2"}), ({"version": "gptq_v2"}, {})]
)
def test_the_other_places_that_name_a_gptq_format(folder, inside, beside):
    expected = write_integers(folder, **GPTQ | V2)
    edit_json(folder / "config.json", quantization_config=GPTQ | inside)
    edit_json(folder / "quantize_config.json", **beside)
    assert_holds(folder, expected)


def test_a_rotation_that_only_quantize_config_names_is_refused(folder):
    edit_json(folder / "config.json", quantization_config=GPTQ)
    edit_json(folder / "quantize_config.json", rotation="hadamard")
    with pytest.raises(StartupError, match="rotation"):
        load(str(folder))


def test_fp8_whose_scales_divide(folder):
    expected = write_fp8(folder, projections(folder), weight_block_size=(32, 32))
    stored = load_file(folder / "model.safetensors")
    edit_tensors(folder, {name: 1 / x for name, x in stored.items() if name.endswith("_inv")})
    config = {"quant_method": "fp8", "weight_block_size": [32, 32], "format": "float8_e4m3fn"}
    config["weight_scale_semantics"] = "inverse"
    edit_json(folder / "config.json", quantization_config=config)
    assert_holds(folder, expected, rtol=1e-6)


def test_awq_with_settings_for_some_modules(folder):
    expected = write_integers(folder, **AWQ)
    config = AWQ | {"group_size": 128, "dynamic": {"+:.*_proj": {"group_size": 64}}}
    edit_json(folder / "config.json", quantization_config=config)
    assert_holds(folder, expected)


def test_which_of_several_groups_of_compressed_tensors_counts(folder, model):
    groups = {
        "a": scheme(INT4, ["Linear", "re:.*self_attn.*"]),
        "b": scheme(INT4 | {"group_size": 64}, ["Linear"]),
        "c": scheme("FP8_DYNAMIC", ["re:.*q_proj"]),
    }
    expected = write_compressed_tensors(folder, model, groups)
    # Its current version writes the modules' names. Earlier ones kept the targets as given.
    groups["c"] = groups["c"].model_dump(mode="json")
    edit_json(folder / "config.json", quantization_config=compressed(config_groups=groups))
    assert_holds(folder, expected)


@pytest.mark.parametrize("method", ["gptq", "awq", "fp8", "mxfp4", "compressed-tensors"])
def test_an_unknown_setting_is_named(folder, caplog, method):
    config = {"quant_method": method, "bits": 4, f"shuffle_{method}": 3, "unset": None}
    edit_json(folder / "config.json", quantization_config=config)
    assert open_checkpoint(str(folder)).quant_method == method
    assert f"shuffle_{method}" in caplog.text
    assert "unset" not in caplog.text


def test_modelopt_in_mixed_precision(folder, model):
    """Its tensors are those of compressed-tensors, but for two names and a reciprocal."""
    groups = {"mlp": scheme("NVFP4A16", ["re:.*mlp."]), "rest": scheme("FP8", ["re:.*[qk]_proj"])}
    expected, changes = write_compressed_tensors(folder, model, groups), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith("_packed"):
            changes |= {name: None, name.removesuffix("_packed"): tensor}
        elif name.endswith("_global_scale"):
            changes |= {name: None, name.replace("global_scale", "scale_2"): 1 / tensor[0]}
    edit_tensors(folder, changes)
    layers = {f"model.layers.0.self_attn.{x}_proj": {"quant_algo": "FP8"} for x in "qk"}
    layers["model.layers.0.mlp"] = {"quant_algo": "NVFP4", "group_size": 16}
    quantization = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_json(folder / "config.json", quantization_config=None)
    edit_json(folder / "hf_quant_config.json", quantization=quantization)
    assert_holds(folder, expected)
    load(str(folder), kernels="reference", max_model_len=32)


def test_mxfp4_experts(tmp_path):
    model = random_family("gpt-oss", hidden_size=64, intermediate_size=96)
    plain = save(model, tmp_path / "plain", corpus=None)
    folder, packed, weights = shutil.copytree(plain, tmp_path / "model"), {}, {}
    for name, stack in projections_of_experts(model).items():
        experts, inputs, outputs = stack.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
        weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_tensors(folder, packed)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    shape = Span(1, 2, experts), outputs, Span(16, inputs, inputs)
    held = open_checkpoint(str(folder)).weight(name, shape, None, transposed=True)
    assert torch.equal(held.float(), weights[name][1, 16:].T)
    assert_runs(folder, plain, weights, tmp_path)


@pytest.mark.parametrize(
    "write",
    [
        partial(write_integers, **GPTQ | {"desc_act": True}),
        lambda folder: write_fp8(folder, projections(folder), weight_block_size=(32, 128)),
    ],
    ids=["act-order", "blocks"],
)
def test_quantized_experts_and_attention_on_two_ranks(spread, tmp_path, write):
    sizes = SIZES | {"moe_intermediate_size": 128, "num_hidden_layers": 1, "mlp_only_layers": []}
    folder = Path(save(random_family("qwen3-moe", **sizes), tmp_path / "model", corpus=None))
    twin = shutil.copytree(folder, tmp_path / "twin")
    weights = write(folder)
    assert sum(".experts." in name for name in weights) == 15
    edit_tensors(twin, {name: each.contiguous() for name, each in weights.items()})
    on_reference = spread(str(folder), 2, kernels="reference")
    test_tensor_parallel.assert_agrees_with_transformers(on_reference, twin)
    test_tensor_parallel.assert_a_tree_in_a_batch_equals_plain_steps(spread(str(folder), 2), 3)


def projections_of_experts(model):
    return {name: each for name, each in model.state_dict().items() if name.endswith("_proj")}


@pytest.mark.parametrize("transposed", [False, True])
def test_a_stack_of_fp8_experts_either_way_round(folder, transposed):
    stack = torch.randn(3, 64, 96)
    stored = stack.mT.contiguous() if transposed else stack
    (expected,) = write_fp8(folder, {"stack": stored}, weight_block_size=(32, 32)).values()
    held = open_checkpoint(str(folder)).weight(
        "stack", (Span(2, 3, 3), 64, 96), None, transposed=True
    )
    assert torch.equal(held.float(), expected[2].T if transposed else expected[2])


def compressed(weights=INT4, **more):
    groups = {"group": scheme(weights)}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return config | {"config_groups": groups} | more


@pytest.mark.parametrize(
    "config",
    [AWQ, GPTQ, {"quant_method": "fp8"}, {"quant_algo": "NVFP4"}, {"quant_algo": "MXFP8"}],
)
def test_dummy_weights_are_packed_and_the_same_on_every_rank(folder, config):
    edit_json(folder / "config.json", quantization_config=config)
    weights = DummyWeights(CPU, open_checkpoint(str(folder)).quantization)
    name = f"{DOWN}.weight"
    whole = weights.weight(name, (128, 256), torch.bfloat16)
    assert whole.nbytes == weights.placeholder(name, (128, 256), torch.bfloat16).nbytes < 35_000
    assert 0.003 < whole.float().std() < 0.03
    part = weights.weight(name, (Span(8, 24, 128), Span(96, 256, 256)), torch.bfloat16)
    assert torch.equal(part.float(), whole.float()[8:24, 96:])
    assert isinstance(weights.weight("lm_head.weight", (330, 128), torch.bfloat16), torch.Tensor)
    assert logits(folder, load_format="dummy").isfinite().all()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"blocks of \[128\]"),
        (AWQ | {"version": "gemv"}, "version gemv"),
        (AWQ | {"group_size": 24}, "groups of 24"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "format marlin"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "formats gptq and gptq_v2"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"adapter": {"name": "lora", "path": "eora"}}, "adapter"),
        (AWQ | {"checkpoint_format": "gemv"}, "version gemv"),
        (AWQ | {"backend": "LLM-AWQ"}, "backend llm-awq"),
        ({"quant_method": "fp8", "weight_scale_semantics": "log"}, "weight_scale_semantics log"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype fp4"),
        (compressed(INT4 | {"codebook": [1, 2]}), "codebook"),
        (compressed(format="marlin-24"), "format marlin-24"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        (compressed(INT4 | {"type": "codebook"}), "type codebook"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
    ],
)
def test_a_format_that_we_lack_is_refused_from_its_config(folder, config, message):
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(StartupError, match=message):
        load(str(folder))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("scales", None, f"no tensor {DOWN}.scales"),
        ("scales", torch.ones(2, 128), r"shape \(2, 128\); its config says \(4, 128\)"),
        ("g_idx", torch.zeros(256).int(), "does not divide the inputs into groups of 64"),
        ("bias", torch.ones(128), f"no use for: {DOWN}.bias"),
        ("pre_quant_scale", torch.ones(256), "no use for: .*pre_quant_scale"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(folder, name, tensor, message):
    write_integers(folder, **GPTQ)
    edit_tensors(folder, {f"{DOWN}.{name}": tensor})
    with pytest.raises(StartupError, match=message):
        load(str(folder), kernels="reference")


def test_a_cut_within_the_smallest_group_is_refused_before_any_download(folder):
    edit_json(folder / "config.json", quantization_config=AWQ)
    with pytest.raises(StartupError, match=r"tensor-parallel-size cuts the 256 inputs .* at 86"):
        open_checkpoint(str(folder)).placeholder(
            f"{DOWN}.weight", (128, Span(86, 172, 256)), torch.half
        )


def test_the_numerics_id_covers_scales_and_how_zero_points_are_read(folder):
    def numerics():
        return load(str(folder), kernels="reference", max_model_len=32).numerics_id

    write_integers(folder, **GPTQ)
    ids = {numerics(), numerics()}
    edit_tensors(folder, {f"{DOWN}.scales": torch.ones(4, 128).half()})
    ids.add(numerics())
    edit_json(folder / "config.json", quantization_config=GPTQ | {"format": "gptq_v2"})
    assert len(ids | {numerics()}) == 3


def test_the_flag_may_only_name_a_quantized_checkpoints_own_method(folder):
    with pytest.raises(StartupError, match="is not quantized; int8 and int4"):
        load(str(folder), quantization="fp8")
    write_integers(folder, **AWQ)
    assert torch.equal(logits(folder, quantization="awq_marlin"), logits(folder))
    for other in ("int8", "gptq"):
        with pytest.raises(StartupError, match=r"already quantized \(awq\)"):
            load(str(folder), quantization=other)


def test_a_draft_need_not_share_the_format_that_its_targets_flag_names(folder):
    unnamed = logits(folder, is_draft=True)
    assert torch.equal(logits(folder, is_draft=True, quantization="awq"), unnamed)
    write_integers(folder, **AWQ)
    unnamed = logits(folder, is_draft=True)
    assert torch.equal(logits(folder, is_draft=True, quantization="int4"), unnamed)


@pytest.mark.parametrize(
    ("config", "dtype"),
    [({"quant_method": "mxfp4"}, torch.bfloat16), (GPTQ, torch.float16), (None, torch.float32)],
)
def test_a_quantized_checkpoint_that_names_no_dtype_is_held_in_16_bits(folder, config, dtype):
    edit_json(folder / "config.json", quantization_config=config, dtype="float32")
    assert read_family(open_checkpoint(str(folder))).config.dtype == torch.float32
    edit_json(folder / "config.json", dtype=None)
    assert read_family(open_checkpoint(str(folder))).config.dtype == dtype
    assert (
        read_family(open_checkpoint(str(folder)), EngineOptions(dtype="float32")).config.dtype
        == torch.float32
    )


@pytest.mark.parametrize(
    "config",
    [
        {"quant_algo": "fp8_pb_wo"},
        {"quant_method": "modelopt", "quantization": {"quant_algo": "FP8_PB_WO"}},
    ],
)
def test_modelopts_other_spellings(folder, config):
    edit_json(folder / "config.json", quantization_config=config)
    assert open_checkpoint(str(folder)).quantization.expected(DOWN).block_rows == 128


@pytest.mark.parametrize("config", [None, {"quant_method": "fp8"}])
def test_a_format_that_the_config_does_not_describe_is_not_called_a_missing_tensor(folder, config):
    write_integers(folder, **GPTQ)
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(StartupError, match=r"q_proj.qweight of .* no quantization_config"):
        load(str(folder), kernels="reference")
