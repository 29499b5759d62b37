"""The verify step: one pass over every tree and prefill chunk, then sampling and acceptance."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.tree import NO_TREE, nodes_in
from draftwire.v1 import target_pb2
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.engine import Engine
from draftwire_engine.graphs import Bucket, Graphs
from draftwire_engine.kernels.interface import AuxLayers
from draftwire_engine.warm_up import warm_up

_SMALL_BUCKETS = (1, 2, 4, 8, 16, 32, 48)
_LARGE_BUCKET_STEP = 32
# Empty segments still launch programs, so a verify graph does not allow one for every row.
_MAX_VERIFY_SEGMENTS = 64
_NO_TOKEN = -1  # It is picked from logits that are not all finite.


class Step(Enum):
    PLAIN = "plain"  # No segment has draft nodes.
    VERIFY = "verify"


@dataclass(frozen=True)
class VerifyOutput:
    path: list[int]  # These draft nodes were accepted.
    token_ids: list[int]  # The bonus token follows the path's. A prefill chunk has none.
    logits: Tensor  # [segment.outputs, vocab], valid until the next pass.
    aux_hidden_states: Tensor  # [segment.rows, aux_layers, hidden], bf16, valid until then too.
    on_graph: bool
    broken_rows: Sequence[int] = ()  # These rows met NaN or overflow. They are in order.
    adjusted_logits: Tensor | None = None  # [tree outputs, vocab], after masks and penalties.


def read_path(segment: Segment, path: int, picks: Sequence[int]) -> tuple[list[int], list[int]]:
    """Returns the accepted nodes and the new tokens, from a node mask and each node's pick."""
    nodes, tree = nodes_in(path), segment.tree or NO_TREE
    accepted = [tree.token_ids[node - 1] for node in nodes[1:]]
    return nodes[1:], accepted + [picks[leaf] for leaf in nodes[-1:]]


def read_decisions(
    segment: Segment, path: int, picks: Sequence[int], flags: Sequence[int]
) -> tuple[list[int], list[int], list[int]]:
    """Returns the accepted nodes, the new tokens and the broken rows."""
    broken: list[int] = []
    if any(flags) or _NO_TOKEN in picks:
        root = segment.rows - segment.tree_outputs
        rows = zip([*range(segment.scored_rows), *range(root, segment.rows)], picks, strict=True)
        without_token = {row for row, pick in rows if pick == _NO_TOKEN}
        broken = [row for row, flag in enumerate(flags) if flag or row in without_token]
    return *read_path(segment, path, picks[segment.scored_rows :]), broken


class StepOutputs(NamedTuple):
    logits: Tensor
    # It has each segment's path, then each output's token, then whether each row's state is NaN.
    decisions: Tensor
    aux_hidden_states: Tensor  # [rows, aux_layers, hidden], bf16.


def run_step(engine: Engine, step: Step, batch: Batch, aux_layers: AuxLayers = ()) -> StepOutputs:
    """A CUDA graph captures this, so it never syncs with the host."""
    logits, states = engine.forward(batch, tuple(sorted({*aux_layers, len(engine.config.layers)})))
    picks = engine.ops.top_tokens(logits, batch.sampling, 1)[0].flatten()
    picks = picks.where(logits.sum(1).isfinite(), _NO_TOKEN)
    flags = states[-1][:, 0].isnan()  # The final norm spreads a NaN over its whole row.
    if step is Step.PLAIN:
        paths = batch.output_counts  # A count of 1 is also the mask of a path with only a root.
    else:
        paths = engine.ops.accept(batch, picks)
        engine.keep_paths(batch, paths)
    stacked = _new_states(engine, len(batch.token_ids), aux_layers)
    for index, state in enumerate(states[: len(aux_layers)]):
        stacked[:, index] = state
    return StepOutputs(logits, torch.cat([paths, picks, flags]), stacked)


def _new_states(engine: Engine, rows: int, aux_layers: AuxLayers) -> Tensor:
    shape = (rows, len(aux_layers), engine.config.hidden_size)
    return torch.empty(shape, dtype=torch.bfloat16, device=engine.device)


class Verifier:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        warm_up(engine, partial(run_step, engine, Step.VERIFY))
        # All graphs share one logits buffer. One for each would take gigabytes.
        rows = engine.options.max_cudagraph_capture_size if engine.capture else 0
        self._graph_logits = torch.empty((rows, engine.config.vocab_size), device=engine.device)
        self._capture(aux_layers=())

    def keep_aux_layers(self, layers: Sequence[int]) -> None:
        """Makes later passes also return these layers' hidden states, by recapturing the graphs.

        The set only grows, since another gateway may still need the earlier layers.
        """
        if not set(layers) <= set(self.aux_layers):
            with self._engine.ranks.together("keep_aux_layers", [*layers]):
                self._capture(tuple(sorted({*self.aux_layers, *layers})))

    def enable_graphs(self, is_enabled: bool) -> None:
        with self._engine.ranks.together("enable_graphs", is_enabled):
            self.graphs.is_enabled = is_enabled

    def _capture(self, aux_layers: AuxLayers) -> None:
        self.aux_layers = aux_layers
        self._graph_states = _new_states(self._engine, len(self._graph_logits), aux_layers)
        buckets = _buckets(self._engine.options.max_cudagraph_capture_size)
        self.graphs: Graphs[Step, StepOutputs] = Graphs(self._engine, buckets, self._graph_step)

    def verify(self, segments: Sequence[Segment]) -> list[VerifyOutput]:
        with self._engine.ranks.together("verify", segments):
            return self._verify(segments)

    def _verify(self, segments: Sequence[Segment]) -> list[VerifyOutput]:
        if bucket := self._bucket(segments):
            return self._run(segments, bucket)
        decoding = [each for each in segments if _is_decoding(each)]
        if not (bucket := self._bucket(decoding)):
            return self._run(segments, None)
        # The prefill chunks are what did not fit. Their pass is eager even if they would fit alone,
        # since a second replay would overwrite the first one's logits.
        decoded = iter(self._run(decoding, bucket))
        prefilled = iter(self._run([each for each in segments if not _is_decoding(each)], None))
        return [next(decoded if _is_decoding(each) else prefilled) for each in segments]

    def graph_status(self) -> target_pb2.Graphs:
        status = target_pb2.Graphs()
        for step, shape in self.graphs.shapes():
            (status.plain if step is Step.PLAIN else status.verify).append(shape)
        return status

    def _bucket(self, segments: Sequence[Segment]) -> Bucket[Step] | None:
        """A verify graph can also run a plain step."""
        plain = step_for(segments) is Step.PLAIN and self._fitting(Step.PLAIN, segments)
        return plain or self._fitting(Step.VERIFY, segments)

    def _fitting(self, step: Step, segments: Sequence[Segment]) -> Bucket[Step] | None:
        return self.graphs.fitting(step, segments)

    def _graph_step(self, step: Step, batch: Batch) -> StepOutputs:
        logits, decisions, states = run_step(self._engine, step, batch, self.aux_layers)
        return StepOutputs(
            self._graph_logits[: len(logits)].copy_(logits),
            decisions,
            self._graph_states[: len(states)].copy_(states),
        )

    def _run(self, segments: Sequence[Segment], bucket: Bucket[Step] | None) -> list[VerifyOutput]:
        if bucket:
            logits, decisions, states = self.graphs.replay(bucket, segments)
        else:
            batch = build_batch(segments, self._engine.device)
            logits, decisions, states = run_step(
                self._engine, step_for(segments), batch, self.aux_layers
            )

        values = decisions.tolist()  # This is the round's one copy to the host.
        picks = values[bucket.segments if bucket else len(segments) :]
        flags = values[-len(states) :]
        outputs, first_output, first_row = [], 0, 0
        for segment, path in zip(segments, values, strict=False):
            own = slice(first_output, first_output := first_output + segment.outputs)
            rows = slice(first_row, first_row := first_row + segment.rows)
            nodes, token_ids, broken = read_decisions(segment, path, picks[own], flags[rows])
            outputs.append(
                VerifyOutput(nodes, token_ids, logits[own], states[rows], bool(bucket), broken)
            )
        return outputs


def _is_decoding(segment: Segment) -> bool:
    return segment.tree is not None and len(segment.token_ids) == 1


def step_for(segments: Sequence[Segment]) -> Step:
    return Step.VERIFY if any(each.tree for each in segments) else Step.PLAIN


def _buckets(most_rows: int) -> list[Bucket[Step]]:
    large = range(2 * _LARGE_BUCKET_STEP, most_rows, _LARGE_BUCKET_STEP)
    sizes = [rows for rows in (*_SMALL_BUCKETS, *large) if rows < most_rows] + [most_rows]
    plain = [Bucket(Step.PLAIN, rows, rows, rows) for rows in sizes]
    return plain + [
        Bucket(Step.VERIFY, rows, min(rows, _MAX_VERIFY_SEGMENTS), rows)
        for rows in sizes
        if rows > 1
    ]
