"""The gated delta net and Mamba-2 on Triton. tests/engine/layers/ has the same checks at length."""

import pytest
import torch

from draftwire.tree import TokenTree
from draftwire_engine.kernels.triton.ops import TritonOps
from draftwire_engine.kv_layouts.delta_net import DeltaShape, MambaShape
from tests.support.delta_nets import Layer, path_tokens
from tests.support.gpu import DEVICE, DTYPES, ON_GPU

SHAPES = [DeltaShape(1, 2, 32, 32, 3), MambaShape(1, 2, 32, 16, 3)]
if ON_GPU:
    SHAPES = [DeltaShape(16, 48, 128, 128, 4), MambaShape(8, 128, 128, 80, 4)]
PROMPT = list(range(30))
# Its longest path skips nodes, leaves a branch and comes back to it, and enters the next page.
TREE = TokenTree((40, 41, 42, 43, 44, 45), (0, 0, 2, 1, 3, 5), (1,) * 6)


@pytest.mark.parametrize("shape", SHAPES, ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_prompt_agrees_with_transformers_and_a_tree_and_its_path_equal_it(dtype, shape):
    layer, path = Layer(TritonOps(DEVICE, dtype, exact=False), shape), TREE.ancestor_masks()[-1]
    text = [*PROMPT, *path_tokens(TREE, path), 9]
    whole = layer.run(layer.segment(0, 0, text))
    expected = layer.expected(text)
    assert (whole.float() - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()

    for stored in layer.stack.tensors:  # So that only the fold can give the next page its state.
        stored[:, layer.segment(0, 0, []).pages[1]] = torch.nan
    rows = layer.run(layer.segment(1, 0, text[:2]), layer.segment(0, 28, text[28:30], TREE))
    assert torch.equal(rows[[0, 1, 2, 3, 5, 6, 8, 9]], whole[[0, 1, *range(28, 34)]])
    later_pass = layer.run(layer.segment(0, 29, text[29:30], TREE, skipped_rows=6))
    assert torch.equal(later_pass, whole[33:34])
    layer.run(layer.segment(0, 29, text[29:30], TREE))
    layer.keep(path)
    assert torch.equal(layer.run(layer.segment(0, 34, [9], writes_kv=False)), whole[34:])
