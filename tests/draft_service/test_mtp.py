"""A checkpoint's own MTP layer as the drafter."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftwire.errors import StartupError
from draftwire_draft.auto import load_chosen_draft
from draftwire_draft.drafters import load_drafter
from draftwire_draft.mtp_probe import has_mtp
from draftwire_engine.options import EngineOptions
from tests.draft_service.test_heads import TOLERANCE, Pair, worst_error  # noqa: F401
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.gguf_files import SIZES
from tests.support.heads import FIXTURES, TARGET
from tests.support.mtp import drafts_of_transformers, glm_as_gguf, strip_mtp, with_mtp
from tests.support.quantized import projections, write_fp8

FAMILIES = ["deepseek", "glm4-moe", "qwen3.5", "qwen3.5-moe", "qwen3-next"]
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
WHOLE_BLOCKS |= {"q_lora_rank": 32, "v_head_dim": 16}
SMALL = {"max_model_len": 64, "kv_cache_memory_bytes": 1 << 20}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: with_mtp(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def qwen(saved, tmp_path):
    """A copy to edit."""
    return shutil.copytree(saved("qwen3.5"), tmp_path / "qwen")


def load(name, target, **options):
    options = EngineOptions(**SMALL | options)
    return load_drafter(name, options, target_model=target and str(target))


def unnamed(target, **options):
    return (
        load_chosen_draft(target and str(target), EngineOptions(**SMALL | options))
        .describe()
        .drafter
    )


def drafts(target):
    tree = Pair("mtp", str(target)).tree(list(range(1, 12)), 3, chain=True)
    return tree.token_ids, tree.probs


def keep_only(folder, *prefixes):
    """The index puts every other tensor in a shard that does not exist."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    needed = {name: each for name, each in tensors.items() if name.startswith(prefixes)}
    save_file(needed, folder / "needed.safetensors")
    shards = {name: f"{'needed' if name in needed else 'absent'}.safetensors" for name in tensors}
    edit_json(folder / "model.safetensors.index.json", weight_map=shards)


@pytest.mark.parametrize("family", FAMILIES)
def test_its_logits_are_those_of_transformers(worst_error, saved, family):  # noqa: F811
    folder = saved(family)
    assert worst_error(Pair("mtp", folder), drafts_of_transformers(folder)) < TOLERANCE
    assert has_mtp(folder, EngineOptions())


def test_the_hidden_state_of_another_layer_would_fail_that(worst_error, saved):  # noqa: F811
    pair = Pair("mtp", folder := saved("qwen3.5"))
    pair.spec.state_layers[0] -= 1
    assert worst_error(pair, drafts_of_transformers(folder)) > 2 * TOLERANCE


def test_in_an_fp8_file(worst_error, tmp_path):  # noqa: F811
    folder = with_mtp("deepseek", tmp_path / "fp8", **WHOLE_BLOCKS)
    expanded = shutil.copytree(folder, tmp_path / "expanded")
    weights = {name: x for name, x in projections(folder).items() if "eh_proj" not in name}
    edit_tensors(expanded, write_fp8(folder, weights, weight_block_size=(16, 32)))
    assert worst_error(Pair("mtp", folder), drafts_of_transformers(expanded)) < TOLERANCE


def test_in_a_gguf(worst_error, tmp_path):  # noqa: F811
    folder = with_mtp("glm4-moe", tmp_path, **SIZES, moe_intermediate_size=32)
    path = glm_as_gguf(folder)
    assert worst_error(Pair("mtp", path), drafts_of_transformers(folder)) < TOLERANCE
    assert has_mtp(path, EngineOptions())


@pytest.mark.parametrize(
    ("model_type", "tensor"),
    [("mimo", "model.mtp_layers.0.input_proj"), ("nemotron_h", "mtp.layers.0.eh_proj")],
)
def test_auto_passes_over_a_layer_that_is_not_run(tmp_path, caplog, model_type, tensor):
    fields = {"model_type": model_type, "num_nextn_predict_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    save_file({f"{tensor}.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    with caplog.at_level("INFO"):
        assert not has_mtp(str(tmp_path), EngineOptions())
    assert not caplog.text


def test_a_multimodal_wrapper_changes_nothing(qwen):
    expected, tensors = drafts(qwen), load_file(qwen / "model.safetensors")
    wrapped = {k.replace("model.", "model.language_model."): v for k, v in tensors.items()}
    save_file(
        wrapped | {"model.visual.pos_embed.weight": torch.ones(2)}, qwen / "model.safetensors"
    )
    text = json.loads((qwen / "config.json").read_text())
    wrapper = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    (qwen / "config.json").write_text(json.dumps(wrapper | {"text_config": text}))
    assert (drafts(qwen), unnamed(qwen)) == (expected, "mtp")
    keep_only(qwen, "mtp.", "lm_head", "model.language_model.embed")
    assert unnamed(qwen) == "mtp"


def test_of_several_layers_the_first_drafts(qwen):
    expected = drafts(qwen)
    edit_json(qwen / "config.json", mtp_num_hidden_layers=2)
    edit_tensors(qwen, {"mtp.layers.1.input_layernorm.weight": torch.ones(72)})
    assert drafts(qwen) == expected


@pytest.mark.parametrize(("family", "own"), [("qwen3.5", "mtp."), ("glm4-moe", "model.layers.2.")])
def test_it_opens_only_the_shards_that_it_needs(saved, tmp_path, family, own):
    folder = shutil.copytree(saved(family), tmp_path / "sharded")
    keep_only(folder, own, "lm_head", "model.embed")
    assert unnamed(folder) == "mtp"


def test_dummy_weights_with_simulated_acceptance_need_only_the_config(qwen, services):
    (qwen / "model.safetensors").unlink()
    dummy = SMALL | {"load_format": "dummy"}
    target = services.target(str(qwen), simulate_acceptance=3, **dummy)
    client = services.gateway(target, services.draft("mtp", target_model=str(qwen), **dummy))
    counts = client.generate([5, 6], max_tokens=13, ignore_eos=True).wait().finish.speculation
    assert (client.info().drafter, counts.rounds, counts.accepted_draft_tokens) == ("mtp", 5, 8)


@pytest.mark.parametrize(
    ("damage", "cause", "warning"),
    [
        (strip_mtp, "declares one, but its files lack mtp.fc.weight", "lack its MTP layer"),
        (lambda x: edit_json(x / "config.json", mtp_num_hidden_layers=0), "declares none", None),
        (
            lambda x: edit_tensors(x, {"mtp.norm.weight": None}),
            "no tensor mtp.norm.weight",
            "mtp.norm",
        ),
        (
            lambda x: edit_tensors(x, {"mtp.fc.bias": torch.ones(72)}),
            "no use for: mtp.fc.b",
            "mtp.fc.b",
        ),
        (
            lambda x: edit_json(x / "config.json", mtp_use_dedicated_embeddings=True),
            "uses mtp_use_dedicated_embeddings",
            "dedicated",
        ),
    ],
)
def test_a_layer_that_cannot_run_fails_only_if_it_was_asked_for(
    qwen, caplog, damage, cause, warning
):
    damage(qwen)
    with pytest.raises(StartupError, match=cause):
        load("mtp", qwen)
    assert unnamed(qwen) == "ngram"
    logged = [each for each in caplog.messages if "mtp" in each.lower()]
    assert [warning in each for each in logged] == [True] * bool(warning)


def test_other_models_have_none(tmp_path):
    assert (unnamed(TARGET), unnamed(tmp_path), unnamed(None)) == ("ngram",) * 3
    with pytest.raises(StartupError, match="needs --target-model"):
        load("mtp", None)
    with pytest.raises(StartupError, match="does not run the MTP layers of a llama"):
        load("mtp", TARGET, target_hf_overrides={"num_nextn_predict_layers": 1})


def test_a_checkpoint_in_a_folder_named_mtp_is_still_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mtp").symlink_to(FIXTURES / "dflash-zlab")
    assert load("mtp", TARGET).describe().max_depth == 4


@pytest.mark.parametrize("shares", [False, True], ids=["own selections", "the first step's"])
def test_a_sparse_layer(worst_error, tmp_path, shares):  # noqa: F811
    sizes = {"family": "deepseek_v32", "index_topk": 8, "index_share_for_mtp_iteration": shares}
    folder = with_mtp("glm-5", tmp_path, **sizes)
    pair = Pair("mtp", folder, kernels="reference")
    assert worst_error(pair, drafts_of_transformers(folder)) < TOLERANCE
