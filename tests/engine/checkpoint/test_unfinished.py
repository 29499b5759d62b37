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
    for rows, columns in ((32, 32), (2, 256), (1, 16)):
        blocks = random_matrix(shape)[::rows, ::columns] > 0
        mask = blocks.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        masks.append(mask[: shape[0], : shape[1]])
    for index, mask in enumerate(masks):
        assert not find_gap("weight", whole * mask), index
        assert not find_gap("weight", whole.where(mask, 0)), index


def test_channels_that_differ_by_expert_have_no_gap():
    experts = random_matrix((4, 20, 600))
    experts[1, :, 300:] = experts[3, :, :300] = 0
    assert not find_gap("experts.down_proj", experts)


@pytest.mark.parametrize(
    "name", ["mlp.experts.3.up_proj", "self_attn.o_proj", "linear_attn.out_proj", "mlp.down_proj"]
)
def test_a_dead_expert_or_a_new_layer_is_zero_but_the_end_of_a_file_is_not(name):
    name, zeros = f"model.layers.1.{name}.weight", torch.zeros(8, 8)
    assert not find_gap(name, zeros)
    assert find_gap(name, zeros, ends_file=True)
