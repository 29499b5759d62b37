"""The steps that get captured, traced once on the CPU and replayed on other batches."""

import random
from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.testing import assert_close

from draftwire.hidden_states import row_bytes
from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire.v1.common_pb2 import AuxSpec
from draftwire_draft.heads import head_kind
from draftwire_draft.heads.loading import load_head
from draftwire_draft.heads.passes import HeadPasses
from draftwire_draft.passes import ModelPasses
from draftwire_draft.trees.best_first import BestFirst, read_trees
from draftwire_engine.batch import Segment
from draftwire_engine.batch_buffer import BatchBuffer, BatchShape, build_batch
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.options import EngineOptions
from draftwire_target.verify.step import Step, run_step
from tests.gpu.tracing import HostRead, capture
from tests.support.checkpoints import random_family, random_llama, save
from tests.support.engines import CPU, GREEDY, load, run, segment
from tests.support.gpu import ON_GPU, TRITON
from tests.support.heads import FIXTURES, TARGET, edited, gemma_with_assistant
from tests.support.kernel_cases import ragged_segments

pytestmark = [
    pytest.mark.skipif(ON_GPU, reason="on a GPU the capture itself is tested"),
    pytest.mark.usefixtures("two_splits"),
]

MICRO = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "head_dim": 16}
MICRO |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
MICRO_MAMBA = {"num_hidden_layers": 3, "hybrid_override_pattern": "M-*", "n_groups": 1}
MICRO_MAMBA |= {"mamba_num_heads": 1, "mamba_head_dim": 32}
MICRO_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
MICRO_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
MICRO_SPARSE = {"num_key_value_heads": 2, "indexer_types": ["full"], "index_topk": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(random_llama(**MICRO), tmp_path_factory.mktemp("micro"), corpus=None)


@pytest.fixture
def engine(model):
    engine = load(model, **TRITON)
    torch.manual_seed(0)
    engine.cache.stacks[0].keys.normal_()
    engine.cache.stacks[0].values.normal_()
    return engine


def stored(engine):
    return [each for stack in engine.cache.stacks for each in stack.tensors]


def captured(engine, shape, step):
    """Captures on padding alone, as a service does."""
    buffer, before = BatchBuffer(shape, CPU), deepcopy(stored(engine))
    buffer.fill([])
    replay = capture(lambda: step(buffer.batch))
    assert all(map(torch.equal, stored(engine), before))
    return buffer, replay


def eager_and_replayed(engine, step, buffer, replay, segments):
    """Also checks that both leave the same cache, so padding has touched none of it."""
    before = deepcopy(stored(engine))
    eager = step(build_batch(segments, CPU))
    after = deepcopy(stored(engine))
    for each, old in zip(stored(engine), before, strict=True):
        each.copy_(old)
    buffer.fill(segments)
    replayed = replay()
    assert all(map(torch.equal, stored(engine), after))
    return eager, replayed


@pytest.mark.parametrize(
    ("kind", "batches"),
    [
        (Step.VERIFY, [[(130, 1, 6), (0, 2, None), (62, 1, 2)], [(3, 1, 11)], [(31, 3, 0)]]),
        (Step.PLAIN, [[(0, 1, 0), (64, 1, 0), (200, 1, 0)], [(33, 1, 0)]]),
    ],
)
def test_the_targets_step(engine, kind, batches):
    def step(batch):
        return run_step(engine, kind, batch, aux_layers=(0, 1))

    rng, options = random.Random(0), [GREEDY, SamplingOptions(0.8, 9, 0.9, seed=2**63 + 1)]
    buffer, replay = captured(engine, BatchShape(12, 3, 12, 16), step)
    for shapes, forced_depth in zip(batches, [-1, 2, -1], strict=False):
        segments = [
            replace(each, sampling=options[index % 2 - 1], forced_depth=forced_depth)
            for index, each in enumerate(ragged_segments(rng, shapes, vocab_size=32))
        ]
        eager, replayed = eager_and_replayed(engine, step, buffer, replay, segments)
        count, outputs = len(segments), len(eager[0])
        assert torch.equal(replayed[0][:outputs], eager[0])
        assert torch.equal(replayed[1][:count], eager[1][:count])
        assert torch.equal(
            replayed.aux_hidden_states[: len(eager.aux_hidden_states)], eager.aux_hidden_states
        )
        assert torch.equal(replayed[1][3 : 3 + outputs], eager[1][count : count + outputs])


@pytest.mark.parametrize(
    ("family", "sizes", "quantization"),
    [
        ("gpt-oss", {"num_local_experts": 3}, "int4"),
        ("qwen3.5", MICRO_HYBRID, None),
        ("nemotron-h", MICRO_MAMBA, None),
        ("glm-5", MICRO_SPARSE, "int8"),
    ],
    ids=["experts and a window", "hybrid", "mamba", "latent and sparse"],
)
def test_the_other_layers_replay_and_agree_with_the_reference_ops(
    tmp_path, family, sizes, quantization
):
    folder = save(random_family(family, **MICRO | sizes), tmp_path, corpus=None)
    options = TRITON | {"quantization": quantization, "max_num_batched_tokens": 32}
    engine, theirs = (load(folder, **options | {"kernels": k}) for k in ("triton", "reference"))
    has_windows = family != "glm-5"
    assert engine.cache.has_window_group == has_windows
    step = partial(run_step, engine, Step.VERIFY)
    buffer, replay = captured(engine, BatchShape(4, 2, 4, 4, has_windows), step)
    guesses = TokenTree(tuple(range(32)), (0,) * 32, (0.5,) * 32)
    logits = run(theirs, segment(theirs, 0, 0, [5], guesses))
    # The second node is accepted, so its entry moves.
    best, worst = int(logits[0].argmax()), int(logits[0].argmin())
    segments = [segment(engine, 0, 0, [5], TokenTree((worst, best), (0, 0), (0.5, 0.5)))]
    eager, replayed = eager_and_replayed(engine, step, buffer, replay, segments)
    assert torch.equal(replayed.logits[:3], eager.logits)
    assert replayed.decisions[0] == 0b101
    assert_close(eager.logits, logits[[0, 1 + worst, 1 + best]], atol=0.03, rtol=0)

    # One eager row is not sorted by expert, and a replayed one is.
    segments = [segment(engine, 0, 2, [9])]
    eager, replayed = eager_and_replayed(engine, step, buffer, replay, segments)
    assert torch.equal(replayed.logits[:1], eager.logits)
    expected = run(theirs, segment(theirs, 1, 0, [5, best, 9]))
    assert_close(eager.logits, expected, atol=0.03, rtol=0)


def test_the_drafts_growth(engine):
    def step(batch):
        return BestFirst(nodes=6, passes=3, width=2).run(ModelPasses(engine, batch))

    buffer, replay = captured(engine, BatchShape(6, 2, 2, 16), step)
    for seed, shapes in enumerate([[(58, 3, 0), (5, 1, 0)], [(70, 2, 0)]]):
        segments = [
            replace(each, pages=[*each.pages, 50 + index], sampling=SamplingOptions(1, seed=seed))
            for index, each in enumerate(ragged_segments(random.Random(seed), shapes))
        ]
        eager, replayed = eager_and_replayed(engine, step, buffer, replay, segments)
        assert read_trees(replayed[: len(segments)]) == read_trees(eager)


@pytest.mark.parametrize(
    "name", ["eagle3-speculators-qwen3", "dspark-speculators-gated", "dflash2-zlab", "assistant"]
)
def test_a_heads_growth_which_also_equals_that_on_the_reference_ops(name, tmp_path):
    target, head = (
        gemma_with_assistant(tmp_path, clustered=True)[:2]
        if name == "assistant"
        else (TARGET, str(FIXTURES / name))
    )
    if name == "dflash2-zlab":  # One layer, since the interpreter is slow.
        second = [key for key in load_file(f"{head}/model.safetensors") if "layers.1." in key]
        head = edited(name, tmp_path, dict.fromkeys(second), num_hidden_layers=1, layer_types=None)
    checkpoints, options = (open_checkpoint(head), open_checkpoint(target)), EngineOptions(**TRITON)
    kind = head_kind(checkpoints[0], options)
    (loaded, ours), (_, theirs) = (
        load_head(checkpoints[0], kind, checkpoints[1], each)
        for each in (options, EngineOptions(kernels="reference", max_model_len=64))
    )
    spec = AuxSpec(state_layers=loaded.state_layers, kv_layers=loaded.kv_layers)
    torch.manual_seed(0)
    aux_hidden_states = torch.randn(4, row_bytes(spec, loaded.target.config.shape()) // 2)

    def step(runtime, batch):
        return BestFirst.chain(2).run(
            HeadPasses(runtime, batch, aux_hidden_states[: len(batch.token_ids)])
        )

    buffer, replay = captured(ours, BatchShape(4, 2, 2, 4), partial(step, ours))
    segments = [Segment([1], 0, [3, 4, 5], TokenTree(), GREEDY, shift=1)]
    buffer.fill(segments)
    [tree], [expected] = (
        read_trees(replay()[:1]),
        read_trees(step(theirs, build_batch(segments, CPU))),
    )
    assert tree.token_ids == expected.token_ids
    assert tree.probs == pytest.approx(expected.probs, rel=0.03)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.tolist(),
        lambda x: bool(x[0]),
        lambda x: x[0].item(),
        Tensor.nonzero,
        lambda x: x[x > 0],
    ],
)
def test_a_host_read_would_fail_these_tests(read):
    x = torch.ones(3)
    with pytest.raises(HostRead):
        capture(lambda: read(x))
