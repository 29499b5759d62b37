"""The verify step: one pass over every tree and prompt chunk, then sampling and acceptance."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, split

from draftwire.tree import nodes_in
from draftwire_engine.batch import Segment, build_batch
from draftwire_engine.engine import Engine


@dataclass(frozen=True)
class Verdict:
    path: list[int]  # The accepted draft nodes.
    token_ids: list[int]  # Their tokens, then the bonus token. Empty for a prompt chunk.
    logits: Tensor  # [1 + draft nodes, vocab], or no rows for a prompt chunk.


def verify(engine: Engine, segments: Sequence[Segment]) -> list[Verdict]:
    batch = build_batch(segments)
    logits = engine.logits(batch)
    picks = engine.ops.top_tokens(logits, batch.sampling, 1)[0].flatten()
    paths = engine.ops.accept(batch, picks)
    engine.ops.keep_paths(batch, paths, engine.cache)

    counts = batch.output_counts.tolist()
    return [
        _verdict(*each)
        for each in zip(paths.tolist(), split(picks, counts), split(logits, counts), strict=True)
    ]


def _verdict(path: int, picks: Tensor, logits: Tensor) -> Verdict:
    nodes, tokens = nodes_in(path), picks.tolist()
    return Verdict(nodes[1:], [tokens[node] for node in nodes], logits)
