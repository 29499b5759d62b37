"""The kernels between a drafter's passes, and the sum over ranks."""

import random
from collections import Counter
from dataclasses import fields, replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from draftwire.sampling import SamplingOptions
from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire_draft.passes import Passes
from draftwire_draft.trees.best_first import BestFirst
from draftwire_draft.trees.probs import CHILDREN, FIT
from draftwire_engine.batch import Segment
from draftwire_engine.batch_buffer import BatchBuffer, BatchShape, build_batch
from draftwire_engine.kernels.interface import MAX_CANDIDATES, Candidates, Children
from draftwire_engine.kernels.reference import trees as reference_trees
from draftwire_engine.kernels.reference.rowwise import add_in_order
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kernels.triton.rank_sum import add_ranks
from draftwire_engine.logits_processor import NO_PROCESSING
from tests.support.gpu import DEVICE
from tests.support.kernel_cases import ragged_segments

CPU = torch.device("cpu")


def on_device(values):
    return tree_map_only(torch.Tensor, lambda each: each.to(DEVICE, copy=True), values)


def padded_roots(device, has_window_group=False):
    """Two sequences, of which one's nodes cross a page, and then padding."""
    sampling = SamplingOptions(0.7, 9, 0.9, seed=2**63 + 5)
    first, second = ragged_segments(random.Random(0), [(20, 3, 0), (70, 1, 0)])
    segments = [replace(each, pages=[*each.pages, 50, 51]) for each in (first, second)]
    buffer = BatchBuffer(BatchShape(6, 3, 3, 24), device)
    buffer.fill([replace(segments[0], sampling=sampling), segments[1]])
    return replace(buffer.batch, window_pages=buffer.batch.pages + 7 if has_window_group else None)


@pytest.mark.parametrize(
    ("first_node", "width", "has_window_group"), [(0, 1, False), (9, 6, True), (1, 62, False)]
)
def test_a_batch_below_the_roots_equals_the_reference(ops, first_node, width, has_window_group):
    token_ids, depths, above = torch.randint(50, (3, 3, width))
    nodes = token_ids, first_node, depths, above
    ours = ops.below_roots(padded_roots(DEVICE, has_window_group), *on_device(nodes))
    theirs = reference_trees.below_roots(padded_roots(CPU, has_window_group), *nodes)
    for name in {each.name for each in fields(ours)} - {"sampling"}:
        assert_close(getattr(ours, name), getattr(theirs, name), rtol=0, atol=0, check_device=False)
    assert_close(ours.sampling.columns, theirs.sampling.columns, rtol=0, atol=0, check_device=False)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, at NaN.
@pytest.mark.parametrize(("kept", "has_confidences"), [(8, False), (8, True), (1, False)])
def test_children_equal_the_reference_even_of_broken_rows(ops, kept, has_confidences):
    expected = Candidates(*(each.zero_() for each in Candidates.empty(3, 3 * kept, CPU)))
    found, batches = on_device(expected), [padded_roots(each) for each in (CPU, DEVICE)]
    for filled, parents in ((0, None), (kept, torch.tensor([[0, 5], [7, 1], [2, 3]])[:, :kept])):
        if parents is not None:
            parents %= kept
            nodes = parents, 1, parents, parents + 1
            batches = [
                reference_trees.below_roots(batches[0], *nodes),
                ops.below_roots(batches[1], *on_device(nodes)),
            ]
        outputs = len(batches[0].output_rows)
        scores = (3 * torch.randn(outputs, CHILDREN)).sort(descending=True).values
        scores[1, 1:], scores[2] = -torch.inf, torch.nan if filled else -torch.inf
        confidences = torch.rand(outputs) if has_confidences else None
        children = Children(torch.randint(99, scores.shape), scores, confidences, FIT, kept, filled)
        reference_trees.add_children(expected, filled, parents, children, batches[0])
        ops.add_children(found, filled, *on_device((parents, children)), batches[1])
        assert_close(found, expected, check_device=False)


@pytest.mark.parametrize(("filled", "count"), [(1, 3), (40, 6), (MAX_CANDIDATES - 8, 62)])
def test_the_best_candidates_equal_the_reference_even_in_ties(ops, filled, count):
    found = Candidates(*(each.random_(-1, 9) for each in Candidates.empty(2, filled + 5, CPU)))
    arguments = found, filled, found.unexplored, count
    expected = reference_trees.best_candidates(*arguments)
    assert_close(ops.best_candidates(*on_device(arguments)), expected, check_device=False)


def test_every_tree_has_room_for_its_entries_and_candidates():
    for nodes in range(1, MAX_DRAFT_NODES + 1):
        for tree in BestFirst.chain(nodes), BestFirst.fixed(nodes), BestFirst.of_block(nodes, 62):
            assert tree.cache_entries <= MAX_DRAFT_NODES
            assert (1 + tree.cache_entries) * tree.children <= MAX_CANDIDATES


class TorchKernels(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func.is_view or "empty" in func.__name__):
            self._launches[func.__name__] += 1
        return func(*args, **kwargs or {})


class WithoutModel(Passes):
    def _run(self):
        return torch.empty(len(self.batch.output_rows), 32, device=DEVICE)


def test_a_draft_pass_takes_three_launches_beside_its_model_and_sampling(ops, monkeypatch):
    def launches_of(passes):
        launches = Counter()
        monkeypatch.setattr(launch, "launch", lambda f, *_, **__: launches.update([f.__name__]))
        with TorchKernels(launches):
            BestFirst(15, passes, width=4).run(WithoutModel(ops, roots, NO_PROCESSING))
        return launches

    def top_tokens(logits, sampling, count):
        shape = len(logits), count
        return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape)

    ops.top_tokens = top_tokens
    roots = build_batch([Segment([0], 0, [0], TokenTree(), SamplingOptions())], DEVICE)
    each_pass = {"_best_candidates": 1, "_below_roots": 1, "_add_children": 1}
    assert launches_of(4) - launches_of(3) == each_pass
    assert launches_of(1).total() <= 7


@pytest.mark.parametrize("shape", [(2, 3, 40), (8, 2, 300), (3, 0, 40)], ids=str)
def test_the_sum_over_ranks_has_the_bits_of_adding_in_order(dtype, shape):
    # Of sizes so different that another order would round differently.
    parts = torch.randn(shape) * 2.0 ** torch.randint(-12, 12, shape)
    for each in parts, parts.to(dtype):
        assert_close(add_ranks(each.to(DEVICE)).cpu(), add_in_order(each), rtol=0, atol=0)
