"""A row's bits depend on its own adapter alone."""

import random
from dataclasses import replace

import pytest
import torch

from draftwire.errors import StartupError
from draftwire_engine.batch import NO_SLOT
from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.lora.adapter import random_adapter
from draftwire_engine.platform import device
from draftwire_target.checks.invariance import prove_invariance
from draftwire_target.checks.kernels import check_kernels
from draftwire_target.verify.step import Verifier
from tests.support.adapters import PROMPT, prompt_logits
from tests.support.checkpoints import random_llama, save
from tests.support.engines import load, segment
from tests.support.graphs import Capture
from tests.support.kernel_check import record_every_backend


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its MLP is deeper than the kernels gather at once, and no width is whole panels."""
    return save(random_llama(intermediate_size=531), tmp_path_factory.mktemp("base"), corpus=None)


def check_mixed_batches(base, **options):
    """Each sequence is compared with itself alone, in the only slot of an engine of its rank."""
    engine = load(base, enable_lora=True, max_loras=4, max_lora_rank=64, **options)
    adapters = [random_adapter(engine.lora.shapes, rank, rank) for rank in (1, 16, 37)]
    expected = {None: prompt_logits(load(base, **options), NO_SLOT)}
    for adapter in adapters:
        alone = load(base, enable_lora=True, max_lora_rank=adapter.rank, **options)
        alone.set_adapter(0, adapter)
        expected[adapter] = prompt_logits(alone, 0)
        assert not torch.equal(expected[adapter], expected[None])

    rng, verifier = random.Random(0), Verifier(engine)
    sequences = [rng.choice([None, *adapters]) for _ in range(20)]
    for start, end in [(0, 9), (9, 10), (10, 11), (11, 12)]:
        slots = dict(zip(adapters, rng.sample(range(4), 3), strict=True))
        for adapter, slot in slots.items():
            engine.set_adapter(slot, adapter)
        segments = [
            replace(segment(engine, i, start, PROMPT[start:end]), lora_slot=slots.get(x, NO_SLOT))
            for i, x in enumerate(sequences)
        ]
        for adapter, output in zip(sequences, verifier.verify(segments), strict=True):
            assert torch.equal(output.logits[0], expected[adapter][end - 1])


def test_adapters_and_the_base_share_a_batch(base, kernels):
    check_mixed_batches(base, kernels=kernels)


def test_they_share_a_graph_over_a_quantized_base(base, monkeypatch):
    capture = Capture()
    monkeypatch.setattr(device, "graph_capture", lambda _: capture)
    check_mixed_batches(base, quantization="int8", max_cudagraph_capture_size=32)
    assert len(capture.replayed) == 3


def test_an_emptied_slot_is_the_base(base):
    engine = load(base, enable_lora=True)
    engine.set_adapter(0, random_adapter(engine.lora.shapes, 4))
    engine.set_adapter(0, None)
    assert torch.equal(prompt_logits(engine, 0), prompt_logits(engine, NO_SLOT))
    with pytest.raises(StartupError, match="no slot 1"):
        engine.set_adapter(1, None)


def test_slots_count_in_the_memory_plan(base):
    with pytest.raises(StartupError, match="not enough memory"):
        load(base, enable_lora=True, max_loras=10**9)
    with pytest.raises(StartupError, match="--max-lora-rank from 1 to 512"):
        load(base, enable_lora=True, max_lora_rank=513)


@pytest.mark.parametrize("is_sound", [True, False])
def test_the_checks_at_start_cover_the_adapters(base, monkeypatch, is_sound):
    def without_last_row(self, x, weight, lora, slots, is_narrow=False):
        slots = slots.index_fill(0, torch.tensor(len(slots) - 1), NO_SLOT) if len(x) > 1 else slots
        return sound(self, x, weight, lora, slots, is_narrow)

    sound = CpuOps.lora_linear
    if not is_sound:
        monkeypatch.setattr(CpuOps, "lora_linear", without_last_row)
        monkeypatch.setattr(CpuOps, "run_layers", lambda _, layers, *rest: layers(*rest))
    record_every_backend(monkeypatch)
    engine = load(base, enable_lora=True, max_loras=2)
    engine.set_adapter(1, adapter := random_adapter(engine.lora.shapes, 2))
    failures = prove_invariance(engine, Verifier(engine), 64).failures
    assert engine.adapters == (None, adapter)
    if is_sound:
        assert not failures
        assert check_kernels(engine)
    else:
        assert {name.endswith("with an adapter") for name in failures} == {True}
        with pytest.raises(StartupError, match="lora_linear"):
            check_kernels(engine)
