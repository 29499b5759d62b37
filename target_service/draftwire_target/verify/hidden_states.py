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
from draftwire_target.verify.adapter_slots import AdapterSlots
from draftwire_target.verify.recompute import Recomputer
from draftwire_target.verify.step import Verifier, VerifyOutput

_HEADER_ROOM = 16  # The field's tag and length fit in this, which keeps the rows aligned.
# Prompts' rows ride in a response up to this total. More would hold up its tokens for milliseconds.
_MAX_INLINE_PROMPT_BYTES = 4 << 20


class HiddenStateReader:
    """Reads the hidden states for one request and its response."""

    def __init__(self, engine: Engine, verifier: Verifier, spec: common_pb2.AuxSpec) -> None:
        """Raises ValueError if the model has no such layers."""
        self._engine, self._verifier, self._spec = engine, verifier, spec
        self._row_bytes = row_bytes(spec, engine.config.shape())
        for layer in spec.kv_layers:
            if not isinstance(engine.config.page_layouts[layer], KvShape | Sliding):
                raise ValueError(f"kv_layers names layer {layer}, which caches no keys and values")
        self._spare_rows = MAX_HIDDEN_STATE_BYTES // self._row_bytes
        self._spare_prompt_rows = _MAX_INLINE_PROMPT_BYTES // self._row_bytes
        verifier.keep_aux_layers(spec.state_layers)

    def fits_inline(self, segment: Segment) -> bool:
        """Takes room in the response. A decode always fits, since the next tree needs its rows."""
        if (rows := len(segment.token_ids) - 1) > self._spare_prompt_rows:
            return False
        self._spare_prompt_rows -= rows
        return True

    def write(
        self, wanted: Sequence[tuple[Segment, VerifyOutput, common_pb2.AuxHiddenStates]]
    ) -> None:
        """Fills in each message from the latest pass, with one wait for the device."""
        staged = []
        for segment, output, message in wanted:
            if (count := len(segment.token_ids) + len(output.path)) <= self._spare_rows:
                self._spare_rows -= count
                message.start = segment.start
                staged.append((message, _stage(self.gather(segment, output))))
        if staged:
            synchronize(self._engine.device)
        for message, encoded in staged:
            message.MergeFromString(encoded)  # type: ignore[arg-type]

    def recompute(
        self,
        stream: int,
        ranges: Sequence[target_pb2.TokenRange],
        most_rows: int,
        recomputer: Recomputer,
        adapters: AdapterSlots,
    ) -> list[common_pb2.AuxHiddenStates]:
        pool, spare_rows = self._engine.pool, min(most_rows, self._spare_rows)
        messages = [common_pb2.AuxHiddenStates() for _ in ranges]
        running, rebuilding = [], set()
        for wanted, message in zip(ranges, messages, strict=True):
            key = SequenceKey(stream, wanted.sequence_id)
            end = min(wanted.end, len(pool.tokens_of(key)))
            if key in rebuilding or not 0 < end - wanted.start <= spare_rows:
                continue
            if segment := recomputer.segment(key, wanted.start, end, spare_rows):
                spare_rows -= segment.rows
                running.append((key, segment, wanted.start - segment.start, message))
                if segment.writes_kv:
                    rebuilding.add(key)
        for together in adapters.passes(running, lambda each: each[0]):
            keys, segments, _, _ = zip(*together, strict=True)
            placed = zip(segments, adapters.place(keys), strict=True)
            outputs = self._verifier.verify([replace(x, lora_slot=slot) for x, slot in placed])
            results = []
            for (_, segment, unwanted, message), output in zip(together, outputs, strict=True):
                if unwanted < segment.rows:
                    results.append((*_without_rows(segment, output, unwanted), message))
            self.write(results)
            for key, segment in zip(keys, segments, strict=True):
                recomputer.commit(key, segment)
        return messages

    def gather(self, segment: Segment, output: VerifyOutput) -> Tensor:
        """Returns a new tensor of [committed and accepted rows, values]."""
        committed, aux_layers = len(segment.token_ids), self._verifier.aux_layers
        # These are slices, since indexing by a list would upload it and wait.
        accepted = (output.aux_hidden_states[committed - 1 + node, None] for node in output.path)
        states = torch.cat([output.aux_hidden_states[:committed], *accepted])
        parts = [states[:, aux_layers.index(layer)] for layer in self._spec.state_layers]
        # The accepted nodes' KV is in position order by now.
        positions = range(segment.start, segment.start + len(states))
        for layer in self._spec.kv_layers:
            parts.append(self._engine.read_kv(layer, segment.pages, positions, segment.rank))
        return torch.cat(parts, dim=1)


def _stage(rows: Tensor) -> memoryview:
    """Starts to copy rows to pinned memory, as a serialized AuxHiddenStates.

    Protobuf parses that in one copy. Setting the field would take two, since it accepts only bytes.
    """
    header = field_header(common_pb2.AuxHiddenStates.ROWS_FIELD_NUMBER, rows.nbytes)
    host = torch.empty(_HEADER_ROOM + rows.nbytes, dtype=torch.uint8, pin_memory=rows.is_cuda)
    host[_HEADER_ROOM:].copy_(rows.view(torch.uint8).flatten(), non_blocking=True)
    encoded = host[_HEADER_ROOM - len(header) :].numpy().data
    encoded[: len(header)] = header
    return encoded


def _without_rows(
    segment: Segment, output: VerifyOutput, leading: int
) -> tuple[Segment, VerifyOutput]:
    rest = replace(segment, start=segment.start + leading, token_ids=segment.token_ids[leading:])
    return rest, replace(output, aux_hidden_states=output.aux_hidden_states[leading:])
