"""Every family's step on the meta device, whose tensors, like a GPU's, are not the host's."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from draftwire_engine.batch_buffer import BatchBuffer, BatchShape
from draftwire_engine.kernels.triton import launch, tiles
from draftwire_engine.platform import device
from draftwire_target.verify.step import Step, run_step
from tests.gpu.tracing import NoCopies, NoWaits
from tests.support.checkpoints import FAMILIES, MOE_FAMILIES, random_family, save
from tests.support.engines import load
from tests.support.gpu import ON_GPU, TRITON

META = torch.device("meta")


@pytest.mark.skipif(ON_GPU, reason="on a GPU the capture itself is tested")
@pytest.mark.parametrize("family", [*FAMILIES, *MOE_FAMILIES, "glm-5"])
def test_a_step_keeps_to_the_device(tmp_path, monkeypatch, family):
    places = set()

    def record(kernel, _grid, *arguments, **_):
        tensors = (each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor))
        places.update((kernel.__name__, each.device) for each in tensors)

    monkeypatch.setattr(launch, "launch", record)
    monkeypatch.setattr(device, "claim_device", lambda _: META)
    monkeypatch.setattr(tiles, "is_batch_invariant", lambda *_: True)
    monkeypatch.setattr(tiles.TunedMatmul, "tile", lambda *_: tiles.FIRST)
    folder = save(random_family(family), tmp_path, corpus=None)
    engine = load(folder, **TRITON | {"kv_cache_memory_bytes": 1 << 24}, max_num_batched_tokens=32)
    buffer = BatchBuffer(BatchShape(8, 2, 8, 4, engine.cache.has_window_group), META)
    with NoCopies(), NoWaits():
        run_step(engine, Step.VERIFY, buffer.batch)
    assert ("_keep_paths", META) in places
    assert not [kernel for kernel, place in places if place != META]
