"""A target checks at startup that its model is batch-invariant, and refuses to serve if not."""

import pytest
import torch

from draftwire.errors import StartupError
from draftwire.v1 import target_pb2
from draftwire_engine.kernels.cpu.ops import CpuOps
from draftwire_engine.options import EngineOptions
from draftwire_engine.platform import device
from draftwire_target.startup.loading import TargetOptions, load_target
from draftwire_target.verify.step import Step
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
    assert (target.info.exact, target.invariance.failures) == (True, [])
    assert (load.free_kv_tokens, load.cached_kv_tokens) == (load.total_kv_tokens, 0)


@pytest.mark.parametrize(
    ("is_spoiled", "cause"),
    [
        (lambda batch: len(batch.row_counts) == 13, "13 plain rows"),
        (lambda batch: batch.ancestors.max() > 1, "trees of 4 rows"),
        (lambda batch: batch.longest_chunk > 1, "1 plain rows"),
    ],
)
def test_differing_logits_stop_the_start_unless_no_exact_is_passed(
    services, plain, tiny, monkeypatch, caplog, is_spoiled, cause
):
    spoil_attention(monkeypatch, is_spoiled)
    with pytest.raises(StartupError, match=f"{cause}.*--no-exact"):
        loaded(tiny)
    client = services.gateway(services.target(tiny, exact=False))
    start = client.generate([5], max_tokens=1).wait().start
    assert not start.exact
    assert start.numerics_id != plain.generate([5], max_tokens=1).wait().start.numerics_id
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
    assert loaded(tiny, exact=False).invariance.failures[:2] == [
        "48 plain rows",
        "trees of 48 rows",
    ]


def test_a_matmul_that_fails_its_own_check_stops_the_start(tiny, monkeypatch):
    monkeypatch.setattr(CpuOps, "tune", lambda ops: setattr(ops, "exact", False))
    with pytest.raises(StartupError, match=r"not batch-invariant.*--no-exact"):
        loaded(tiny)
    assert not loaded(tiny, exact=False).info.exact
    assert not loaded(tiny, kernels="reference").info.exact


def ask_for_states(worker):
    """The first such request makes the worker capture its graphs again."""
    update = {"token_ids": [5], "sampling": {"top_p": 1}}
    item = {"update": update, "tree": {}, "return_aux_hidden_states": True, "logprobs": 0}
    request = target_pb2.VerifyRequest(items=[item], aux_spec={"state_layers": [1]})
    return worker.run([(0, request)])[0].results[0]


def test_recaptured_graphs_serve_only_once_they_are_checked(tiny, monkeypatch):
    monkeypatch.setattr(device, "graph_capture", lambda _: Capture())
    sound, crowded, spoiled = (loaded(tiny, max_cudagraph_capture_size=6).worker for _ in range(3))
    expected = ask_for_states(sound)
    assert expected.can_run_cuda_graph

    assert crowded.engine.pool.reserve("other", crowded.load().free_kv_tokens - 32)
    assert not ask_for_states(crowded).can_run_cuda_graph
    crowded.engine.pool.release("other")
    assert ask_for_states(crowded).can_run_cuda_graph

    spoil_attention(monkeypatch, lambda batch: len(batch.positions) == 6)
    result = ask_for_states(spoiled)
    assert (result.can_run_cuda_graph, result.logprobs) == (False, expected.logprobs)
    assert not any(shape.captured for shape in spoiled.verifier.graph_status().verify)
