"""What only a GPU can show."""

import random
from dataclasses import replace

import pytest
import torch

from draftwire.tree import TokenTree
from draftwire_engine.batch import NO_SLOT
from draftwire_engine.lora.adapter import random_adapter
from draftwire_engine.platform.device import CudaCapture, synchronize
from draftwire_target.verify.step import Verifier
from tests.support.checkpoints import (
    FAMILIES,
    MOE_FAMILIES,
    random_family,
    random_llama,
    save,
    trained,
)
from tests.support.engines import load, random_tree, run, segment, step_by_step
from tests.support.gpu import DEVICE, ON_GPU, TRITON
from tests.support.mtp import with_mtp
from tests.support.workloads import assert_same_as_plain, mixed_requests

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU: make test-gpu")

# Passes are short, so that sliding and recurrent layers get a group of their own.
SMALL = TRITON | {"kv_cache_memory_bytes": 1 << 25, "max_cudagraph_capture_size": 32}
SMALL |= {"max_num_batched_tokens": 96}


def test_a_capture_that_fails_leaves_the_device_and_later_captures_working():
    capture, x = CudaCapture(), torch.ones(4, device=DEVICE)
    with pytest.raises(RuntimeError):
        capture(lambda: x.sum().item())
    synchronize(DEVICE)
    replay = capture(lambda: x * 2)
    x.fill_(3)
    assert replay().tolist() == [6] * 4


def test_every_bucket_is_captured_and_gives_eager_bits(tiny):
    rng, engine = random.Random(0), load(tiny, **TRITON | {"kv_cache_memory_bytes": 1 << 24})
    verifier = Verifier(engine)
    assert all(shape.captured for _, shape in verifier.graphs.shapes())
    for sequences in (1, 2, 3, 9, 33, 64):
        for nodes in (0, 1, 256 // sequences - 1):
            trees = [random_tree(rng, min(nodes, 62), 300) for _ in range(sequences)]
            segments = [segment(engine, i, 0, [i], tree) for i, tree in enumerate(trees)]
            expected = run(engine, *segments)
            outputs = verifier.verify(segments)
            assert all(output.on_graph for output in outputs)
            assert torch.equal(torch.cat([output.logits for output in outputs]), expected)


def test_rows_keep_their_bits_at_a_real_models_width_and_past_the_last_split(tmp_path):
    model = random_llama(
        hidden_size=4096,
        intermediate_size=2048,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=2048,
        initializer_range=0.02,
    )
    engine = load(save(model, tmp_path), **TRITON | {"kv_cache_memory_bytes": 1 << 26})
    prompt = random.Random(0).choices(range(300), k=1200)
    expected = step_by_step(engine, prompt)
    for length in (17, 33, 65, 200, 513, 1025, 1200):
        assert torch.equal(
            run(engine, segment(engine, 0, 0, prompt[:length]))[0], expected[length - 1]
        )


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        *((family, None) for family in (*FAMILIES, *MOE_FAMILIES, "glm-5")),
        *(("qwen3.5-moe", "int4"), ("gpt-oss", "int4"), ("deepseek", "int8")),
    ],
)
def test_a_family_agrees_with_the_reference_ops_and_keeps_its_bits_on_graphs(
    tmp_path, family, quantization
):
    folder, rng = save(random_family(family), tmp_path, corpus=None), random.Random(0)
    options = SMALL | {"dtype": "float16", "quantization": quantization}
    engine, text = load(folder, **options), rng.choices(range(300), k=93)
    theirs = load(folder, **options | {"device": "cpu", "kernels": "reference"})
    steps = torch.stack(step_by_step(engine, text))
    errors = (steps.cpu() - torch.stack(step_by_step(theirs, text))).abs().amax(1)
    assert errors.quantile(0.75) < 0.1  # At a near tie, rounding may choose another expert.

    verifier = Verifier(engine)
    assert all(shape.captured for _, shape in verifier.graphs.shapes())
    assert torch.equal(run(engine, segment(engine, 0, 0, text[:90]))[0], steps[89])
    # The text's own tokens are a path of the tree, beside another sequence and some padding.
    tree = TokenTree((1, text[91], 2, text[92]), (0, 0, 1, 2), (0.5,) * 4)
    first, nodes = verifier.verify(
        [segment(engine, 1, 0, text[:1]), segment(engine, 0, 90, text[90:91], tree)]
    )
    assert nodes.on_graph
    assert torch.equal(first.logits[0], steps[0])
    assert torch.equal(nodes.logits[[0, 2, 4]], steps[90:])


def test_graphs_see_adapters_that_are_set_after_their_capture(tiny):
    engine = load(tiny, **SMALL, enable_lora=True, max_loras=2, max_lora_rank=20)
    verifier, tree = Verifier(engine), random_tree(random.Random(0), 3, 300)
    slots = NO_SLOT, 0, 1
    segments = [replace(segment(engine, each, 0, [5], tree), lora_slot=each) for each in slots]
    seen = [run(engine, segments[0])]
    for slot, rank in ((0, 20), (1, 3), (0, 16)):
        engine.set_adapter(slot, random_adapter(engine.lora.shapes, rank, seed=rank))
        alone = [run(engine, each) for each in segments]
        assert torch.equal(alone[0], seen[0])
        assert not any(torch.equal(alone[1 + slot], each) for each in seen)
        seen.append(alone[1 + slot])
        for output, expected in zip(verifier.verify(segments), alone, strict=True):
            assert output.on_graph
            assert torch.equal(output.logits, expected)


@pytest.mark.parametrize(("family", "quantization"), [("glm-5", None), ("qwen3.5-moe", "int4")])
def test_graphs_see_weights_that_are_replaced_after_their_capture(tmp_path, family, quantization):
    base = save(random_family(family), tmp_path / "base", corpus=None)
    new, options = trained(base, tmp_path / "new"), SMALL | {"quantization": quantization}
    engine, fresh = load(base, **options), load(new, **options)
    verifier = Verifier(engine)
    engine.replace_model(new)
    assert engine.numerics_id == fresh.numerics_id
    [output] = verifier.verify([segment(engine, 0, 0, [5, 6, 7])])
    assert output.on_graph
    assert torch.equal(output.logits, run(fresh, segment(fresh, 0, 0, [5, 6, 7])))


@pytest.mark.parametrize("drafter", ["itself", "mtp"])
@pytest.mark.parametrize("family", ["qwen3.5-moe", "deepseek", "glm-5"])
def test_speculation_on_graphs_gives_the_tokens_of_plain_eager_decoding(
    services, tmp_path, family, drafter
):
    folder = with_mtp(family, tmp_path)
    plain = services.gateway(services.target(folder, **SMALL, enforce_eager=True))
    draft = services.draft(folder if drafter == "itself" else drafter, target_model=folder, **SMALL)
    client = services.gateway(services.target(folder, **SMALL), draft, num_speculative_tokens=7)
    answers = assert_same_as_plain(client, plain, mixed_requests(random.Random(0), 12))
    counts = [answer.finish.speculation for answer in answers]
    assert sum(each.graph_rounds for each in counts) > 0
    assert sum(each.accepted_draft_tokens for each in counts) > 0
