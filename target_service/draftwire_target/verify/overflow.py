"""Decides what a row that met NaN or overflow does to its request."""

from dataclasses import replace

from draftwire_engine.batch import Segment
from draftwire_engine.engine import Engine
from draftwire_target.verify.step import VerifyOutput


def find_fault(engine: Engine, segment: Segment, output: VerifyOutput) -> str | None:
    """Why the request must fail, if a committed token's row is broken."""
    if not output.broken_rows or output.broken_rows[0] >= len(segment.token_ids):
        return None
    dtype = str(engine.ops.kv_dtype).removeprefix("torch.")
    fault = (
        f"the model computed NaN or overflowed at position {segment.start + output.broken_rows[0]}:"
        f" its weights are damaged, or its activations are too large for {dtype}"
    )
    if dtype == "float16":
        wider = "--dtype bfloat16" if engine.device.type == "cuda" else "--kernels reference"
        fault += f" ({wider} has a wider range)"
    return fault


def before_broken_node(segment: Segment, output: VerifyOutput) -> VerifyOutput:
    """Cuts the accepted path, so that its first broken node becomes the bonus token.

    Plain decoding would emit that token too, and fail only if the request went on to run it. So a
    drafter cannot change whether a request fails, or where.
    """
    root = len(segment.token_ids) - 1
    for depth, node in enumerate(output.path):
        if root + node in output.broken_rows:
            path, token_ids = output.path[:depth], output.token_ids[: depth + 1]
            return replace(output, path=path, token_ids=token_ids)
    return output
