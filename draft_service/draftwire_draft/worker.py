"""Checks the items that gateways send and hands them to the drafter, all at once."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from draftwire.errors import DeviceLost
from draftwire.ledger import Ledger, Refusal, SequenceKey
from draftwire.v1 import common_pb2, draft_pb2
from draftwire_draft.drafters.interface import Drafter, DraftJob, DraftsAhead, Price, Trees
from draftwire_draft.jobs import read_job

logger = logging.getLogger(__name__)


class _Admitted(NamedTuple):
    job: DraftJob
    outcome: common_pb2.ItemOutcome  # To be filled in, as is the response with its trees.
    response: draft_pb2.ProposeResponse


class DraftWorker:
    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._forecaster = drafter if isinstance(drafter, DraftsAhead) else None
        self.ledger = Ledger(drafter.max_model_len, drafter.release)
        self._info = drafter.describe()  # Here, on the thread that has the device.
        self._info.max_model_len = drafter.max_model_len or 0
        self._info.drafts_ahead = self._forecaster is not None
        self._suspects: set[SequenceKey] = set()  # Of the latest step that failed.

    def describe(self) -> draft_pb2.DraftServiceInfoResponse:
        info = draft_pb2.DraftServiceInfoResponse(load=self._load())
        info.MergeFrom(self._info)
        return info

    def fit_one_step(self, requests: Sequence[draft_pb2.ProposeRequest]) -> bool:
        """Trees that a round waits for do not wait for those that are drafted ahead."""
        return len({each.items[0].HasField("ahead") for each in requests}) == 1

    def run(
        self, batches: Sequence[tuple[int, draft_pb2.ProposeRequest]]
    ) -> list[draft_pb2.ProposeResponse]:
        admitted: list[_Admitted] = []
        responses = [self._take(stream, request, admitted) for stream, request in batches]
        suspects = [each for each in admitted if each.job.update.key in self._suspects]
        others = [each for each in admitted if each.job.update.key not in self._suspects]
        for step in filter(None, [others, *([each] for each in suspects)]):
            self._propose(step)
        for response in responses:
            response.load.CopyFrom(self._load())
        return responses

    def _take(
        self, stream: int, request: draft_pb2.ProposeRequest, admitted: list[_Admitted]
    ) -> draft_pb2.ProposeResponse:
        """Answers all but the items that can run, which it adds to `admitted`."""
        lookups = self.ledger.look_up(stream, request.lookups, self._drafter.restore)
        response = draft_pb2.ProposeResponse(lookups=lookups)
        price = Price(request.tokens_per_second, request.least_chance, request.spare_seconds)
        seen: set[SequenceKey] = set()
        for item in request.items:
            key, outcome = SequenceKey(stream, item.update.sequence_id), response.outcomes.add()
            try:
                job = read_job(self.ledger.check(key, item.update, seen), item, price)
                self._admit(job)
            except Refusal as refusal:
                outcome.CopyFrom(self.ledger.refuse(key, refusal))
            else:
                admitted.append(_Admitted(job, outcome, response))
        return response

    def _load(self) -> common_pb2.WorkerLoad:
        load = self._drafter.load()
        load.sequences = len(self.ledger)
        return load

    def _admit(self, job: DraftJob) -> None:
        if job.ahead and not self._forecaster:
            raise Refusal.invalid(f"{self._info.drafter} does not draft ahead")
        if not self._drafter.reserve(job):
            raise Refusal.no_room()

    def _propose(self, admitted: Sequence[_Admitted]) -> None:
        try:
            proposed = self._trees([each.job for each in admitted])
        except DeviceLost:
            raise
        except Exception as error:
            logger.exception("a draft step failed")
            # Their state may be half written, so they start again, and then each runs alone.
            if len(admitted) > 1:
                self._suspects = {each.job.update.key for each in admitted}
            for job, outcome, _ in admitted:
                outcome.CopyFrom(self.ledger.refuse(job.update.key, Refusal.failed(error)))
            return

        for (job, outcome, response), trees in zip(admitted, proposed, strict=True):
            key, length = job.update.key, job.update.end
            self._suspects.discard(key)
            outcome.CopyFrom(self.ledger.advance(key, length))
            for assumed, tree in trees.items():
                if tree or assumed:
                    response.proposals.add(
                        sequence_id=key.sequence_id,
                        length=length + len(assumed),
                        assumed_token_ids=assumed,
                        tree=tree.to_proto(),
                    )

    def _trees(self, jobs: Sequence[DraftJob]) -> list[Trees]:
        now, ahead = [job for job in jobs if not job.ahead], [job for job in jobs if job.ahead]
        trees = iter(self._drafter.propose(now) if now else ())
        foreseen = iter(self._forecaster.propose_ahead(ahead) if ahead and self._forecaster else ())
        return [next(foreseen) if job.ahead else {(): next(trees)} for job in jobs]
