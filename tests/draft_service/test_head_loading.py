"""Heads in the forms that people publish."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftwire.errors import StartupError
from draftwire_draft.drafters import load_drafter
from draftwire_engine.options import EngineOptions
from tests.draft_service.test_heads import Pair
from tests.support.checkpoints import random_family, save, to_pickle
from tests.support.heads import FIXTURES, TARGET, edited


def drafts(head, target=TARGET):
    tree = Pair(head, target).tree(list(range(1, 12)), 3, chain=True)
    return tree.token_ids, tree.probs


@pytest.mark.parametrize("name", ["eagle1", "eagle3-specforge"])
def test_a_pickled_head_with_a_plain_llamas_config_drafts_the_same(tmp_path, name):
    head = to_pickle(edited(name, tmp_path, architectures=["LlamaForCausalLM"]))
    assert drafts(head) == drafts(FIXTURES / name)


def test_a_head_that_names_another_architecture_loads_with_a_warning(tmp_path, caplog):
    expected = drafts(FIXTURES / "eagle3-speculators")
    assert "names its target" not in caplog.text
    verifier = {"verifier": {"architectures": ["Qwen3ForCausalLM"]}}
    assert drafts(edited("eagle3-speculators", tmp_path, speculators_config=verifier)) == expected
    assert "names its target as ['Qwen3ForCausalLM']" in caplog.text


@pytest.mark.parametrize(
    ("name", "is_scaled"), [("dflash-zlab", True), ("dflash-speculators", False)]
)
def test_dflash_scales_gemmas_embedding_as_its_library_does(tmp_path, name, is_scaled):
    """Borrowing the embedding is the same as holding the rows that its library would look up."""
    sizes = {"hidden_size": 32, "vocab_size": 96, "num_hidden_layers": 8, "layer_types": None}
    target = save(random_family("gemma4-large", **sizes), tmp_path / "target", corpus=None)
    module = AutoModelForCausalLM.from_pretrained(target).get_input_embeddings()
    rows = module(torch.arange(96)) if is_scaled else module.weight
    borrows, holds = (
        drafts(edited(name, tmp_path / folder, {"embed_tokens.weight": tensor}), target)
        for folder, tensor in (("borrows", None), ("holds", rows.detach()))
    )
    assert borrows == (holds[0], pytest.approx(holds[1], rel=0.02))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("eagle3-specforge", {"logit_scale": 0.5}, "logit_scale 0.5"),
        ("eagle3-specforge", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("eagle3-specforge", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden"),
        ("eagle3-specforge", {"tensors": {"d2t": torch.zeros(40)}}, "d2t of .* stored as float32"),
        ("eagle3-specforge", {"tensors": {"fc.weight_scale": torch.ones(1)}}, "no use for: fc."),
        ("dflash-zlab", {"is_neox_style": False}, "is_neox_style"),
        ("dflash-zlab", {"dflash_config": {"use_swa": True}}, "use_swa"),
        ("dspark-deepspec-gemma", {"hidden_size_per_layer_input": 8}, "per_layer_input"),
    ],
)
def test_what_would_change_a_heads_arithmetic_is_refused_by_name(tmp_path, name, changes, cause):
    with pytest.raises(StartupError, match=cause):
        load_drafter(edited(name, tmp_path, **changes), EngineOptions(), target_model=TARGET)


def test_a_mask_embedding_in_a_file_of_its_own_is_refused(tmp_path):
    head = edited("dflash-zlab", tmp_path)
    torch.save(torch.ones(32), f"{head}/mask_embedding.pt")
    with pytest.raises(StartupError, match=r"mask_embedding\.pt"):
        load_drafter(head, EngineOptions(), target_model=TARGET)
