"""Gathers what a drafter's head reads of the target: states, and some layers' KV."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draftwire.hidden_states import MAX_HIDDEN_STATE_BYTES, field_header, row_bytes
from draftwire.v1 import common_pb2, target_pb2
from draftwire.worker.sequence_table import SequenceKey
from draftwire_engine.batch import Segment
from draftwire_engine.engine import Engine
from draftwire_engine.kv_layouts.pages import KvShape, Sliding
from draftwire_engine.platform.device import synchronize
from draftwire_target.verify.recompute import Replays
from draftwire_target.verify.step import Verifier, VerifyOutput

_HEADER_ROOM = 16  # For the tag and the length of Features.rows. It keeps the rows aligned.


class HiddenStateReader:
    """For one request and its response."""

    def __init__(self, engine: Engine, verifier: Verifier, spec: common_pb2.FeatureSpec) -> None:
        """Raises ValueError if the model has no such features."""
        self._engine, self._verifier, self._spec = engine, verifier, spec
        self._row_bytes = row_bytes(spec, engine.config.shape())
        for layer in spec.kv_layers:
            if not isinstance(engine.config.page_layouts[layer], KvShape | Sliding):
                raise ValueError(f"kv_layers names layer {layer}, which caches no keys and values")
        self._spare_rows = MAX_HIDDEN_STATE_BYTES // self._row_bytes
        verifier.keep_aux_layers(spec.state_layers)

    def write(self, wanted: Sequence[tuple[Segment, VerifyOutput, common_pb2.Features]]) -> None:
        """Fills in each message from the latest pass, with one wait for the device."""
        staged = []
        for segment, output, message in wanted:
            if (count := len(segment.token_ids) + len(output.path)) <= self._spare_rows:
                self._spare_rows -= count
                message.start = segment.start
                staged.append((message, _stage(self._gather(segment, output))))
        if staged:
            synchronize(self._engine.device)
        for message, encoded in staged:
            message.MergeFromString(encoded)  # type: ignore[arg-type]

    def recompute(
        self, stream: int, recalls: Sequence[target_pb2.Recall], most_rows: int, replays: Replays
    ) -> list[common_pb2.Features]:
        pool, spare_rows = self._engine.pool, min(most_rows, self._spare_rows)
        messages = [common_pb2.Features() for _ in recalls]
        running, replaying = [], set()
        for recall, message in zip(recalls, messages, strict=True):
            key = SequenceKey(stream, recall.sequence_id)
            end = min(recall.end, len(pool.tokens_of(key)))
            if key in replaying or not 0 < end - recall.start <= spare_rows:
                continue
            if segment := replays.segment(key, recall.start, end, spare_rows):
                spare_rows -= segment.rows
                running.append((key, segment, recall.start - segment.start, message))
                if segment.writes_kv:
                    replaying.add(key)
        if running:
            outputs = self._verifier.verify([segment for _, segment, _, _ in running])
            self.write(
                [
                    (*_without_rows(segment, output, unwanted), message)
                    for (_, segment, unwanted, message), output in zip(
                        running, outputs, strict=True
                    )
                    if unwanted < segment.rows
                ]
            )
            for key, segment, _, _ in running:
                replays.commit(key, segment)
        return messages

    def _gather(self, segment: Segment, output: VerifyOutput) -> Tensor:
        """[committed and accepted rows, values]"""
        committed, aux_layers = len(segment.token_ids), self._verifier.aux_layers
        # Slices, since indexing by a list would upload it and wait.
        accepted = (output.states[committed - 1 + node, None] for node in output.path)
        states = torch.cat([output.states[:committed], *accepted])
        parts = [states[:, aux_layers.index(layer)] for layer in self._spec.state_layers]
        # The accepted nodes' KV is in position order by now.
        positions = range(segment.start, segment.start + len(states))
        for layer in self._spec.kv_layers:
            parts.append(self._engine.read_kv(layer, segment.pages, positions, segment.rank))
        return torch.cat(parts, dim=1)


def _stage(rows: Tensor) -> memoryview:
    """Starts to copy rows to pinned memory, as a serialized Features.

    Protobuf parses that in one copy. Setting the field would take two, since it accepts only bytes.
    """
    header = field_header(common_pb2.Features.ROWS_FIELD_NUMBER, rows.nbytes)
    host = torch.empty(_HEADER_ROOM + rows.nbytes, dtype=torch.uint8, pin_memory=rows.is_cuda)
    host[_HEADER_ROOM:].copy_(rows.view(torch.uint8).flatten(), non_blocking=True)
    encoded = host[_HEADER_ROOM - len(header) :].numpy().data
    encoded[: len(header)] = header
    return encoded


def _without_rows(
    segment: Segment, output: VerifyOutput, leading: int
) -> tuple[Segment, VerifyOutput]:
    rest = replace(segment, start=segment.start + leading, token_ids=segment.token_ids[leading:])
    return rest, replace(output, states=output.states[leading:])
