"""CUDA graphs of a step: one for each bucket of batch sizes, over static input buffers."""

import logging
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from draftwire.errors import DeviceLost
from draftwire.tree import MAX_DRAFT_NODES
from draftwire.v1 import common_pb2
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.batch_buffer import BatchBuffer, BatchShape
from draftwire_engine.engine import Runtime
from draftwire_engine.kv_layouts.pages import pages_for
from draftwire_engine.parallel.ranks import Ranks
from draftwire_engine.platform.device import Outputs, synchronize

logger = logging.getLogger(__name__)

RETRY_SECONDS = 30.0

Kind = TypeVar("Kind")


@dataclass(frozen=True)
class Bucket(Generic[Kind]):
    """A capture size. A smaller batch of the same kind is padded up to it."""

    kind: Kind
    rows: int
    segments: int
    outputs: int


class Graphs(Generic[Kind, Outputs]):
    """A graph for each bucket that could be captured. On a device without graphs it is empty."""

    def __init__(
        self,
        engine: Runtime[object],
        buckets: Sequence[Bucket[Kind]],
        step: Callable[[Kind, Batch], Outputs],
    ) -> None:
        self._engine = engine
        self._step = step
        self._buckets = sorted(buckets, key=lambda bucket: bucket.rows) if engine.capture else []
        self._graphs: dict[Bucket[Kind], tuple[BatchBuffer, Callable[[], Outputs]]] = {}
        self._short_of_memory: list[Bucket[Kind]] = []
        self._retry_at = 0.0
        self.is_enabled = True  # While it is false, no graph counts as captured.
        if engine.ranks.group.size > 1:
            weakref.finalize(self, _free_graphs, self._graphs, engine.ranks)
        self._capture(self._buckets)

    @property
    def captured(self) -> int:
        return len(self._graphs)

    def fitting(self, kind: Kind, segments: Sequence[Segment]) -> Bucket[Kind] | None:
        """Returns the smallest captured bucket that takes the segments."""
        if not (self._graphs and segments and self.is_enabled):
            return None
        needed = BatchShape.of(segments)
        fits = (
            bucket
            for bucket in self._buckets
            if bucket.kind == kind
            and bucket.rows >= needed.rows
            and bucket.segments >= needed.segments
            and bucket.outputs >= needed.outputs
            and bucket in self._graphs
        )
        return next(fits, None)

    def replay(self, bucket: Bucket[Kind], segments: Sequence[Segment]) -> Outputs:
        """The outputs have the bucket's size, and last until the next replay."""
        buffer, replay = self._graphs[bucket]
        buffer.fill(segments)
        return self._engine.ranks.replay(replay)

    def shapes(self) -> Iterator[tuple[Kind, common_pb2.GraphShape]]:
        for bucket in self._buckets:
            size = {"rows": bucket.rows, "sequences": bucket.segments}
            captured = self.is_enabled and bucket in self._graphs
            yield bucket.kind, common_pb2.GraphShape(**size, captured=captured)

    def retry_captures(self) -> None:
        """Retries the captures that ran out of memory. Call it only when the worker is idle."""
        if self._short_of_memory and time.monotonic() >= self._retry_at:
            self._capture(self._short_of_memory)

    def _capture(self, buckets: Sequence[Bucket[Kind]]) -> None:
        # The largest goes first, so that the smaller ones reuse its memory in the shared pool.
        failures: dict[Bucket[Kind], str] = {}
        self._short_of_memory = []
        for bucket in sorted(buckets, key=lambda bucket: -bucket.rows):
            try:
                self._graphs[bucket] = self._capture_one(bucket)
            except Exception as error:
                synchronize(self._engine.device)
                failures[bucket] = f"{type(error).__name__}: {error}".partition("\n")[0]
                if self._engine.ranks.group.size > 1:  # Other ranks may be stuck in a collective.
                    raise DeviceLost(
                        f"could not capture a graph of {bucket.rows} rows ({failures[bucket]}); "
                        "lower --max-cudagraph-capture-size or pass --enforce-eager"
                    ) from error
                if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                    self._short_of_memory.append(bucket)
        self._retry_at = time.monotonic() + RETRY_SECONDS
        if failures:
            smallest, cause = next(reversed(failures.items()))
            logger.warning(
                "could not capture %d of %d graphs, the smallest of %d rows: %s",
                len(failures),
                len(self._buckets),
                smallest.rows,
                cause,
            )

    def _capture_one(self, bucket: Bucket[Kind]) -> tuple[BatchBuffer, Callable[[], Outputs]]:
        engine = self._engine
        assert engine.capture
        table = pages_for(engine.max_model_len + MAX_DRAFT_NODES)
        sizes = bucket.rows, bucket.segments, bucket.outputs, bucket.segments * table
        shape = BatchShape(*sizes, engine.cache.has_window_group)
        buffer = BatchBuffer(shape, engine.device, longest_table=table)
        buffer.fill([])  # The batch is all padding, so capturing touches no KV.
        return buffer, engine.capture(partial(self._step, bucket.kind, buffer.batch))


def _free_graphs(graphs: dict[Any, Any], ranks: Ranks) -> None:
    """Runs at collection or at exit. Destroying an NCCL communicator blocks while a graph holds its
    collectives, so `ranks` is passed only to keep the process group alive until here."""
    graphs.clear()
