"""A model over several ranks, which use real gloo. They are threads here, since processes are slow
to start. test_rank_processes.py runs them as processes."""

import gc
import math
import random
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Pipe

import numpy
import pytest
import torch
from transformers import AutoModelForCausalLM

from draftwire.errors import DeviceLost, StartupError
from draftwire.sampling import LogitsAdjustment, SamplingOptions
from draftwire.tree import TokenTree, nodes_in
from draftwire.v1 import common_pb2
from draftwire_engine.checkpoint.hugging_face import HfCheckpoint
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.kernels.triton import launch
from draftwire_engine.options import EngineOptions
from draftwire_engine.parallel import collectives, lockstep
from draftwire_engine.platform import device
from draftwire_target import parallel
from draftwire_target.verify import constrained
from draftwire_target.verify.hidden_states import HiddenStateReader
from draftwire_target.verify.step import Verifier
from tests.support.checkpoints import FAMILIES, MOE_FAMILIES, random_family, random_llama, save
from tests.support.engines import F32_KERNELS, load, random_tree, segment
from tests.support.gpu import TRITON
from tests.support.graphs import Capture
from tests.support.services import eventually

pytestmark = pytest.mark.slow

PROMPT = list(range(5, 330, 8))  # Some of every rank's part of the vocabulary.


class Aborted(BaseException):
    """Raised where a real replica would exit."""


class RankThreads:
    def __init__(self, size):
        self.channels = []
        for rank in range(1, size):
            ours, theirs = Pipe()
            self.channels.append(ours)
            name = f"rank {rank}"
            threading.Thread(target=self._follow, args=[theirs], name=name, daemon=True).start()

    def _follow(self, channel):
        with channel, suppress(EOFError, ConnectionError, DeviceLost, ZeroDivisionError):
            parallel.follow(channel)

    def watch(self):
        pass

    def cause_of_loss(self):
        return None

    def abort(self, reason):
        raise Aborted(reason)

    def close(self):
        for channel in self.channels:
            channel.close()


@pytest.fixture
def spread(monkeypatch):
    """Returns rank 0's engine and verifier."""
    started, threads = [], torch.get_num_threads()

    def start(module, size, environment):
        started.append(RankThreads(size))
        return started[-1]

    def spread(folder, size, **options):
        options = EngineOptions(**{"kernels": F32_KERNELS, "max_model_len": 128} | options)
        with parallel.leading_engine(open_checkpoint(folder), options, size) as engine:
            return engine, Verifier(engine)

    monkeypatch.setattr(parallel, "RankProcesses", start)
    yield spread
    for each in started:
        each.close()
    torch.set_num_threads(threads)


def verify(target, *arguments, **options):
    engine, verifier = target
    return verifier.verify([segment(engine, *arguments, **options)])[0]


def assert_agrees_with_transformers(target, folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT])).logits[0]
    chain = TokenTree.chain(PROMPT[1:], [1] * len(PROMPT[1:]))
    assert (verify(target, 0, 0, PROMPT[:1], chain).logits - expected).abs().max() < 0.05


def assert_a_tree_in_a_batch_equals_plain_steps(target, nodes=6):
    (engine, verifier), tree = target, random_tree(random.Random(0), nodes, 330)
    bystander = segment(engine, "bystander", 0, PROMPT[::-1], tree=None)
    _, together = verifier.verify([bystander, segment(engine, "tree", 0, PROMPT, tree)])
    logits = together.logits.clone()
    verify(target, "plain", 0, PROMPT[:-1], tree=None)
    for row, mask in zip(logits, tree.ancestor_masks(), strict=True):
        path = [PROMPT[-1], *(tree.token_ids[node - 1] for node in nodes_in(mask)[1:])]
        for position, token in enumerate(path, start=len(PROMPT) - 1):
            [expected] = verify(target, "plain", position, [token]).logits
        assert torch.equal(row, expected)


@pytest.mark.parametrize("family", [*FAMILIES, *MOE_FAMILIES, "glm-5"])
def test_every_family_agrees_with_transformers_and_is_batch_invariant(spread, tmp_path, family):
    folder = save(random_family(family), tmp_path, corpus=None)
    target = spread(folder, 2)
    assert_agrees_with_transformers(target, folder)
    assert_a_tree_in_a_batch_equals_plain_steps(target, nodes=3)


def test_a_norm_across_heads_counts_a_replicated_head_once(spread, tmp_path):
    model = random_family("minimax-m2", num_attention_heads=8, num_local_experts=7)
    target = spread(folder := save(model, tmp_path, corpus=None), 4)
    assert_agrees_with_transformers(target, folder)
    assert_a_tree_in_a_batch_equals_plain_steps(target, nodes=3)


@pytest.mark.parametrize(
    ("size", "config"),
    [
        (3, {"num_key_value_heads": 3, "tie_word_embeddings": True}),
        (4, {"num_attention_heads": 8}),  # Two ranks for each KV head, and an uneven vocabulary.
    ],
)
def test_three_and_four_ranks_do_too_with_either_all_reduce(
    spread, tmp_path, monkeypatch, size, config
):
    monkeypatch.setattr(collectives, "_LARGE_SUM", 10 * 72)  # A prompt is large, and a step is not.
    folder = save(random_llama(**config), tmp_path, corpus=None)
    target = spread(folder, size)
    assert_agrees_with_transformers(target, folder)
    assert_a_tree_in_a_batch_equals_plain_steps(target)


def test_the_triton_kernels_take_a_shard(spread, tmp_path, monkeypatch):
    lock, real_launch = threading.Lock(), launch.launch

    def one_at_a_time(*arguments, **settings):
        with lock:  # The interpreter's state is global.
            real_launch(*arguments, **settings)

    monkeypatch.setattr(launch, "launch", one_at_a_time)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
    folder = save(random_llama(**sizes), tmp_path, corpus=None)
    ours = verify(spread(folder, 2, **TRITON), 0, 0, PROMPT[::9]).logits
    whole = load(folder, kernels=F32_KERNELS)
    assert (ours - verify((whole, Verifier(whole)), 0, 0, PROMPT[::9]).logits).abs().max() < 0.05


def test_each_rank_reads_only_its_share(spread, tiny, monkeypatch):
    read, tensor = {}, HfCheckpoint.tensor

    def counting(checkpoint, *arguments):
        result = tensor(checkpoint, *arguments)
        read[checkpoint] = read.get(checkpoint, 0) + result.numel() * (result.ndim == 2)
        return result

    monkeypatch.setattr(HfCheckpoint, "tensor", counting)
    alone, _ = spread(tiny, 1)
    halved, _ = spread(tiny, 2)
    whole, *shares = read.values()
    assert shares == [whole / 2] * 2
    assert 2 * halved.cache.layers[0].keys.shape[1] == alone.cache.layers[0].keys.shape[1]


def test_the_numerics_id_tells_the_size_and_every_ranks_weights(spread, tiny, tmp_path):
    model = random_llama()
    model.lm_head.weight[-1] += 1  # Which rank 0 never reads.
    cases = [(tiny, 1), (tiny, 2), (save(model, tmp_path, corpus=None), 2), (tiny, 2)]
    *different, again = (spread(*case)[0].numerics_id for case in cases)
    assert len(set(different)) == 3
    assert again == different[1]


@pytest.mark.parametrize("is_constrained", [False, True])
def test_every_rank_keeps_the_accepted_path(spread, tiny, is_constrained):
    engine, verifier = target = spread(tiny, 2)
    [first] = verify(target, "plain", 0, PROMPT).token_ids
    [second] = verify(target, "plain", len(PROMPT), [first]).token_ids
    expected = verify(target, "plain", len(PROMPT) + 1, [second]).logits

    tree = segment(engine, "tree", 0, PROMPT, TokenTree((first + 1, first), (0, 0), (1, 1)))
    if is_constrained:
        adjusted = replace(tree, sampling=SamplingOptions(adjustment=LogitsAdjustment()))
        undecided = verifier.verify([constrained.undecided(adjusted)])
        [output] = constrained.decide(
            engine, [constrained.ConstrainedItem(adjusted, PROMPT, [])], undecided
        )
    else:
        [output] = verifier.verify([tree])
    assert (output.path, output.token_ids) == ([2], [first, second])
    assert torch.equal(verify(target, "tree", len(PROMPT) + 1, [second]).logits, expected)


def test_every_rank_copies_a_cached_page(spread, tiny):
    engine, _ = target = spread(tiny, 2)
    expected = verify(target, 0, 0, PROMPT).logits
    engine.pool.commit(0, PROMPT)
    assert engine.pool.restore(1, PROMPT[:20]) == 20
    assert torch.equal(verify(target, 1, 20, PROMPT[20:]).logits, expected)


@pytest.mark.parametrize("family", ["qwen2", "gemma4-large"])  # The second has a lone KV head.
def test_auxiliary_hidden_states_are_gathered_on_graphs_too(spread, tmp_path, monkeypatch, family):
    monkeypatch.setattr(device, "graph_capture", lambda _: Capture())
    folder, aux_hidden_states = save(random_family(family), tmp_path, corpus=None), []
    for size in (1, 2):
        engine, verifier = spread(folder, size, max_cudagraph_capture_size=4)
        spec = common_pb2.AuxSpec(state_layers=[1, 2], kv_layers=[0, 1])
        reader, message = HiddenStateReader(engine, verifier, spec), common_pb2.AuxHiddenStates()
        prompt = segment(engine, 0, 0, PROMPT[::14])
        [output] = verifier.verify([prompt])
        reader.write([(prompt, output, message)])
        assert output.on_graph
        aux_hidden_states.append(torch.frombuffer(bytearray(message.rows), dtype=torch.bfloat16))
    torch.testing.assert_close(*aux_hidden_states, rtol=0.02, atol=0.01)


def test_a_graph_that_cannot_be_captured_stops_the_start(spread, tiny, monkeypatch):
    capture = Capture()
    capture.failure = lambda kind, rows: torch.OutOfMemoryError("CUDA out of memory")
    monkeypatch.setattr(device, "graph_capture", lambda _: capture)
    with pytest.raises(StartupError, match=r"could not capture .* out of memory.*--enforce-eager"):
        spread(tiny, 2)


def test_a_replay_has_a_deadline_until_the_device_has_finished(spread, tiny, monkeypatch):
    monkeypatch.setattr(device, "graph_capture", lambda _: Capture())
    target, left = spread(tiny, 2, max_cudagraph_capture_size=2), []
    followers = target[0].ranks._followers
    monkeypatch.setattr(
        lockstep, "synchronize", lambda _: left.append(followers.replay_deadline - time.monotonic())
    )
    assert verify(target, 0, 0, PROMPT[:1]).on_graph
    assert left == [pytest.approx(120, abs=10)]
    assert followers.replay_deadline == math.inf


def test_graphs_are_freed_before_the_process_group(spread, tiny, monkeypatch):
    freed, open_backend = [], collectives._open_backend

    def tracked(thing, name):
        if threading.current_thread().name != "rank 1":
            weakref.finalize(thing, freed.append, name)
        return thing

    def capture(step):
        # The collector ignores arrays, so this one's finalizer runs only when it is really freed.
        outputs, graph = step(), tracked(numpy.empty(0), "graph")
        return lambda graph=graph: outputs  # Like a CUDA graph, it does not hold `step`.

    monkeypatch.setattr(device, "graph_capture", lambda _: capture)
    monkeypatch.setattr(collectives, "_open_backend", lambda *a: tracked(open_backend(*a), "group"))
    spread(tiny, 2, max_cudagraph_capture_size=2)

    def is_group_freed():
        gc.collect()  # It does nothing while another thread collects.
        return "group" in freed

    eventually(is_group_freed)
    assert freed[-1] == "group"
    assert set(freed[:-1]) == {"graph"}


def fail_on(patch, *threads):
    forward = Engine.forward

    def failing(engine, *arguments):
        outputs = forward(engine, *arguments)
        return 1 / 0 if threading.current_thread().name in threads else outputs

    patch.setattr(Engine, "forward", failing)


def test_a_step_that_fails_on_every_rank_is_only_an_error(spread, tiny, monkeypatch):
    target = spread(tiny, 2)
    expected = verify(target, 0, 0, PROMPT).logits
    with monkeypatch.context() as patch:
        fail_on(patch, threading.current_thread().name, "rank 1")
        with pytest.raises(ZeroDivisionError):
            verify(target, 0, 0, PROMPT)
    assert torch.equal(verify(target, 0, 0, PROMPT).logits, expected)


def test_a_step_that_fails_on_rank_0_alone_ends_the_replica(spread, tiny, monkeypatch):
    target = spread(tiny, 2)
    fail_on(monkeypatch, threading.current_thread().name)
    with pytest.raises(Aborted, match="rank 0 failed: ZeroDivisionError"):
        verify(target, 0, 0, PROMPT)


def test_another_rank_that_fails_alone_ends(spread, tiny, monkeypatch):
    monkeypatch.setattr(lockstep, "_AGREEMENT_SECONDS", 0.1)
    others = set(threading.enumerate())
    target = spread(tiny, 2)
    [rank] = (each for each in set(threading.enumerate()) - others if each.name == "rank 1")
    fail_on(monkeypatch, "rank 1")
    verify(target, 0, 0, PROMPT)
    rank.join(20)
    assert not rank.is_alive()


def test_a_size_that_does_not_divide_the_heads_is_refused(spread, tiny):
    with pytest.raises(StartupError, match=r"size 3 does not fit 6 query .* 2 KV .* do: 1, 2, 6$"):
        spread(tiny, 3)


def test_too_few_gpus_are_refused(spread, tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(StartupError, match="no cuda:2 for rank 1: torch sees 2 GPUs"):
        spread(tiny, 2, device="cuda:1")
