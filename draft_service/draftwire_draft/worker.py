"""Checks the items that a gateway sends and hands them to the drafter, all at once."""

import logging
from collections.abc import Sequence

from draftwire.errors import DeviceLost
from draftwire.ledger import Ledger, Refusal, SequenceKey
from draftwire.v1 import common_pb2, draft_pb2
from draftwire_draft.drafters.interface import Drafter, DraftJob, DraftsAhead, Price, Trees
from draftwire_draft.jobs import read_job

logger = logging.getLogger(__name__)


class DraftWorker:
    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._forecaster = drafter if isinstance(drafter, DraftsAhead) else None
        self.ledger = Ledger(drafter.max_model_len, drafter.release)
        self._info = drafter.describe()  # Here, on the thread that has the device.
        self._info.max_model_len = drafter.max_model_len or 0
        self._info.drafts_ahead = self._forecaster is not None

    def describe(self) -> draft_pb2.DraftServiceInfoResponse:
        info = draft_pb2.DraftServiceInfoResponse(load=self._load())
        info.MergeFrom(self._info)
        return info

    def run(self, stream: int, request: draft_pb2.ProposeRequest) -> draft_pb2.ProposeResponse:
        lookups = self.ledger.look_up(stream, request.lookups, self._drafter.restore)
        response = draft_pb2.ProposeResponse(lookups=lookups)
        price = Price(request.tokens_per_second, request.least_chance, request.spare_seconds)
        admitted: list[tuple[DraftJob, common_pb2.ItemOutcome]] = []
        seen: set[SequenceKey] = set()
        for item in request.items:
            key, outcome = SequenceKey(stream, item.update.sequence_id), response.outcomes.add()
            try:
                job = read_job(self.ledger.check(key, item.update, seen), item, price)
                self._admit(job)
            except Refusal as refusal:
                outcome.CopyFrom(self.ledger.refuse(key, refusal))
            else:
                admitted.append((job, outcome))
        if admitted:
            self._propose(admitted, response)
        response.load.CopyFrom(self._load())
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

    def _propose(
        self,
        admitted: list[tuple[DraftJob, common_pb2.ItemOutcome]],
        response: draft_pb2.ProposeResponse,
    ) -> None:
        try:
            proposed = self._trees([job for job, _ in admitted])
        except DeviceLost:
            raise
        except Exception as error:
            logger.exception("a draft step failed")
            for job, outcome in admitted:
                outcome.CopyFrom(self.ledger.refuse(job.update.key, Refusal.failed(error)))
            return

        for (job, outcome), trees in zip(admitted, proposed, strict=True):
            key, length = job.update.key, job.update.end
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
