"""Each Triton kernel against its torch reference, and against itself in other batches."""

import random
from dataclasses import replace

import pytest
import torch
import triton.language as tl
from torch.testing import assert_close

from draftwire.sampling import SamplingOptions
from draftwire.tree import nodes_in
from draftwire_engine.batch import Segment
from draftwire_engine.batch_buffer import BatchBuffer, BatchShape, build_batch
from draftwire_engine.config import Activation
from draftwire_engine.kernels.reference.ops import ReferenceOps
from draftwire_engine.kernels.reference.sampling import truncated
from draftwire_engine.kernels.triton import attention, logit_rows, rejection, sampling, truncation
from draftwire_engine.kv_layouts.pages import KvShape, LayerCache
from draftwire_engine.layers.rotary import rotary_table
from tests.support.engines import CPU, GREEDY, PLAIN, random_tree
from tests.support.gpu import DEVICE, ON_GPU
from tests.support.kernel_cases import ragged_segments, rejection_cases, sampling_cases, sampling_of

reference = ReferenceOps()
SHAPES = [(8, 2, 128), (3, 1, 64), (1, 1, 24)]  # Query heads, KV heads, head size.
WINDOWED = [(8, 2, 128, 0), (3, 1, 64, 0), (1, 1, 24, 3), (2, 1, 256, 45)]  # And the window.
PAGES = 64


@pytest.fixture
def few_splits(monkeypatch, head_dim):
    """So that 570 positions reach a split's second block, with 8 splits and with 16."""
    monkeypatch.setattr(attention, "_MAX_SPLITS", 16 if head_dim == 256 else 8)


def assert_near(ours, expected, dtype):
    """Within a few roundings to 16 bits."""
    step = torch.finfo(dtype).eps
    assert_close(ours.cpu().float(), expected.float(), atol=2 * step, rtol=2 * step)


def random_stack(ops, kv_heads, head_dim, layers=1):
    stack = ops.new_kv(PAGES, layers, KvShape(kv_heads, head_dim))
    stack.keys.normal_()
    stack.values.normal_()
    return stack


def random_cache(ops, kv_heads, head_dim):
    stack = random_stack(ops, kv_heads, head_dim)
    return LayerCache(stack.keys[0], stack.values[0])


def on_host(cache):
    return type(cache)(cache.keys.cpu().clone(), cache.values.cpu().clone())


def padded_batch(segments):
    buffer = BatchBuffer(BatchShape(*(size + 3 for size in BatchShape.of(segments))), DEVICE)
    buffer.fill(segments)
    return buffer.batch


@pytest.mark.parametrize("with_delta", [False, True])
def test_add_norm(ops, dtype, with_delta):
    theirs, delta, weight = torch.randn(5, 576), torch.randn(5, 576), torch.randn(576)
    ours = theirs.to(DEVICE, copy=True)
    normed = ops.add_norm(ours, delta.to(DEVICE) if with_delta else None, weight.to(DEVICE), 1e-2)
    assert_near(
        normed, reference.add_norm(theirs, delta if with_delta else None, weight, 1e-2), dtype
    )
    assert torch.equal(ours.cpu(), theirs)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("activation", Activation)
def test_gated(ops, dtype, activation):
    x = torch.randn(3, 2 * 1100) * 10
    assert_near(ops.gated(x.to(DEVICE), activation), reference.gated(x, activation), dtype)


def test_the_ops_that_work_in_place(ops):
    theirs, weights = torch.randn(3, 1100) * 20, torch.randn(4, 24)
    ours = theirs.to(DEVICE, copy=True)
    for backend, x in ((ops, ours), (reference, theirs)):
        backend.norm_heads(x, weights.to(x.device), 1e-2)
        backend.soft_cap(x, 30.0)
    assert_close(ours.cpu(), theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), SHAPES)
def test_rotate_and_store_which_padding_never_does(ops, dtype, heads, kv_heads, head_dim):
    segments = ragged_segments(random.Random(0), [(0, 1, 0), (29, 2, 5), (60, 7, None)])
    ours = random_cache(ops, kv_heads, head_dim)
    theirs = on_host(ours)
    rotary = rotary_table(
        {"rope_type": "default", "rope_theta": 99}, head_dim if kv_heads == 1 else 6, 99
    )
    qkv = torch.randn(15 + 3, (heads + 2 * kv_heads) * head_dim)

    queries = ops.rotate_and_store(qkv.to(DEVICE), rotary.to(DEVICE), padded_batch(segments), ours)
    expected = reference.rotate_and_store(qkv[:15], rotary, build_batch(segments, CPU), theirs)
    assert torch.equal(queries[:15].cpu(), expected.to(dtype))
    assert torch.equal(ours.keys.cpu(), theirs.keys)
    assert torch.equal(ours.values.cpu(), theirs.values)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "window"), WINDOWED)
@pytest.mark.parametrize(
    "shapes",
    [
        [(0, 1, 0), (31, 1, 3), (57, 3, 20), (0, 5, None), (64, 1, 0), (570, 2, 8)],
        [(0, 70, None), (500, 90, 0), (63, 1, 0)],
    ],
    ids=["trees", "chunks"],
)
@pytest.mark.usefixtures("few_splits")
def test_attention(ops, dtype, shapes, heads, kv_heads, head_dim, window):
    segments = ragged_segments(random.Random(0), shapes, pages=PAGES)
    cache = random_cache(ops, kv_heads, head_dim)
    queries = torch.randn(BatchShape.of(segments).rows, heads, head_dim).to(dtype)
    sinks, scale = (torch.randn(heads) * 3, 0.1) if window else (None, None)
    batch = build_batch(segments, CPU)
    expected = reference.attend(
        queries.float(), batch, on_host(cache), window, sinks=sinks, scale=scale
    )
    batch, sinks = build_batch(segments, DEVICE), sinks.to(DEVICE) if window else None
    assert_near(
        ops.attend(queries.to(DEVICE), batch, cache, window, sinks=sinks, scale=scale),
        expected,
        dtype,
    )


def attend_as_plain_step(ops, query, cache, pages, entries, window):
    """Attends over a copy of the cache that has `entries` in position order."""
    copy = LayerCache(torch.zeros_like(cache.keys), torch.zeros_like(cache.values))
    source, goal = torch.tensor(entries), torch.arange(len(entries))
    for old, new in ((cache.keys, copy.keys), (cache.values, copy.values)):
        new[goal // 32, :, goal % 32] = old[torch.tensor(pages)[source // 32], :, source % 32]
    step = Segment(range(PAGES), len(entries) - 1, [0], PLAIN, GREEDY)
    return ops.attend(query[None], build_batch([step], DEVICE), copy, window)[0]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"), WINDOWED if ON_GPU else WINDOWED[1::2]
)
@pytest.mark.parametrize("start", [0, 61, 573])
@pytest.mark.usefixtures("few_splits")
def test_a_node_or_a_prompt_row_has_the_bits_of_a_plain_step(
    ops, dtype, start, heads, kv_heads, head_dim, window
):
    rng = random.Random(start)
    cache = random_cache(ops, kv_heads, head_dim)
    pages, tree = rng.sample(range(PAGES), 24), random_tree(rng, 24, 9)
    queries = torch.randn(70, heads, head_dim).to(DEVICE, dtype)

    both = [Segment([0], 3, [0] * 4, None, GREEDY), Segment(pages, start, [0], tree, GREEDY)]
    nodes = ops.attend(queries[:32], padded_batch(both), cache, window)[4:]
    for node, mask in list(enumerate(tree.ancestor_masks()))[::4]:
        entries = [*range(start), *(start + each for each in nodes_in(mask))]
        assert torch.equal(
            nodes[node], attend_as_plain_step(ops, queries[4 + node], cache, pages, entries, window)
        )

    chunk = ops.attend(
        queries, build_batch([Segment(pages, start, [0] * 70, None, GREEDY)], DEVICE), cache, window
    )
    for row in (0, 2, 3, 69):
        entries = list(range(start + row + 1))
        assert torch.equal(
            chunk[row], attend_as_plain_step(ops, queries[row], cache, pages, entries, window)
        )


@pytest.mark.parametrize(
    "limits",
    [
        {"_MAX_PREFIX_PROGRAMS": 1, "_SEGMENT_BLOCK": 2},
        {"_MAX_STATE_BYTES": 5 * 4 * 16 * 2 * 32, "_MAX_MERGED": 8 * 2 * 32},
    ],
    ids=["one program for all tiles", "five rows and eight heads at a time"],
)
def test_attention_has_the_same_bits_on_any_grid(ops, dtype, monkeypatch, limits):
    """Runs have four blocks, the first tree has two tiles, and the second is in a later turn."""
    monkeypatch.setattr(attention, "_MAX_SPLITS", 2)
    monkeypatch.setattr(attention, "MERGED_AT_ONCE", tl.constexpr(2))
    shapes = [(254, 1, 4), (575, 1, 1), (65, 1, 0)]
    segments = ragged_segments(random.Random(0), shapes, pages=PAGES)
    cache, batch = random_cache(ops, 1, 24), build_batch(segments, DEVICE)
    queries = torch.randn(8, 16, 24).to(DEVICE, dtype)
    expected = ops.attend(queries, batch, cache)
    theirs = reference.attend(queries.cpu().float(), build_batch(segments, CPU), on_host(cache))
    assert_near(expected, theirs, dtype)
    for name, value in limits.items():
        monkeypatch.setattr(attention, name, value)
    assert torch.equal(ops.attend(queries, batch, cache), expected)
    monkeypatch.setattr(attention, "_MIN_CHUNK_ROWS", 1)
    assert torch.equal(
        ops.attend(queries[5:6], build_batch([replace(segments[1], tree=None)], DEVICE), cache),
        expected[5:6],
    )


@pytest.mark.parametrize("room", [2, 700], ids=["whole row", "shortlist"])
def test_truncation_keeps_the_references_tokens_in_flat_steep_and_masked_rows(monkeypatch, room):
    monkeypatch.setattr(logit_rows, "_MAX_BLOCK", 256)
    monkeypatch.setattr(truncation, "_SHORTLIST", room)
    rules = [(1, 0, 0.9), (0.7, 40, 0.8), (2, 600, 1), (1, 0, 0.6, 0, 0.01)]
    options = [SamplingOptions(*rule) for rule in rules] * 3
    torch.manual_seed(0)
    logits = torch.randn(12, 700) * torch.tensor([0.01, 30, 2]).repeat_interleave(4)[:, None]
    logits[8:, 20:690] = -torch.inf
    floors = truncation.find_floors(logits.to(DEVICE), sampling_of(options, DEVICE)).cpu()
    for row, floor in enumerate(floors):
        expected = truncated(logits, sampling_of(options), row).isfinite()
        assert torch.equal(logits[row] >= floor, expected)


@pytest.mark.parametrize("rounded", [False, True], ids=["distinct", "ties"])
def test_top_tokens_has_the_noise_of_the_cpu(monkeypatch, rounded):
    monkeypatch.setattr(logit_rows, "_MAX_BLOCK", 512)
    logits, options = sampling_cases(50, 1003, rounded=rounded)
    ours = sampling.top_tokens(logits.to(DEVICE), sampling_of(options, DEVICE), 3)
    token_ids, scores = (each.cpu() for each in ours)
    expected_ids, expected_scores = reference.top_tokens(logits, sampling_of(options), 3)
    assert_close(scores, expected_scores, atol=1e-4, rtol=1e-5)
    assert torch.equal(token_ids[scores.isfinite()], expected_ids[scores.isfinite()])


def test_log_normalizers(monkeypatch):
    monkeypatch.setattr(logit_rows, "_MAX_BLOCK", 512)
    logits, _ = sampling_cases(9, 1003, rounded=False)
    assert_close(sampling.log_normalizers(logits.to(DEVICE)).cpu(), logits.logsumexp(1))


def test_residual_logits(monkeypatch):
    monkeypatch.setattr(logit_rows, "_MAX_BLOCK", 512)
    ours = rejection.residual_logits(*rejection_cases(40, 1003, DEVICE)).cpu()
    expected = reference.residual_logits(*rejection_cases(40, 1003))
    assert_close(ours.softmax(1), expected.softmax(1), atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_tokens_in_the_vocabulary(poison):
    options = sampling_of(
        [GREEDY, SamplingOptions(1, 5, 0.5), SamplingOptions(1e-44, 0, 0.5)], DEVICE
    )
    logits = torch.randn(3, 9, device=DEVICE)
    logits[:, ::2] = poison
    token_ids, _ = sampling.top_tokens(logits, options, 2)
    assert ((token_ids >= 0) & (token_ids < 9)).all()


@pytest.mark.parametrize("forced_depth", [-1, 0, 3, 62])
def test_the_accept_walk_and_the_move_of_its_kv(ops, forced_depth):
    # With two tokens, half of all guesses are right, and siblings often share one.
    rng = random.Random(forced_depth)
    segments = [
        replace(each, forced_depth=forced_depth) for each in ragged_segments(rng, vocab_size=2)
    ]
    batch, host_batch = padded_batch(segments), build_batch(segments, CPU)
    ours = random_stack(ops, 3, 24, layers=2)
    theirs = on_host(ours)
    for _ in range(5):
        picks = torch.randint(2, batch.output_rows.shape)
        paths = ops.accept(batch, picks.to(DEVICE))
        expected = reference.accept(host_batch, picks[:-3])
        assert paths.tolist() == [*expected.tolist(), 0, 0, 0]
        ops.keep_paths(batch, paths, ours)
        reference.keep_paths(host_batch, expected, theirs)
        assert torch.equal(ours.keys.cpu(), theirs.keys)
        assert torch.equal(ours.values.cpu(), theirs.values)
