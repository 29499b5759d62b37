"""A target checks at startup that its model is batch-invariant, and reports it if not."""

import pytest
import torch

from draftwire_engine import device
from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.options import EngineOptions
from draftwire_target.loading import TargetOptions, load_target
from draftwire_target.step import Step
from tests.support.graphs import Capture


def loaded(model, **options):
    return load_target(TargetOptions(model=model, engine=EngineOptions(**options)))


def spoil_attention(monkeypatch, is_spoiled):
    attend = CpuOps.attend

    def spoiled(ops, queries, batch, *rest, **named):
        out = attend(ops, queries, batch, *rest, **named)
        if is_spoiled(batch):
            ops.add(out, torch.tensor(0.01))
        return out

    monkeypatch.setattr(CpuOps, "attend", spoiled)
    monkeypatch.setattr(CpuOps, "run_layers", lambda ops, layers, *rest: layers(*rest))


@pytest.mark.parametrize("options", [{}, {"max_model_len": 1}, {"kv_cache_memory_bytes": 32 * 640}])
def test_it_passes_and_frees_its_pages(tiny, options):
    target = loaded(tiny, **options)
    load = target.worker.load()
    assert (target.info.exact, target.proof.failures) == (True, [])
    assert (load.free_kv_tokens, load.cached_kv_tokens) == (load.total_kv_tokens, 0)


@pytest.mark.parametrize(
    ("is_spoiled", "cause"),
    [
        (lambda batch: len(batch.row_counts) == 13, "13 plain rows"),
        (lambda batch: batch.ancestors.max() > 1, "trees of 4 rows"),
        (lambda batch: batch.longest_chunk > 1, "1 plain rows"),
    ],
)
def test_differing_logits_are_reported_to_clients(
    services, plain, tiny, monkeypatch, caplog, is_spoiled, cause
):
    spoil_attention(monkeypatch, is_spoiled)
    start = services.gateway(services.target(tiny)).generate([5], max_tokens=1).wait().start
    assert not start.exact
    assert start.numerics_id != plain.generate([5], max_tokens=1).wait().start.numerics_id
    assert "NOT EXACT" in caplog.text
    assert cause in caplog.text


@pytest.mark.parametrize("most_rows", [6, 300])
def test_every_graph_is_replayed(tiny, monkeypatch, most_rows):
    capture = Capture()
    monkeypatch.setattr(device, "graph_capture", lambda _: capture)
    target = loaded(tiny, max_cudagraph_capture_size=most_rows)
    graphs = {(step, shape.rows) for step, shape in target.worker.verifier.graphs.shapes()}
    assert {(Step.PLAIN, 1), (Step.VERIFY, most_rows)} <= graphs == set(capture.replayed)
    assert target.info.exact


def test_one_bad_graph_is_found(tiny, monkeypatch):
    monkeypatch.setattr(device, "graph_capture", lambda _: Capture())
    spoil_attention(monkeypatch, lambda batch: len(batch.positions) == 48)
    assert loaded(tiny).proof.failures[:2] == ["48 plain rows", "trees of 48 rows"]
