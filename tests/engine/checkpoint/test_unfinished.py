"""Which zeros count as the unwritten part of a file."""

import pytest
import torch

from draftwire_engine.checkpoint.unfinished import find_gap

SHAPES = [(400, 72), (1100, 1000)]  # Only the second is large enough to be sampled.


def random_matrix(shape, dtype=torch.bfloat16):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 30).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_missing_block_is_found_anywhere(shape, dtype):
    whole = random_matrix(shape, dtype)
    assert not find_gap("weight", whole)
    for start in (
        0,
        *range(1000, whole.nbytes - 4096, whole.nbytes // 160 * 8),
        whole.nbytes - 4096,
    ):
        broken = whole.clone()
        broken.view(-1).view(torch.uint8)[start : start + 4096] = 0
        assert find_gap("weight", broken), start


@pytest.mark.parametrize("shape", SHAPES)
def test_pruned_weights_have_no_gap(shape):
    whole = random_matrix(shape)
    masks = [whole.abs() > limit for limit in (1, 20, 60, 90)]
    masks += [torch.arange(shape[0])[:, None] % 7 < 3, torch.arange(shape[1]) < shape[1] - 20]
    masks += [masks[0] & masks[4], masks[0] & masks[5], masks[4] & masks[5]]
    for index, mask in enumerate(masks):
        assert not find_gap("weight", whole * mask), index
        assert not find_gap("weight", whole.where(mask, 0)), index
