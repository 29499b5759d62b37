"""Latent attention's Triton kernels against the reference, and against themselves."""

import random

import pytest
import torch

from draftwire.tree import TokenTree
from draftwire_engine.batch import Segment
from draftwire_engine.batch_buffer import BatchShape, build_batch
from draftwire_engine.kernels.triton import attention_blocks
from draftwire_engine.kv_layouts.latent import Latent
from draftwire_engine.layers.rotary import rotary_table
from tests.gpu.test_triton_kernels import assert_near, padded_batch, reference
from tests.support.checkpoints import random_family, save
from tests.support.engines import CPU, GREEDY, PLAIN, load, run, segment
from tests.support.gpu import DEVICE, ON_GPU, TRITON
from tests.support.kernel_cases import ragged_segments

RANK, ROPE_DIM, PAGES = 512, 64, 4


@pytest.fixture
def stacks(ops):
    """Ours and the reference's, with the same entries."""
    ours, theirs = (Latent(RANK, ROPE_DIM).new_stack(each, PAGES, 1) for each in (ops, reference))
    theirs.entries.copy_(ours.entries.normal_())
    return ours, theirs


def test_rotate_and_store_latent(ops, dtype, stacks):
    segments = ragged_segments(random.Random(0), [(31, 1, 2)], pages=PAGES)
    rows, heads = BatchShape.of(segments).rows, 3
    widths = RANK + ROPE_DIM, heads * RANK, heads * ROPE_DIM
    inputs = [torch.randn(rows + 3, width).to(dtype) for width in widths]
    rotary = rotary_table({"rope_type": "default", "rope_theta": 500.0}, ROPE_DIM, 64)
    queries = ops.rotate_and_store_latent(
        *(each.to(DEVICE) for each in (*inputs, rotary)), padded_batch(segments), stacks[0].layer(0)
    )
    expected = reference.rotate_and_store_latent(
        *(x[:rows].float() for x in inputs), rotary, build_batch(segments, CPU), stacks[1].layer(0)
    )
    assert_near(queries[:rows], expected, dtype)
    assert_near(stacks[0].entries, stacks[1].entries, dtype)


@pytest.mark.usefixtures("two_splits")
@pytest.mark.parametrize(("heads", "on_hopper"), [(64, False), (16, False), (16, True)])
def test_a_kept_node_and_a_prompt_row_have_the_bits_of_a_plain_step(
    ops, dtype, stacks, monkeypatch, heads, on_hopper
):
    """A row of 64 heads takes two tiles. Rows of 16 share one."""
    if not ON_GPU:
        monkeypatch.setattr(attention_blocks, "is_hopper", lambda _: on_hopper)
    monkeypatch.setattr("draftwire_engine.kernels.triton.attention._MIN_CHUNK_ROWS", 2)
    queries = torch.randn(3, heads, RANK + ROPE_DIM).to(DEVICE, dtype)
    cache, pages = stacks[0].layer(0), [2, 0, 3]

    def attend(queries, start, tree, tokens=1):
        batch = build_batch([Segment(pages, start, [0] * tokens, tree, GREEDY)], DEVICE)
        return batch, ops.attend(queries, batch, cache, scale=0.05)

    tree = TokenTree((1, 2), (0, 0), (1, 1))
    batch, nodes = attend(queries, 63, tree)
    on_host = build_batch([Segment(pages, 63, [0], tree, GREEDY)], CPU)
    expected = reference.attend(queries.cpu().float(), on_host, stacks[1].layer(0), scale=0.05)
    assert_near(nodes, expected, dtype)

    stacks[0].keep_paths(ops, batch, torch.tensor([0b101], device=DEVICE))
    assert torch.equal(attend(queries[2:], 64, PLAIN)[1][0], nodes[2])
    assert torch.equal(attend(queries[1:], 63, None, tokens=2)[1][1], nodes[2])


def test_logits_agree_with_transformers(tmp_path):
    model = random_family("deepseek", num_attention_heads=2, num_key_value_heads=2)
    folder, prompt = save(model, tmp_path, corpus=None), [5, 6, 7]
    expected = model.float()(torch.tensor([prompt])).logits[0, -1]
    engine = load(folder, **TRITON | {"dtype": "float16"})
    assert (run(engine, segment(engine, 0, 0, prompt))[0].cpu() - expected).abs().max() < 0.1
