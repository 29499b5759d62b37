"""A buffer that is refilled holds the same inputs as one that is filled once."""

import random
from dataclasses import fields, replace

import pytest
import torch

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine import batch_buffer
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.batch_buffer import BatchBuffer, BatchShape
from draftwire_engine.kv_layouts.pages import pages_for
from tests.support.engines import CPU, GREEDY, PLAIN, random_tree
from tests.support.gpu import DEVICE

OPTIONS = [GREEDY, SamplingOptions(0.7, 5, 0.9, 2**64 - 1, 0.1), SamplingOptions(1, seed=3)]


@pytest.fixture
def separate_memory(monkeypatch):
    """Makes a CPU upload as a GPU does, to a buffer that starts with garbage."""
    monkeypatch.setattr(
        batch_buffer,
        "_device_buffer",
        lambda host, device: torch.full_like(host, -7, device=device),
    )


def random_passes(rng, count):
    """Sequences come, go, grow and swap pages. As in the pool, their tables change in place."""
    live = []
    for _ in range(count):
        if live and rng.random() < 0.2:
            live.pop(rng.randrange(len(live)))
        if len(live) < 4 and rng.random() < 0.3:
            new = Segment([], rng.randrange(150), [1], PLAIN, rng.choice(OPTIONS))
            live.insert(rng.randint(0, len(live)), new)
        for index, last in enumerate(live):
            start = min(max(last.start + rng.choice([0, 1, 1, 1, 20, -20]), 0), 150)
            new = Segment(last.pages, start, [rng.randrange(3)], PLAIN, last.sampling)
            if rng.random() < 0.3:
                new = replace(
                    new,
                    token_ids=[2] * 4,
                    tree=rng.choice([None, random_tree(rng, rng.randint(1, 6), 9)]),
                    sampling=rng.choice(OPTIONS),
                    writes_kv=rng.random() < 0.8,
                    **{rng.choice(["forced_depth", "scored_rows", "skipped_rows", "shift"]): 1},
                )
            needed = pages_for(start + new.rows + new.skipped_rows)
            new.pages[:] = (new.pages + rng.sample(range(1, 999), needed))[:needed]
            if rng.random() < 0.1:
                new.pages[rng.randrange(needed)] = rng.randrange(1, 999)
            live[index] = new
        yield live


def snapshot(batch):
    columns = {each.name: getattr(batch, each.name) for each in fields(Batch)}
    columns |= {f"sampling.{name}": each for name, each in vars(batch.sampling).items()}
    return {name: each.clone() for name, each in columns.items() if torch.is_tensor(each)}


@pytest.mark.parametrize("pages", [24, 19], ids=["equal shares", "sometimes packed"])
@pytest.mark.parametrize("uploads", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_refilled_buffer_equals_a_fresh_one(request, seed, uploads, pages):
    """On a GPU nothing waits until the end, so many uploads are in flight at once."""
    shape, rng = BatchShape(41, 4, 31, pages), random.Random(seed)
    fresh = [BatchBuffer(shape, CPU) for _ in range(150)]
    if uploads:
        request.getfixturevalue("separate_memory")
    buffer, seen = BatchBuffer(shape, DEVICE if uploads else CPU), []
    for segments, once in zip(random_passes(rng, len(fresh)), fresh, strict=True):
        if BatchShape.of(segments).pages <= pages:
            buffer.fill(segments)
            once.fill(segments)
            tables = [list(each.pages) for each in segments]
            seen.append((snapshot(buffer.batch), snapshot(once.batch), tables))

    assert len(seen) > 100
    for ours, expected, tables in seen:
        pages, _ = ours.pop("pages").tolist(), expected.pop("pages")
        assert {name: each.tolist() for name, each in ours.items()} == {
            name: each.tolist() for name, each in expected.items()
        }
        # Entries outside the tables are never read, and may be stale.
        starts = ours["page_starts"][ours["row_starts"]].tolist()
        for start, table in zip(starts, tables, strict=False):
            assert pages[start : start + len(table)] == table


def test_a_plain_step_uploads_no_options_and_only_new_pages(separate_memory, monkeypatch):
    tables = [list(range(100 * index, 100 * index + 50)) for index in range(4)]
    buffer, sizes, staged = BatchBuffer(BatchShape(4, 4, 4, 400), CPU), [], BatchBuffer._staged

    def step(start):
        sizes.clear()
        buffer.fill([Segment(each, start, [start], TokenTree(), OPTIONS[1]) for each in tables])
        return sizes

    monkeypatch.setattr(
        BatchBuffer, "_staged", lambda self, words: sizes.append(words.size) or staged(self, words)
    )
    step(9)
    assert step(10) == [5 * 4]  # Tokens, slots, and three columns of positions.
    tables[0].append(7)
    assert step(11) == [5 * 4, 2]  # And one page, with its place.
    assert step(11) == []


def test_a_fill_that_failed_leaves_nothing_stale(separate_memory, monkeypatch):
    buffer, segments = (
        BatchBuffer(BatchShape(1, 1, 1, 1), CPU),
        [Segment([3], 0, [5], PLAIN, GREEDY)],
    )
    buffer.fill([])
    with monkeypatch.context() as patch:
        patch.setattr(BatchBuffer, "_staged", lambda *given: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            buffer.fill(segments)
    buffer.fill(segments)
    assert (buffer.batch.token_ids.item(), buffer.batch.pages.item()) == (5, 3)
