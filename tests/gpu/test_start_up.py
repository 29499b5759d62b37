"""A whole start-up on meta tensors. Triton's own specializer says which launches would compile."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from draftwire.hidden_states import row_bytes
from draftwire.sampling import LogitsAdjustment, SamplingOptions
from draftwire.tree import Draw, TokenTree
from draftwire.v1 import common_pb2, draft_pb2, target_pb2
from draftwire_draft.drafters import load_drafter, paged
from draftwire_draft.trees import best_first, sampled
from draftwire_draft.worker import DraftWorker
from draftwire_engine.kernels.triton import launch, tiles
from draftwire_engine.options import EngineOptions
from draftwire_engine.platform import device
from draftwire_target.checks import invariance
from draftwire_target.checks import kernels as kernel_check
from draftwire_target.checks.kernels import comparison
from draftwire_target.startup import loading
from draftwire_target.verify import step
from tests.support.checkpoints import random_family, random_llama, save
from tests.support.engines import random_tree
from tests.support.gpu import ON_GPU
from tests.support.heads import FIXTURES, TARGET, gemma_with_assistant
from tests.support.mtp import with_mtp

pytestmark = pytest.mark.skipif(ON_GPU, reason="it stands in for a GPU")

META = torch.device("meta")
MODELS = {
    "wide enough to split a matmul": lambda: random_llama(hidden_size=1020, num_hidden_layers=1),
    "experts and a window": lambda: random_family("gpt-oss"),
    "hybrid": lambda: random_family("qwen3.5-moe"),
    "latent and sparse": lambda: random_family("glm-5"),
}
# Each gives a draft and its target.
DRAFTS = {
    "model": lambda folder: (save(random_llama(num_hidden_layers=1), folder), None),
    "mtp": lambda folder: ("mtp", with_mtp("glm-5", folder, index_share_for_mtp_iteration=True)),
    "assistant": lambda folder: gemma_with_assistant(folder, clustered=True)[1::-1],
} | {
    head: lambda _, head=head: (str(FIXTURES / head), TARGET)
    for head in (
        "eagle3-speculators",
        "dflash2-zlab",
        "dspark-speculators-gated",
    )
}
OPTIONS = EngineOptions(
    kernels="triton",
    dtype="float16",
    kv_cache_memory_bytes=1 << 27,
    max_model_len=512,
    max_cudagraph_capture_size=4,
)


class HostReads(TorchFunctionMode):
    """The host finds zeros in a meta tensor, and finds that any two are equal."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            name = func.__name__
            if name in ("equal", "__bool__"):
                return True
            to_host = name == "to" and torch.device("cpu") in args[1:2]
            if to_host or name in ("cpu", "tolist", "min", "max"):
                args = torch.zeros(args[0].shape, dtype=args[0].dtype), *args[1:]
        return func(*args, **kwargs or {})


@cache
def binder(kernel):
    jit = JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(jit.signature, jit.params, backend)


@pytest.fixture
def compilations(monkeypatch):
    keys = set()

    def record(kernel, _grid, *arguments, **settings):
        tensors = (each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor))
        assert all(each.is_meta for each in tensors), f"{kernel.__name__} is given host memory"
        _, specialization, options = binder(kernel)(*arguments, **settings)
        keys.add(f"{kernel.__name__} {specialization} {options}")

    def capture(run):
        outputs = run()
        return lambda: outputs

    monkeypatch.setattr(launch, "launch", record)
    monkeypatch.setattr(device, "claim_device", lambda _: META)
    monkeypatch.setattr(device, "graph_capture", lambda _: capture)
    monkeypatch.setattr(tiles, "is_batch_invariant", lambda *_: True)
    monkeypatch.setitem(invariance._PROMPT_TOKENS, "meta", invariance._PROMPT_TOKENS["cuda"])
    monkeypatch.setattr(loading, "check_kernels", kernel_check.check_kernels)
    monkeypatch.setattr(comparison, "_refuse", lambda *_: None)
    # A tree's path has its root.
    monkeypatch.setattr(step, "read_path", lambda _segment, _path, picks: ([], [*picks[:1]]))
    with HostReads():
        yield keys


def item(number, tokens, tree=None, sampling=None, **options):
    update = {"sequence_id": number, "token_ids": [number % 300] * tokens}
    update["sampling"] = (sampling or SamplingOptions()).to_proto()
    tree = None if tree is None else tree.to_proto()
    return target_pb2.VerifyItem(update=update, tree=tree, **options)


def traffic():
    """Batches on graphs and off them, of sizes that do and do not divide by 16."""
    rng, plain = random.Random(0), TokenTree()
    noisy = SamplingOptions(0.7, top_k=5, top_p=0.9)
    drawn = TokenTree((1, 2), (0, 0), (0.5, 0.5), (Draw(0, (1, 2, 3), (0, 0, 0)),))
    yield from ([item(0, tokens, plain)] for tokens in (1, 2, 16, 31, 64, 200, 512))
    yield [item(0, 100)]
    yield from ([item(i, 1, plain) for i in range(count)] for count in (3, 16, 33))
    yield [item(i, 1 + 40 * (i == 2), random_tree(rng, 5 + 9 * i, 300)) for i in range(3)]
    yield [item(0, 1, random_tree(rng, 3, 300), noisy, top_logits=4, logprobs=2)]
    yield [item(0, 21, plain, logprobs=1, scored_token_ids=[1] * 20), item(1, 1, plain, logprobs=0)]
    yield [item(i, 1, drawn, noisy) for i in range(3)]
    yield [item(i, 3, plain, SamplingOptions(adjustment=LogitsAdjustment())) for i in range(2)]


@pytest.mark.parametrize(
    ("model", "enable_lora"), [*((x, False) for x in MODELS), ("hybrid", True)]
)
def test_no_request_waits_for_a_compilation(tmp_path, compilations, model, enable_lora):
    folder = save(MODELS[model](), tmp_path, corpus=None)
    options = replace(OPTIONS, enable_lora=enable_lora, max_loras=3)
    loaded = loading.load_target(loading.TargetOptions(model=folder, engine=options))
    assert any(each.startswith("_shrink") for each in compilations) == enable_lora
    assert loaded.checked_ops
    assert loaded.worker.verifier.graphs.captured
    at_start, tuned = set(compilations), len(loaded.worker.engine.ops._matmul._chosen)
    for stream, items in enumerate(traffic()):
        [response] = loaded.worker.run([(stream, target_pb2.VerifyRequest(items=items))])
        assert {each.outcome.status for each in response.results} == {common_pb2.ITEM_STATUS_OK}
        assert sorted(compilations - at_start) == []
        loaded.worker.sequences.release_stream(stream)
    assert len(loaded.worker.engine.ops._matmul._chosen) == tuned


def draft_traffic():
    """Each item is a prompt's length, a budget, sampling options, and the item's other fields."""
    greedy, noisy = SamplingOptions(), SamplingOptions(0.7, top_k=5, top_p=0.9)
    yield from ([(tokens, 0, greedy, {})] for tokens in (2, 17, 100))
    yield from ([(tokens, 2, greedy, {})] for tokens in (2, 17, 200))
    yield from ([(3, nodes, noisy, {})] for nodes in (1, 7, 62))
    yield from ([(2, 4, greedy, {})] * count for count in (3, 16, 40))
    yield [(2, 3, greedy, {"chain": True}), (70, 0, greedy, {})]
    yield [(2, 7, SamplingOptions(adjustment=LogitsAdjustment()), {})] * 2
    yield from ([(2, 4, noisy, {"draw": True})] * count for count in (1, 3))


@pytest.mark.parametrize("draft", DRAFTS)
def test_no_draft_waits_for_a_compilation(tmp_path, monkeypatch, compilations, draft):
    # The zeros that the host finds are no tree.
    for module in (paged, best_first):
        monkeypatch.setattr(module, "read_trees", lambda grown: [TokenTree()] * len(grown))
    monkeypatch.setattr(sampled, "_tree", lambda *_: TokenTree())
    name, target = DRAFTS[draft](tmp_path)
    drafter = load_drafter(name, replace(OPTIONS, max_model_len=256), target_model=target)
    worker, matmul = DraftWorker(drafter), drafter._runtime.ops._matmul
    info, at_start, tuned = worker.describe(), set(compilations), set(matmul._chosen)
    assert any(each.captured for each in info.graphs)
    state_bytes = row_bytes(info.aux_spec, info.target_shape) if info.HasField("aux_spec") else 0
    for stream, items in enumerate(draft_traffic()):
        request = draft_pb2.ProposeRequest()
        for number, (tokens, nodes, sampling, fields) in enumerate(items):
            update = {"sequence_id": number, "token_ids": [stream] * tokens}
            request.items.add(
                update=update | {"sampling": sampling.to_proto()},
                aux_hidden_states={"rows": bytes(state_bytes * (tokens - 1))},
                node_budget=nodes,
                vocab_size=90,  # A target may have fewer tokens than its draft.
                **fields,
            )
        [response] = worker.run([(stream, request)])
        assert {each.status for each in response.outcomes} == {common_pb2.ITEM_STATUS_OK}
        worker.sequences.release_stream(stream)
    assert sorted(compilations - at_start) == []
    assert set(matmul._chosen) - tuned == set()
