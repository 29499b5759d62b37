"""What only a GPU can show."""

import random

import pytest
import torch

from draftwire_engine.device import CudaCapture, synchronize
from draftwire_target.step import Verifier
from tests.support.checkpoints import random_llama, save
from tests.support.engines import load, random_tree, run, segment, step_by_step
from tests.support.gpu import DEVICE, ON_GPU, TRITON

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU: make test-gpu")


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
