"""Runs eager passes at start, so that no request waits for a kernel to compile."""

from collections.abc import Callable

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Batch, Segment, build_batch
from draftwire_engine.device import synchronize
from draftwire_engine.engine import Engine

# One batch for each of the matmul's tiles. The last is also long enough for attention's chunk form.
_GPU_ROWS = (1, 17, 33, 65)


def warm_up(engine: Engine, step: Callable[[Batch], object]) -> None:
    sizes = _GPU_ROWS if engine.device.type == "cuda" else (1,)
    longest = min(sizes[-1], engine.max_model_len)
    with engine.pool.borrowed(longest) as pages:

        def prompt(tokens: int) -> Segment:
            return Segment(pages, 0, [0] * tokens, TokenTree(), SamplingOptions())

        for segments in [*([prompt(1)] * rows for rows in sizes), [prompt(longest)]]:
            step(build_batch(segments, engine.device))
    synchronize(engine.device)
