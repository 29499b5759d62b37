"""The verify step under data-parallel attention, where each rank runs its own sequences.

Every rank is sent all the segments. So each knows the others' row counts, and all choose the same
graph, without a collective to agree on them.
"""

from collections.abc import Sequence

import torch

from draftwire_engine.batch import Batch, Segment
from draftwire_engine.batch_buffer import BatchBuffer, BatchShape, build_batch
from draftwire_engine.engine import Engine
from draftwire_engine.graphs import Bucket
from draftwire_target.verify.step import (
    Step,
    StepOutputs,
    Verifier,
    VerifyOutput,
    read_decisions,
    run_step,
    step_for,
)


class DpVerifier(Verifier):
    def _fitting(self, step: Step, segments: Sequence[Segment]) -> Bucket[Step] | None:
        """The graph that takes the busiest rank's rows."""
        buckets = [self.graphs.fitting(step, own) for own in self._by_rank(segments) if own]
        if not all(buckets):
            return None
        return max(filter(None, buckets), key=lambda each: each.rows, default=None)

    def _run(self, segments: Sequence[Segment], bucket: Bucket[Step] | None) -> list[VerifyOutput]:
        """Only rank 0 gets the outputs."""
        engine, by_rank = self._engine, self._by_rank(segments)
        own = by_rank[engine.ranks.group.rank]
        if bucket:
            outputs = self.graphs.replay(bucket, own)
        else:
            batch = build_batch(own, engine.device) if own else _idle_batch(engine)
            with engine.ranks.with_rows([sum(each.rows for each in part) for part in by_rank]):
                outputs = run_step(engine, step_for(own), batch, self.aux_layers)
        logits, decisions, states = self._gather(
            by_rank, _trimmed(outputs, own, bucket.segments if bucket else len(own))
        )
        if engine.ranks.group.rank:
            return []

        ordered = [each for part in by_rank for each in part]
        values, first, results = decisions.tolist(), 0, {}
        for index, segment, own_logits, own_states in zip(
            sorted(range(len(segments)), key=lambda index: segments[index].rank),
            ordered,
            logits.split([_logit_rows(each) for each in ordered]),
            states.split([each.rows for each in ordered]),
            strict=True,
        ):
            path, *rest = values[first : (first := first + _decision_count(segment))]
            picks, flags = rest[: segment.outputs], rest[segment.outputs :]
            nodes, token_ids, broken = read_decisions(segment, path, picks, flags)
            results[index] = VerifyOutput(
                nodes, token_ids, own_logits, own_states, bool(bucket), broken
            )
        return [results[index] for index in range(len(segments))]

    def _gather(self, by_rank: Sequence[Sequence[Segment]], own: StepOutputs) -> StepOutputs:
        gather = self._engine.ranks.gather
        return StepOutputs(
            gather(own.logits, [sum(map(_logit_rows, part)) for part in by_rank]),
            gather(own.decisions, [sum(map(_decision_count, part)) for part in by_rank]),
            gather(own.aux_hidden_states, [sum(each.rows for each in part) for part in by_rank]),
        )

    def _by_rank(self, segments: Sequence[Segment]) -> list[list[Segment]]:
        ranks = range(self._engine.ranks.group.size)
        return [[each for each in segments if each.rank == rank] for rank in ranks]


def new_verifier(engine: Engine) -> Verifier:
    return (DpVerifier if engine.ranks.dp_attention else Verifier)(engine)


def _idle_batch(engine: Engine) -> Batch:
    """One row of padding, which takes a rank through the layers and so into every collective."""
    buffer = BatchBuffer(BatchShape(1, 1, 0, 1, engine.cache.has_window_group), engine.device)
    buffer.fill([])
    return buffer.batch


def _logit_rows(segment: Segment) -> int:
    return segment.outputs if segment.returns_logits else 0


def _decision_count(segment: Segment) -> int:
    return 1 + segment.outputs + segment.rows


def _trimmed(outputs: StepOutputs, segments: Sequence[Segment], paths: int) -> StepOutputs:
    """Drops padding and unwanted logits, and groups the decisions by segment."""
    logits, decisions, states = outputs
    logit_rows: list[int] = []
    order: list[int] = []
    first, flag = 0, len(decisions) - len(states)
    for index, segment in enumerate(segments):
        logit_rows += range(first, first + _logit_rows(segment))
        order += [index, *range(paths + first, paths + first + segment.outputs)]
        order += range(flag, flag + segment.rows)
        first, flag = first + segment.outputs, flag + segment.rows
    indices = torch.tensor(logit_rows + order, dtype=torch.int64, device=logits.device)
    return StepOutputs(
        logits[indices[: len(logit_rows)]],
        decisions[indices[len(logit_rows) :]],
        states[: sum(each.rows for each in segments)],
    )
