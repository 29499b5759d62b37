"""Lays a pass's segments out as a Batch, in one buffer that is uploaded to the device."""

import math
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire_engine.batch import NO_SLOT, NOT_FORCED, Batch, Sampling, Segment
from draftwire_engine.kv_layouts.pages import NULL_PAGE, PAGE_TOKENS, PageTable, window_pages


class BatchShape(NamedTuple):
    rows: int
    segments: int
    outputs: int
    pages: int
    has_window_group: bool = False

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "BatchShape":
        return cls(
            sum(each.rows for each in segments),
            len(segments),
            sum(each.outputs for each in segments),
            sum(len(each.pages) for each in segments),
            bool(segments) and isinstance(segments[0].pages, PageTable),
        )


# Each column has a dimension and a padding. A padded row has no slot, so it writes no KV, and a
# padded segment has no rows. Columns that change in every pass come first, to keep uploads short.
_COLUMNS = {
    "token_ids": ("rows", 0),
    "positions": ("rows", 0),
    "slots": ("rows", NO_SLOT),
    "window_slots": ("rows", NO_SLOT),
    "tree_starts": ("rows", 0),
    "pick_positions": ("outputs", 0),
    "ancestors": ("rows", 1),
    "page_starts": ("rows", 0),
    "row_starts": ("segments", 0),
    "row_counts": ("segments", 0),
    "output_starts": ("segments", 0),
    "output_counts": ("segments", 0),
    "forced_depths": ("segments", NOT_FORCED),
    "output_rows": ("outputs", 0),
    "lora_slots": ("rows", NO_SLOT),
}
# An output's options are packed in the order of Sampling's fields.
_OPTIONS = struct.Struct("dqddQ")
_OPTION_COLUMNS = ("temperatures", "top_ks", "top_ps", "gaps", "seeds")
_PADDING_OPTIONS = _OPTIONS.pack(0, 0, 1, 0, 0)


class BatchBuffer:
    """A batch whose tensors are views of one buffer. A graph keeps one, and refills it each pass.

    `fill` compares its inputs with the last ones, and writes and uploads only what changed. So
    nothing else may write to the batch's tensors.
    """

    def __init__(
        self,
        shape: BatchShape,
        device: torch.device,
        longest_chunk: int = 0,
        longest_table: int | None = None,
    ) -> None:
        lengths = {name: getattr(shape, dimension) for name, (dimension, _) in _COLUMNS.items()}
        lengths |= dict.fromkeys(_OPTION_COLUMNS, shape.outputs) | {"pages": shape.pages}
        if shape.has_window_group:
            lengths["window_pages"] = shape.pages
        else:
            del lengths["window_slots"]
        spans, size = {}, 0
        for name, length in lengths.items():
            spans[name] = slice(size, size + length)
            size += length + length % 2  # Triton compiles anew for each alignment below 16 bytes.
        self._shape, self._spans = shape, spans
        self._host = np.zeros(size, np.int64)
        host = torch.from_numpy(self._host)
        self._device = _device_buffer(host, device)
        self._is_shared = self._device is host
        # These record what the last fill wrote. A page table is kept with its place in `pages`.
        self._columns: dict[str, list[int]] = {}
        self._options = b""
        self._tables: dict[str, list[tuple[int, list[int]]]] = {}
        # It stays false after a fill that raised, so the next uploads everything.
        self._is_current = False

        views = {name: self._device[span] for name, span in spans.items()}
        sampling = Sampling(
            temperatures=views.pop("temperatures").view(torch.float64),
            top_ks=views.pop("top_ks"),
            top_ps=views.pop("top_ps").view(torch.float64),
            gaps=views.pop("gaps").view(torch.float64),
            seeds=views.pop("seeds"),
            positions=views.pop("pick_positions"),
        )
        self.batch = Batch(
            **views,
            sampling=sampling,
            longest_table=longest_table or shape.pages,
            longest_chunk=longest_chunk,
        )

    def fill(self, segments: Sequence[Segment]) -> None:
        """It does not wait for the device. The upload is ordered on the current stream."""
        was_current, self._is_current = self._is_current, False
        if not was_current:
            self._columns, self._options, self._tables = {}, b"", {}
        page_starts = self._page_starts(segments)
        columns, options = _inputs(segments, page_starts)
        new_pages = self._write_tables("pages", [each.pages for each in segments], page_starts)
        if self._shape.has_window_group:
            columns["window_slots"] = [slot for each in segments for slot in _window_slots(each)]
            tables = [window_pages(each.pages) for each in segments]
            new_pages += self._write_tables("window_pages", tables, page_starts)
        else:
            del columns["window_slots"]
        end = max(self._write_columns(columns), self._write_options(options))
        if not was_current:
            end, new_pages = len(self._host), []
        if not self._is_shared:
            self._upload(end, new_pages)
        self._is_current = True

    def _upload(self, end: int, new_pages: list[tuple[int, int]]) -> None:
        if end:
            self._device[:end].copy_(self._staged(self._host[:end]), non_blocking=True)
        if new_pages:
            # These are scattered, and one kernel is cheaper than a copy for each table.
            places = np.concatenate([np.arange(*each) for each in new_pages])
            staged = self._staged(np.stack([places, self._host[places]]))
            self._device.index_copy_(0, *staged.to(self._device.device, non_blocking=True))

    def _staged(self, words: NDArray[np.int64]) -> torch.Tensor:
        """Makes a pinned copy for each upload, so that a later fill cannot overwrite one in flight.

        Torch's caching host allocator reuses a block only once the copies from it have finished.
        """
        tensor = torch.from_numpy(words)
        return tensor.pin_memory() if self._device.is_cuda else tensor

    def _page_starts(self, segments: Sequence[Segment]) -> Sequence[int]:
        """Tables get equal shares of `pages` if they all fit, so that one can grow in place."""
        lengths = [len(each.pages) for each in segments]
        share = self._shape.pages // max(self._shape.segments, 1)
        if max(lengths, default=0) <= share:
            lengths = [share] * len(lengths)
        return list(accumulate(lengths, initial=0))[:-1]

    def _write_columns(self, columns: dict[str, list[int]]) -> int:
        """Returns where in the buffer the last changed column ends, or zero."""
        end = 0
        for name, values in columns.items():
            if values != (last := self._columns.get(name)):
                column, end = self._host[self._spans[name]], self._spans[name].stop
                column[: len(values)] = values
                if len(values) < len(column if last is None else last):
                    column[len(values) :] = _COLUMNS[name][1]
        self._columns = columns
        return end

    def _write_options(self, options: bytes) -> int:
        """Returns where in the buffer the options end if they changed, or zero."""
        outputs = self._shape.outputs
        options += _PADDING_OPTIONS * (outputs - len(options) // _OPTIONS.size)
        if options == self._options:
            return 0
        self._options = options
        start, end = self._spans[_OPTION_COLUMNS[0]].start, self._spans["pages"].start
        columns = self._host[start:end].reshape(len(_OPTION_COLUMNS), -1)
        columns[:, :outputs] = np.frombuffer(options, np.int64).reshape(-1, len(columns)).T
        return end

    def _write_tables(
        self, name: str, wanted: Sequence[Sequence[int]], starts: Sequence[int]
    ) -> list[tuple[int, int]]:
        """Returns the ranges of the buffer that changed."""
        changed, tables, base = [], self._tables.setdefault(name, []), self._spans[name].start
        tables[len(wanted) :] = []
        tables += [(0, [])] * (len(wanted) - len(tables))
        for index, (pages, start) in enumerate(zip(wanted, starts, strict=True)):
            last_start, last = tables[index]
            if start == last_start and pages == last:
                continue
            pages = list(pages)  # The page pool changes its own list in place.
            kept = min(len(pages), len(last))
            if start != last_start or pages[:kept] != last[:kept]:
                kept = 0
            if kept < len(pages):
                first, end = base + start + kept, base + start + len(pages)
                self._host[first:end] = pages[kept:]
                changed.append((first, end))
            tables[index] = start, pages
        return changed


def build_batch(segments: Sequence[Segment], device: torch.device) -> Batch:
    """Returns a batch of just the size needed, for an eager pass."""
    has_nodes = any(each.tree for each in segments)
    longest_chunk = 0 if has_nodes else max(each.rows for each in segments)
    longest_table = max(len(each.pages) for each in segments)
    buffer = BatchBuffer(BatchShape.of(segments), device, longest_chunk, longest_table)
    buffer.fill(segments)
    return buffer.batch


def _device_buffer(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    return host if device.type == "cpu" else torch.empty_like(host, device=device)


def _window_slots(segment: Segment) -> list[int]:
    """Rows in the middle of a recurrent layer's chunk have no page, and so no slot."""
    pages, first = window_pages(segment.pages), segment.start + segment.skipped_rows
    return [
        page * PAGE_TOKENS + entry % PAGE_TOKENS
        if segment.writes_kv and (page := pages[entry // PAGE_TOKENS]) != NULL_PAGE
        else NO_SLOT
        for entry in range(first, first + segment.rows)
    ]


def _inputs(
    segments: Sequence[Segment], page_starts: Sequence[int]
) -> tuple[dict[str, list[int]], bytes]:
    """Returns the values of _COLUMNS, and each output's packed _OPTIONS, without padding."""
    columns: dict[str, list[int]] = {name: [] for name in _COLUMNS}
    options = []
    for segment, page_start in zip(segments, page_starts, strict=True):
        tree, pages, scored = segment.tree, segment.pages, segment.scored_rows
        first_row, root = len(columns["slots"]), segment.start + len(segment.token_ids) - 1
        token_ids, ancestors = [*segment.token_ids], [1] * len(segment.token_ids)
        positions = tree_starts = [*range(segment.start, root + 1)]
        nodes = 0 if tree is None else len(tree.token_ids)
        if tree is not None and nodes:
            masks = tree.ancestor_masks()[1:]
            token_ids += tree.token_ids
            ancestors += masks
            positions = positions + [root - 1 + mask.bit_count() for mask in masks]
            tree_starts = tree_starts + [root] * nodes
        if skipped := segment.skipped_rows:
            token_ids, ancestors = token_ids[skipped:], ancestors[skipped:]
            positions, tree_starts = positions[skipped:], tree_starts[skipped:]
        rows = len(token_ids)
        outputs = 0 if tree is None else min(1 + nodes, rows)

        columns["token_ids"] += token_ids
        columns["positions"] += positions
        columns["tree_starts"] += tree_starts
        columns["ancestors"] += ancestors
        columns["page_starts"] += [page_start] * rows
        columns["lora_slots"] += [segment.lora_slot] * rows
        columns["slots"] += (
            [
                pages[entry // PAGE_TOKENS] * PAGE_TOKENS + entry % PAGE_TOKENS
                for entry in range(segment.start + skipped, root + 1 + nodes)
            ]
            if segment.writes_kv
            else [NO_SLOT] * rows
        )
        columns["row_starts"].append(first_row)
        columns["row_counts"].append(rows)
        columns["output_starts"].append(len(columns["output_rows"]) + scored)
        columns["output_counts"].append(outputs)
        columns["forced_depths"].append(segment.forced_depth)

        sampling, ahead = segment.sampling, 1 + segment.shift
        gap = -sampling.temperature * math.log(sampling.min_p) if sampling.min_p else math.inf
        others = sampling.top_k, sampling.top_p, gap, sampling.seed
        if scored:
            columns["output_rows"] += range(first_row, first_row + scored)
            columns["pick_positions"] += [0] * scored
            options.append(_OPTIONS.pack(0, *others) * scored)
        columns["output_rows"] += range(first_row + rows - outputs, first_row + rows)
        columns["pick_positions"] += [each + ahead for each in positions[rows - outputs :]]
        options.append(_OPTIONS.pack(sampling.temperature, *others) * outputs)
    return columns, b"".join(options)
