"""The ops of gated delta nets and Mamba-2 match transformers, with equal bits by every route."""

import random

import pytest
import torch

from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.kernels.reference.ops import ReferenceOps
from draftwire_engine.kv_layouts.delta_net import DeltaShape, MambaShape
from tests.support.delta_nets import TOKENS, Layer, path_tokens
from tests.support.engines import random_tree

TEXT = random.Random(0).choices(range(TOKENS), k=150)
SHAPES = [DeltaShape(1, 3, 128, 32, 2), DeltaShape(2, 2, 32, 256, 7)]
SHAPES += [MambaShape(1, 3, 256, 64, 2), MambaShape(2, 4, 32, 80, 4)]
# Some of the Mamba layer's strips lie in two heads.
SMALL = {"delta": DeltaShape(2, 4, 32, 64, 4), "mamba": MambaShape(2, 4, 32, 48, 4)}


@pytest.fixture(params=SMALL)
def small(request):
    return SMALL[request.param]


@pytest.fixture
def layer(kernels, small):
    return Layer(CpuOps(kernels), small)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_c_kernels_agree_with_transformers(kernels, shape):
    layer = Layer(CpuOps(kernels), shape)
    got, expected = layer.run(layer.segment(0, 0, TEXT)), layer.expected(TEXT)
    assert (got - expected).norm() < 1e-3 * expected.norm()  # Keys and u are f16.


def test_so_do_the_reference_ops_through_a_tree_and_after_its_path(small):
    layer, tree = Layer(ReferenceOps(), small), random_tree(random.Random(1), 20, TOKENS)
    deepest = max(masks := tree.ancestor_masks(), key=int.bit_count)
    got = [*layer.run(layer.segment(0, 0, TEXT[:30], tree))]
    layer.keep(deepest)
    kept = TEXT[:30] + path_tokens(tree, deepest)
    got += layer.run(layer.segment(0, len(kept), TEXT[:2]))
    expected = [*layer.expected(TEXT[:29])]
    expected += [layer.expected(TEXT[:30] + path_tokens(tree, mask))[-1] for mask in masks]
    expected += layer.expected(kept + TEXT[:2])[-2:]
    assert len(kept) > 33
    torch.testing.assert_close(torch.stack(got), torch.stack(expected), atol=1e-3, rtol=1e-3)


def test_any_chunking_and_any_rewind_give_the_same_bits(layer):
    rng, whole = random.Random(0), layer.run(layer.segment(0, 0, TEXT))
    for most in (1, 5, 70):
        start = 0
        while start < len(TEXT):
            rows = slice(start, start + rng.randint(1, most))
            assert torch.equal(layer.run(layer.segment(1, start, TEXT[rows])), whole[rows])
            start = rows.stop
    for start in reversed(range(70)):
        assert torch.equal(layer.run(layer.segment(0, start, [TEXT[start]]))[0], whole[start])
        layer.run(layer.segment(0, start, [7, 7, 7]))


@pytest.mark.parametrize("root", [0, 2, 29, 31, 32, 63])
def test_every_node_and_every_kept_path_equals_a_prompt(layer, root):
    rng, prompt = random.Random(root), TEXT[: root + 1]
    # The second crosses two pages, and its whole path is out of place.
    long = TokenTree(tuple(TEXT[:MAX_DRAFT_NODES]), (0, 0, *range(2, MAX_DRAFT_NODES)), (1,) * 62)
    for tree in (random_tree(rng, 30, TOKENS), long):
        masks = tree.ancestor_masks()
        for node in {len(tree), *rng.sample(range(len(masks)), 6)}:
            rows = layer.run(layer.segment(2, 0, TEXT[:9]), layer.segment(0, 0, prompt, tree))
            layer.keep(0, masks[node])
            kept = prompt + path_tokens(tree, masks[node])
            expected = layer.run(layer.segment(1, 0, [*kept, 5]))
            assert torch.equal(rows[9 + root + node], expected[-2])
            assert torch.equal(layer.run(layer.segment(0, len(kept), [5]))[0], expected[-1])


def test_a_tree_grown_over_several_passes_equals_one_pass(layer):
    tree, prompt = random_tree(random.Random(0), 24, TOKENS), TEXT[:30]
    rows = [layer.run(layer.segment(0, 0, prompt))]
    for done in range(0, len(tree), 4):
        grown = layer.segment(0, 0, prompt, tree.prefix(done + 4), skipped_rows=30 + done)
        rows.append(layer.run(grown))
    assert torch.equal(torch.cat(rows), layer.run(layer.segment(1, 0, prompt, tree)))


def test_a_prompt_needs_only_its_last_page(layer):
    whole = layer.run(layer.segment(0, 0, TEXT))
    assert torch.equal(layer.run(layer.segment(1, 0, TEXT[:100]), slotless=96), whole[:100])
    assert torch.equal(layer.run(layer.segment(1, 100, TEXT[100:])), whole[100:])


def test_a_pass_writes_to_no_full_page_and_none_at_all_without_slots(layer):
    whole = layer.run(layer.segment(0, 0, TEXT[:64]))
    full = list(layer.segment(0, 0, []).pages[:2])
    before = [each[1, full].clone() for each in layer.stack.tensors]
    layer.run(layer.segment(0, 64, [1], TokenTree.chain(TEXT[:40], [1] * 40)))
    layer.keep((1 << 41) - 1)
    layer.run(layer.segment(0, 20, [9] * 40, writes_kv=False))
    assert all(map(torch.equal, before, (each[1, full] for each in layer.stack.tensors)))
    assert torch.equal(layer.run(layer.segment(0, 33, TEXT[33:64], writes_kv=False)), whole[33:])
