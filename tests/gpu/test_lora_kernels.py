"""The Triton kernels of LoRA, and new weights in the Triton layouts."""

import pytest
import torch

from draftwire_engine.config import Activation
from draftwire_engine.kernels.lora import Lora
from draftwire_engine.kernels.reference.lora import add_lora, add_lora_rows
from draftwire_target.checks.kernels.comparison import HOST, moved
from tests.support.checkpoints import random_llama, save, trained
from tests.support.engines import load, step_by_step
from tests.support.gpu import DEVICE, TRITON

INPUTS, COLUMNS = 200, (0, 150, 180)
RANKS = [(19, 3), (0, 16)]  # The second adapter leaves the first part alone.


def filled(ops, max_rank, slots):
    """Puts the same two adapters into `slots`."""
    lora = Lora.empty(max(slots) + 1, max_rank, INPUTS, COLUMNS, ops.new_pages)
    torch.manual_seed(1)
    for slot, ranks in zip(slots, RANKS, strict=True):
        for part, (rank, width) in enumerate(zip(ranks, (150, 30), strict=True)):
            lora.set(slot, part, torch.randn(INPUTS, rank), torch.randn(rank, width), 0.02)
    return lora


def test_a_row_depends_on_its_own_adapter_alone(ops, dtype):
    weight = (torch.randn(COLUMNS[-1], INPUTS) * 0.1).to(dtype)
    x, matrix = torch.randn(18, INPUTS).to(DEVICE, dtype), ops.pack([weight])
    lora, slots = filled(ops, 19, (0, 1)), torch.arange(18, device=DEVICE) % 3 - 1
    out, on_host = ops.lora_linear(x, matrix, lora, slots), x.cpu().float()
    expected = add_lora(on_host @ weight.float().T, on_host, moved(lora, HOST), slots.cpu())
    torch.testing.assert_close(out.cpu(), expected, atol=0.01, rtol=0)

    swapped = filled(ops, 40, (1, 0))
    assert torch.equal(ops.lora_linear(x[16:], matrix, swapped, 1 - slots[16:]), out[16:])
    narrow, is_base = ops.lora_linear(x, matrix, lora, slots, is_narrow=True), slots < 0
    assert torch.equal(narrow, out.to(dtype))
    assert torch.equal(narrow[is_base], ops.narrow_linear(x[is_base], matrix))
    fused = ops.gated_linear(x[is_base], matrix, Activation.SILU)
    assert torch.equal(ops.gated(out[is_base], Activation.SILU), fused)


def test_an_embedding_gains_the_very_bits_of_the_reference(ops):
    lora, ids = Lora.empty(3, 19, INPUTS, (0, 150), ops.new_pages), torch.tensor([0, 199, 7, 7])
    torch.manual_seed(1)
    for slot, rank in enumerate((19, 3)):
        lora.set(slot, 0, torch.randn(INPUTS, rank), torch.randn(rank, 150), 0.02)
    expected, slots = torch.randn(4, 150), torch.tensor([1, 0, -1, 2])
    out = expected.to(DEVICE, copy=True)
    ops.lora_embed(out, ids.to(DEVICE), lora, slots.to(DEVICE))
    add_lora_rows(expected, ids, moved(lora, HOST), slots)
    assert torch.equal(out.cpu(), expected)


@pytest.mark.usefixtures("two_splits")
def test_new_weights_are_copied_over_the_old(tmp_path, monkeypatch):
    model = random_llama(num_hidden_layers=1, hidden_size=64, num_attention_heads=2)
    base = save(model, tmp_path / "base", corpus=None)
    new, options = trained(base, tmp_path / "new"), TRITON | {"quantization": "int8"}
    engine, fresh = load(base, **options), load(new, **options)
    monkeypatch.setattr(engine, "probe", lambda _: [])  # The interpreter would take long over it.
    engine.replace_model(new)
    assert torch.equal(*(step_by_step(each, [5])[0] for each in (engine, fresh)))
