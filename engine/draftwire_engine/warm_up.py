"""Passes at startup that compile every kernel before the first request, and time a step."""

import math
import time
from collections.abc import Callable

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.engine import Runtime
from draftwire_engine.platform.device import synchronize

# This is enough to reach the prefill attention kernel.
_CHUNK_TOKENS = 65
# A block head computes logits for every row of its block, so more sequences might not fit.
_MAX_BLOCK_SEQUENCES = 65
_FEW_SEQUENCES = (2, 4, 8, 16)
_TIMED_STEPS = 3


def warm_up(engine: Runtime[object], step: Callable[[Batch], object], scratch: int = 0) -> None:
    """The step may write `scratch` cache entries past a sequence's tokens."""
    for sequences, tokens in _batches(engine, scratch):
        token_ids = [0] * min(tokens, engine.max_model_len)
        with engine.pool.borrowed(len(token_ids) + scratch) as pages:
            prompt = Segment(pages, 0, token_ids, TokenTree(), SamplingOptions())
            step(build_batch([prompt] * sequences, engine.device))
    synchronize(engine.device)


def _batches(engine: Runtime[object], scratch: int) -> list[tuple[int, int]]:
    """Lists pairs of sequences and tokens in each. A CPU compiles nothing, so one will do."""
    if engine.device.type == "cpu":
        return [(1, 1)]
    batches = [(1, _CHUNK_TOKENS)]
    for rows in engine.ops.tile_rows:
        # With one row per sequence, the LM head also runs with every matmul tile.
        sequences = min(rows, _MAX_BLOCK_SEQUENCES) if scratch else rows
        batches.append((sequences, math.ceil(rows / sequences)))
    if scratch:  # A block's rows skip some tiles between one sequence and the next count above.
        batches += [(sequences, 1) for sequences in _FEW_SEQUENCES]
    return batches


def time_step(
    engine: Runtime[object], step: Callable[[list[Segment]], object], scratch: int = 0
) -> float:
    """Times a step of one row. It takes the best of a few, as another worker may be loading."""
    times = []
    with engine.pool.borrowed(1 + scratch) as pages:
        for _ in range(_TIMED_STEPS):
            started = time.perf_counter()
            step([Segment(pages, 0, [0], TokenTree(), SamplingOptions())])
            times.append(time.perf_counter() - started)
    return min(times)
