"""Checks the items that a gateway sends and hands them to the drafter, all at once."""

import logging

from draftwire.errors import DeviceLost
from draftwire.ledger import Ledger, Refusal, SequenceKey
from draftwire.tree import MAX_DRAFT_NODES
from draftwire.v1 import common_pb2, draft_pb2
from draftwire_draft.drafters.interface import Drafter, DraftJob

logger = logging.getLogger(__name__)


class DraftWorker:
    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.ledger = Ledger(drafter.max_model_len, drafter.release)

    def load(self) -> common_pb2.WorkerLoad:
        load = self.drafter.load()
        load.sequences = len(self.ledger)
        return load

    def run(self, stream: int, request: draft_pb2.ProposeRequest) -> draft_pb2.ProposeResponse:
        lookups = self.ledger.look_up(stream, request.lookups, self.drafter.restore)
        response = draft_pb2.ProposeResponse(lookups=lookups)
        admitted: list[tuple[DraftJob, common_pb2.ItemOutcome]] = []
        seen: set[SequenceKey] = set()
        for item in request.items:
            key, outcome = SequenceKey(stream, item.update.sequence_id), response.outcomes.add()
            try:
                admitted.append((self._admit(key, item, seen), outcome))
            except Refusal as refusal:
                outcome.CopyFrom(self.ledger.refuse(key, refusal))
        if admitted:
            self._propose(admitted, response)
        response.load.CopyFrom(self.load())
        return response

    def _propose(
        self,
        admitted: list[tuple[DraftJob, common_pb2.ItemOutcome]],
        response: draft_pb2.ProposeResponse,
    ) -> None:
        try:
            trees = self.drafter.propose([job for job, _ in admitted])
        except DeviceLost:
            raise
        except Exception as error:
            logger.exception("a draft step failed")
            for job, outcome in admitted:
                outcome.CopyFrom(self.ledger.refuse(job.update.key, Refusal.failed(error)))
            return

        for (job, outcome), tree in zip(admitted, trees, strict=True):
            key, length = job.update.key, job.update.end
            outcome.CopyFrom(self.ledger.advance(key, length))
            if tree:
                response.proposals.add(
                    sequence_id=key.sequence_id, length=length, tree=tree.to_proto()
                )

    def _admit(
        self, key: SequenceKey, item: draft_pb2.ProposeItem, seen: set[SequenceKey]
    ) -> DraftJob:
        update = self.ledger.check(key, item.update, seen)
        if item.draw and not (item.vocab_size and update.sampling.temperature):
            raise Refusal.invalid("a draw needs a vocab_size, and a temperature above zero")
        job = DraftJob(update, item.node_budget, item.chain, item.vocab_size if item.draw else 0)
        if job.node_budget > MAX_DRAFT_NODES:
            raise Refusal.invalid(f"node_budget is at most {MAX_DRAFT_NODES}")
        if not self.drafter.reserve(job):
            raise Refusal.no_room()
        return job
