"""Each head against the library that saved it, fed by the real target worker."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from draftwire.errors import StartupError
from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2, draft_pb2, target_pb2
from draftwire_draft.drafters import load_drafter
from draftwire_draft.heads.passes import HeadPasses
from draftwire_draft.trees.probs import CHILDREN, probs_from
from draftwire_draft.worker import DraftWorker
from draftwire_engine.checkpoint.hugging_face import HfCheckpoint
from draftwire_engine.options import EngineOptions
from draftwire_target.worker import TargetWorker
from tests.support.engines import F32_KERNELS, load
from tests.support.heads import FIXTURES, SAVED_HEADS, TARGET, edited, gemma_with_assistant

# Of the logits' spread. Hidden states cross the wire in bf16, and KV is held in f16.
TOLERANCE = 0.1
PRECISE = {"dtype": "bfloat16", "kernels": F32_KERNELS}


class Pair:
    def __init__(self, head, target=TARGET, **options):
        options = PRECISE | options
        self.target = TargetWorker(load(target, **options), 144, None)
        self.draft = DraftWorker(
            load_drafter(str(head), EngineOptions(**options), target_model=target)
        )
        self.spec, self.held = self.draft.describe().aux_spec, 0

    def item(self, tokens, nodes, sampling=None, **fields):
        """Runs the target up to the last token, which is left as the root."""
        start, update = (
            max(self.held - 1, 0),
            {"sampling": (sampling or SamplingOptions()).to_proto()},
        )
        item = {
            "update": update | {"num_computed_tokens": start, "token_ids": tokens[start:-1]},
            "return_aux_hidden_states": True,
        }
        [result] = self.target.run(
            [(0, target_pb2.VerifyRequest(items=[item], aux_spec=self.spec))]
        )[0].results
        update |= {"num_computed_tokens": self.held, "token_ids": tokens[self.held :]}
        self.held = len(tokens)
        return draft_pb2.ProposeItem(
            update=update, node_budget=nodes, aux_hidden_states=result.aux_hidden_states, **fields
        )

    def propose(self, item):
        return self.draft.run([(0, draft_pb2.ProposeRequest(items=[item]))])[0]

    def tree(self, tokens, nodes, **fields):
        return TokenTree.from_proto(
            self.propose(self.item(tokens, nodes, **fields)).proposals[0].tree
        )


@pytest.fixture
def worst_error(monkeypatch):
    """Over several rounds, in each of which the drafts are rejected."""

    def worst_error(pair, expected):
        tokens, steps, errors = expected["tokens"].tolist(), expected["drafts"].shape[1], []
        pair.propose(pair.item(tokens[:4], 0))
        for index, length in enumerate(expected["lengths"].tolist()):
            seen, drafts = [], expected["drafts"][index]

            def steered(passes, seen=seen, drafts=drafts):
                """Follows the library's chain, so that a near-tie cannot make the two diverge."""
                logits = run(passes)
                seen.append(logits[0].clone())
                return logits.index_fill(1, drafts[len(seen) - 1], 1e4)

            with monkeypatch.context() as patch:
                patch.setattr(HeadPasses, "_run", steered)
                tree = pair.tree(tokens[:length], steps, chain=True)
            ours, theirs = (x[x.isfinite()] for x in (torch.stack(seen), expected["logits"][index]))
            errors.append((ours - theirs).abs().max() / theirs.std())
            assert torch.stack(seen).gather(1, drafts[:, None]).isfinite().all()
            if "confidences" in expected:  # They become the tree's probabilities.
                survival = (expected["confidences"][index] * 0.99).cumprod(0)
                errors.append((torch.tensor(tree.probs) - survival).abs().max() * 5)
        return max(errors)

    run = HeadPasses._run
    return worst_error


def expected_of(name):
    return load_file(FIXTURES / name / "expected.safetensors")


@pytest.mark.parametrize("name", SAVED_HEADS)
def test_its_logits_are_those_of_its_library(worst_error, name):
    assert worst_error(Pair(FIXTURES / name), expected_of(name)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "clustered"), [("gemma4-small", True), ("gemma4-unified", False)]
)
def test_gemmas_assistant_gives_the_logits_of_transformers(
    worst_error, tmp_path, family, clustered
):
    target, head, expected = gemma_with_assistant(tmp_path, clustered=clustered, family=family)
    assert worst_error(Pair(head, target), expected) < TOLERANCE


@pytest.mark.parametrize("name", ["eagle3-specforge", "dspark-speculators", "dflash2-zlab"])
def test_so_do_the_reference_ops(worst_error, name):
    assert worst_error(Pair(FIXTURES / name, kernels="reference"), expected_of(name)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("eagle3-speculators", {"eagle_aux_hidden_state_layer_ids": [1, 4, 7]}),
        ("eagle3-specforge", {"rope_theta": 1e4, "rope_parameters": None}),
        ("dflash-speculators", {"aux_hidden_state_layer_ids": [1, 2, 7]}),
        ("dflash-zlab-sliding", {"sliding_window": 12}),
        ("dflash2-speculators", {"sliding_window_non_causal": False}),
    ],
)
def test_a_miswired_head_would_fail_these_tests(worst_error, tmp_path, name, fields):
    assert worst_error(Pair(edited(name, tmp_path, **fields)), expected_of(name)) > 2 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("eagle3-specforge", {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 8}),
        ("eagle3-specforge", {"rope_parameters": None}),
        ("eagle3-specforge", {"tie_word_embeddings": True, "tensors": {"t2d": None}}),
        ("eagle3-specforge", {"eagle_config": None, "eagle_aux_hidden_state_layer_ids": [1, 3, 6]}),
        (
            "eagle3-speculators-qwen3",
            {"norm_before_fc": None, "eagle_config": {"norm_before_fc": True}},
        ),
        ("eagle1", {"tensors": {"embed_tokens.weight": None}}),
    ],
)
def test_the_ways_that_published_configs_differ_change_nothing(worst_error, tmp_path, name, fields):
    assert worst_error(Pair(edited(name, tmp_path, **fields)), expected_of(name)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("eagle3-specforge", {"tensors": {"lm_head.weight": None}}, "no tensor lm_head.weight"),
        ("eagle3-specforge", {"tensors": {"d2t": None, "t2d": None}}, "no tensor d2t"),
        ("eagle3-specforge", {"tensors": {"d2t": torch.full((40,), 60)}}, "d2t leads to tokens"),
        ("eagle3-specforge", {"head_dim": 8}, r"q_proj.weight of .* has shape \(64, 64\)"),
        ("eagle3-specforge", {"hidden_size": 64}, "hidden size is 64, not 32"),
        ("eagle3-specforge", {"vocab_size": 97}, "vocabulary is 97, not 96"),
        ("eagle3-speculators", {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, "target's 8"),
        ("eagle3-speculators", {"speculators_model_type": "medusa"}, "of type medusa"),
        ("eagle3-speculators-qwen3", {"norm_before_fc": False}, "no use for: input_norm.weight"),
        ("dflash-zlab", {"num_target_layers": 36}, "number of layers is 36, not 8"),
        ("dflash-zlab", {"num_hidden_layers": 1, "layer_types": None}, "no use for: layers.1"),
        ("dflash-zlab", {"block_size": 1}, "block_size of 1"),
        ("dflash-zlab", {"block_size": 4.0}, "block_size of 4.0"),
        ("dflash-zlab", {"num_hidden_layers": 0, "layer_types": []}, "no layers"),
        ("dflash-zlab", {"architectures": {"a": 1}}, "no tensor model.embed_tokens"),
        ("dflash-zlab", {"rope_parameters": {"rope_theta": None}}, "cannot read"),
        ("dflash-zlab-sliding", {"sliding_window": -3}, "sliding window of -3"),
        ("dflash-speculators", {"aux_hidden_state_layer_ids": [1, 3, 8]}, "before its norm"),
        ("dflash-speculators", {"aux_hidden_state_layer_ids": [1.0, 3, 7]}, "must rise"),
        ("dflash-speculators", {"draft_vocab_size": "x"}, "cannot read the config"),
        ("dflash-speculators", {"speculators_model_type": ["dflash"]}, "of type"),
        ("dflash-zlab", {"dflash_config": {}}, "mask_token_id"),
        ("dflash-zlab", {"architectures": ["DFlash2DraftModel"]}, "conv_kernel_size is None"),
        ("dflash2-zlab", {"architectures": ["DFlashDraftModel"]}, "no use for: candidate_selector"),
        ("dflash2-speculators", {"conv_kernel_size": 5}, "conv_kernel_size is 5, not from 1 to 4"),
        ("dflash2-speculators", {"conv_group_size": 12}, "12 does not divide 32"),
        ("dflash2-speculators", {"selector_top_k": 97}, "selector_top_k is 97"),
        ("dflash2-speculators", {"draft_vocab_size": 40}, "reduced vocabulary"),
        ("dspark-speculators", {"markov_head_type": "rnn"}, "Markov head rnn"),
        ("dspark-speculators", {"enable_confidence_head": False}, "no use for: confidence_head"),
        ("eagle1", {"architectures": ["Gemma4AssistantForCausalLM"]}, "Gemma 4, not of a llama"),
    ],
)
def test_a_head_that_cannot_run_is_refused_with_the_reason(tmp_path, name, changes, cause):
    with pytest.raises(StartupError, match=cause):
        load_drafter(edited(name, tmp_path, **changes), EngineOptions(), target_model=TARGET)


def test_the_norm_options_mean_the_same_in_a_flat_config(worst_error, tmp_path):
    name = "eagle3-speculators-qwen3"
    layer = json.loads((FIXTURES / name / "config.json").read_text())["transformer_layer_config"]
    flat = layer | {"architectures": ["LlamaForCausalLMEagle3"], "speculators_model_type": None}
    assert worst_error(Pair(edited(name, tmp_path, **flat)), expected_of(name)) < TOLERANCE


def test_a_head_needs_its_target_named():
    with pytest.raises(StartupError, match="needs --target-model"):
        load_drafter(str(FIXTURES / "eagle1"), EngineOptions())


def test_it_reads_only_the_tensors_that_it_borrows(monkeypatch):
    read, original = [], HfCheckpoint.read

    def noted(checkpoint, name, *rest):
        read.extend([name] * (checkpoint.name == TARGET))
        return original(checkpoint, name, *rest)

    monkeypatch.setattr(HfCheckpoint, "read", noted)
    for name in ("eagle3-speculators", "eagle3-specforge", "dflash-zlab"):
        load_drafter(str(FIXTURES / name), EngineOptions(), target_model=TARGET)
    assert read == ["model.embed_tokens.weight"] * 2 + ["lm_head.weight"]


@pytest.mark.parametrize("name", ["eagle3-specforge", "dspark-speculators", "dflash2-speculators"])
def test_each_node_of_a_tree_starts_from_its_own_parent(monkeypatch, name):
    """Its probability is the same as on a chain that is steered down its path."""
    tokens, run = expected_of(name)["tokens"].tolist(), HeadPasses._run
    advance, warm = HeadPasses.advance, SamplingOptions(3, seed=1)
    tree = Pair(FIXTURES / name).tree(tokens, 30, sampling=warm)
    paths = [()]
    for parent, token in zip(tree.parents, tree.token_ids, strict=True):
        paths.append((*paths[parent], token))
    assert len({path[:2] for path in paths if len(path) > 2}) > 1
    for path, prob in list(zip(paths[1:], tree.probs, strict=True))[::3]:
        shares, ahead = [], iter(path)

        def noted(passes, shares=shares, path=path):
            logits = run(passes)
            best, scores = passes.ops.top_tokens(logits, passes.batch.sampling, CHILDREN)
            rank = best[0].tolist().index(path[len(shares)])
            shares.append(probs_from(scores, passes.confidences)[0, rank].item())
            return logits

        def steered(passes, token_ids, *rest, ahead=ahead):
            advance(passes, torch.full_like(token_ids, next(ahead)), *rest)

        pair = Pair(FIXTURES / name)
        with monkeypatch.context() as patch:
            patch.setattr(HeadPasses, "_run", noted)
            patch.setattr(HeadPasses, "advance", steered)
            pair.tree(tokens, len(path), sampling=warm, chain=True)
        assert prob == pytest.approx(math.prod(shares), rel=1e-3)


def test_its_noise_is_the_targets():
    """At a high temperature the noise alone picks, so even a random head is right."""
    pair, hot = Pair(FIXTURES / "dflash-zlab"), SamplingOptions(100, seed=5)
    tree = pair.tree([3, 4, 5], 4, sampling=hot, chain=True)
    update = {"num_computed_tokens": 2, "token_ids": [5], "sampling": hot.to_proto()}
    request = target_pb2.VerifyRequest(items=[{"update": update, "tree": tree.to_proto()}])
    assert pair.target.run([(0, request)])[0].results[0].path == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda item: item.ClearField("aux_hidden_states"),
            "needs 4 rows of hidden states, of 64 bytes",
        ),
        (lambda item: setattr(item.aux_hidden_states, "rows", b"abc"), "needs 4 rows"),
        (lambda item: setattr(item.aux_hidden_states, "start", 1), "position before"),
        (lambda item: item.update.token_ids.__setitem__(2, 96), "below 96"),
    ],
)
def test_an_item_with_the_wrong_hidden_states_is_refused(damage, cause):
    pair = Pair(FIXTURES / "eagle1")
    damage(item := pair.item([1, 2, 3, 4, 5], 3))
    [outcome] = pair.propose(item).outcomes
    assert (outcome.status, cause in outcome.detail) == (common_pb2.ITEM_STATUS_INVALID, True)


def test_its_cache_tells_apart_sequences_that_differ_in_the_first_token_or_the_last():
    pair, tokens = Pair(FIXTURES / "eagle1"), list(range(1, 34))
    pair.tree(tokens, 3)
    prompts = [tokens, [9, *tokens[1:]], [*tokens[:-1], 9]]
    lookups = [{"sequence_id": 1 + i, "token_ids": each} for i, each in enumerate(prompts)]
    response = pair.draft.run([(0, draft_pb2.ProposeRequest(lookups=lookups))])[0]
    assert [each.num_computed_tokens for each in response.lookups] == [33, 1, 32]


@pytest.mark.parametrize("confidence", [0.05, 0.5, 0.999])
def test_a_confidence_never_lets_a_worse_token_overtake_the_best(confidence):
    [probs] = probs_from(-torch.arange(8.0)[None] * 2, torch.tensor([confidence])).tolist()
    assert probs == sorted(probs, reverse=True)
    assert (probs[0], sum(probs) <= 1) == (pytest.approx(0.99 * confidence), True)
