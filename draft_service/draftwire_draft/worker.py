"""Validates the gateways' items and runs them through the drafter as one batch."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from draftwire.errors import DeviceLost
from draftwire.v1 import common_pb2, draft_pb2
from draftwire.worker.sequence_table import (
    MAX_BATCH_ENTRIES,
    Refusal,
    SequenceKey,
    SequenceTable,
    refuse_oversized,
)
from draftwire.worker.version import PROTOCOL_VERSION
from draftwire_draft.interface import BorrowsTensors, Drafter, DraftJob, Thresholds
from draftwire_draft.jobs import JobReader

logger = logging.getLogger(__name__)

# This bounds one step's memory and time. A gateway stays well below it.
MAX_STEP_ROWS = 1 << 15
_ANY_TOKEN = 1 << 32


class _Admitted(NamedTuple):
    job: DraftJob
    outcome: common_pb2.ItemOutcome  # It and `response` are filled in after the step.
    response: draft_pb2.ProposeResponse


class DraftWorker:
    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._info = drafter.describe()  # Only the model thread may ask the drafter.
        self._info.max_model_len = drafter.max_model_len
        self._info.protocol_version = PROTOCOL_VERSION
        self._reader = JobReader(self._info)
        # Only a head knows its target's vocabulary. The others take any token.
        vocab_size = self._info.target_shape.vocab_size or _ANY_TOKEN
        self.sequences = SequenceTable(drafter.max_model_len, vocab_size, drafter.release)
        self._in_failed_batch: set[SequenceKey] = set()

    def describe(self) -> draft_pb2.DraftServiceInfoResponse:
        info = draft_pb2.DraftServiceInfoResponse(load=self._load())
        info.MergeFrom(self._info)
        return info

    def follow_target(self, folder: Path, numerics_id: str) -> None:
        if (
            isinstance(self._drafter, BorrowsTensors)
            and numerics_id != self._info.target_numerics_id
        ):
            self._drafter.follow_target(folder)
            self._info.target_numerics_id = numerics_id
            logger.info("following the target's weights in %r", str(folder))

    def fit_one_step(self, requests: Sequence[draft_pb2.ProposeRequest]) -> bool:
        if sum(len(request.items) for request in requests) > MAX_BATCH_ENTRIES:
            return False  # This comes first, so that a huge request is never iterated.
        return sum(_rows(item) for request in requests for item in request.items) <= MAX_STEP_ROWS

    def run(
        self, batches: Sequence[tuple[int, draft_pb2.ProposeRequest]]
    ) -> list[draft_pb2.ProposeResponse]:
        admitted: list[_Admitted] = []
        responses = [self._take(stream, request, admitted) for stream, request in batches]
        isolated = [each for each in admitted if each.job.update.key in self._in_failed_batch]
        others = [each for each in admitted if each.job.update.key not in self._in_failed_batch]
        for step in filter(None, [others, *([each] for each in isolated)]):
            self._propose(step)
        for response in responses:
            response.load.CopyFrom(self._load())
        return responses

    def _take(
        self, stream: int, request: draft_pb2.ProposeRequest, admitted: list[_Admitted]
    ) -> draft_pb2.ProposeResponse:
        """Adds the items that can run to `admitted`, and answers the rest."""
        if refused := refuse_oversized(
            items=request.items, lookups=request.lookups, releases=request.released_sequence_ids
        ):
            return draft_pb2.ProposeResponse(outcomes=[refused])
        restore = partial(self._drafter.restore, prompt_tokens=request.prompt_tokens)
        lookups = self.sequences.look_up(stream, request.lookups, restore)
        response = draft_pb2.ProposeResponse(lookups=lookups)
        thresholds = Thresholds(request.tokens_per_second, request.min_prob)
        seen: set[SequenceKey] = set()
        free_rows = MAX_STEP_ROWS
        for item in request.items[:]:
            key, outcome = SequenceKey(stream, item.update.sequence_id), response.outcomes.add()
            try:
                update = self.sequences.check(key, item.update, seen, free_rows)
                job = self._reader.read(update, item, thresholds)
                rows = _rows(item)
                if rows > free_rows or not self._drafter.reserve(job):
                    raise Refusal.no_room()
            except (Refusal, ValueError) as refusal:
                outcome.CopyFrom(self.sequences.refuse(key, refusal))
            else:
                admitted.append(_Admitted(job, outcome, response))
                free_rows -= rows
        return response

    def _load(self) -> common_pb2.WorkerLoad:
        load = self._drafter.load()
        load.sequences = len(self.sequences)
        return load

    def _propose(self, admitted: Sequence[_Admitted]) -> None:
        try:
            trees = self._drafter.propose([each.job for each in admitted])
        except DeviceLost:
            raise
        except Exception as error:
            logger.exception("a draft step failed")
            # Their KV may be half written, so they are released. When they come back each runs
            # alone, so that the one at fault cannot fail the others again.
            if len(admitted) > 1:
                self._in_failed_batch = {each.job.update.key for each in admitted}
            for job, outcome, _ in admitted:
                outcome.CopyFrom(self.sequences.refuse(job.update.key, Refusal.failed(error)))
            return

        for (job, outcome, response), tree in zip(admitted, trees, strict=True):
            key, length = job.update.key, job.update.end
            self._in_failed_batch.discard(key)
            outcome.CopyFrom(self.sequences.advance(key, length))
            if tree:
                proposal = response.proposals.add(sequence_id=key.sequence_id, length=length)
                tree.write_to(proposal.tree)


def _rows(item: draft_pb2.ProposeItem) -> int:
    return len(item.update.token_ids) + item.node_budget
