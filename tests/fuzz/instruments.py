"""Makes the engine's memory visible to AddressSanitizer, and plants faults to prove that it is."""

from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from unittest.mock import patch

import torch

from draftwire.worker import sequence_table
from draftwire_engine import engine
from draftwire_engine.batch_buffer import BatchBuffer
from draftwire_engine.kernels.cpu import arena, ops, tape
from draftwire_engine.kv_cache.page_pool import PagePool


@contextmanager
def exact_allocations(*, tapes):
    """The sanitizer guards only the ends of what malloc gives, which is where torch gets tensors.
    So whatever the engine would cut from a larger block gets an allocation of its own."""
    fill, kept = BatchBuffer.fill, []

    def fill_apart(buffer, segments):
        fill(buffer, segments)
        if segments:  # A graph keeps the views that it was captured with, from an empty fill.
            batch = buffer.batch
            columns = {each.name: getattr(batch, each.name) for each in fields(batch)}
            tensors = {k: v.clone() for k, v in columns.items() if isinstance(v, torch.Tensor)}
            buffer.batch = replace(batch, **tensors, sampling=batch.sampling.map(torch.clone))

    def activations(_, shape, dtype):
        kept.append(torch.empty(shape, dtype=dtype))  # A tape holds its address.
        return kept[-1]

    with ExitStack() as stack:
        stack.enter_context(patch.object(arena.Arena, "take", _zeros))
        stack.enter_context(patch.object(ops, "map_layers", lambda n, size: _zeros(None, n * size)))
        stack.enter_context(patch.object(tape.Buffers, "take", activations))
        stack.enter_context(patch.object(BatchBuffer, "fill", fill_apart))
        if not tapes:  # A tape's list of pages has room to spare.
            stack.enter_context(patch.object(ops, "_MAX_TAPED_ROWS", 0))
        yield


def _zeros(_, size):
    return torch.zeros(size, dtype=torch.uint8)


def kv_pages(pages):
    """So few that they run out, whatever the model's size."""
    plan = engine.plan_kv
    return patch.object(engine, "plan_kv", lambda *a, **k: replace(plan(*a, **k), pages=pages))


def unchecked_token_ids():
    return patch.object(sequence_table, "check_token_ids", lambda *_: None)


def a_short_kv_cache():
    new_kv = ops.CpuOps.new_kv
    return patch.object(ops.CpuOps, "new_kv", lambda self, pages, *a: new_kv(self, pages - 1, *a))


def a_page_too_few_in_a_batch():
    fill = BatchBuffer.fill

    def fill_short(buffer, segments):
        fill(buffer, segments)
        if len(pages := buffer.batch.pages) > 1:
            buffer.batch = replace(buffer.batch, pages=pages[:-1])

    return patch.object(BatchBuffer, "fill", fill_short)


def a_rewind_that_writes_shared_pages():
    def rewind(pool, owner, length):
        if allocation := pool._allocations.get(owner):
            del allocation.token_ids[length:]
        return len(pool.tokens_of(owner))

    return patch.object(PagePool, "rewind", rewind)


# What the log of each must hold.
PLANTED_FAULTS = {
    unchecked_token_ids: "AddressSanitizer",
    a_short_kv_cache: "heap-buffer-overflow",
    a_page_too_few_in_a_batch: "heap-buffer-overflow",
    a_rewind_that_writes_shared_pages: "the bystander was harmed",
}
