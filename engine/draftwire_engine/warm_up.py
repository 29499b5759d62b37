"""Runs eager passes at start, so that no request waits for a kernel to compile."""

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Segment, build_batch
from draftwire_engine.device import synchronize
from draftwire_engine.engine import Engine

# One for each matmul tile and each form of attention.
_GPU_ROWS = (1, 17, 33, 65)


def warm_up(engine: Engine, top_tokens: int) -> None:
    for rows in _GPU_ROWS if engine.device.type == "cuda" else (1,):
        rows = min(rows, engine.max_model_len)
        with engine.pool.borrowed(rows) as pages:
            segment = Segment(pages, 0, [0] * rows, TokenTree(), SamplingOptions())
            batch = build_batch([segment], engine.device)
            engine.ops.top_tokens(engine.logits(batch), batch.sampling, top_tokens)
    synchronize(engine.device)
