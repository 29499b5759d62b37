"""Forms each pass from the items that a gateway sends, and owns their KV."""

import logging
from dataclasses import dataclass, replace

from draftwire.ledger import Ledger, Refusal, SequenceKey, Update
from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2, target_pb2
from draftwire_engine.batch import Segment
from draftwire_engine.device import synchronize
from draftwire_engine.engine import Engine
from draftwire_target.simulation import SimulatedAcceptance
from draftwire_target.step import Verdict, Verifier

logger = logging.getLogger(__name__)

MAX_TOP_LOGITS = 64


@dataclass(frozen=True)
class _Admitted:
    update: Update
    segment: Segment
    top_logits: int
    result: target_pb2.VerifyResult  # To be filled in.


class TargetWorker:
    def __init__(
        self, engine: Engine, max_pass_rows: int, simulation: SimulatedAcceptance | None
    ) -> None:
        self.engine = engine
        self.verifier = Verifier(engine)
        self._simulation = simulation
        self.max_pass_rows = max_pass_rows
        self.ledger = Ledger(engine.max_model_len, engine.pool.release)

    def load(self) -> common_pb2.WorkerLoad:
        return common_pb2.WorkerLoad(
            sequences=len(self.ledger),
            free_kv_tokens=self.engine.pool.free_tokens,
            total_kv_tokens=self.engine.pool.total_tokens,
        )

    def run(self, stream: int, request: target_pb2.VerifyRequest) -> target_pb2.VerifyResponse:
        response = target_pb2.VerifyResponse()
        admitted: list[_Admitted] = []
        seen: set[SequenceKey] = set()
        for item in request.items:
            key, result = SequenceKey(stream, item.update.sequence_id), response.results.add()
            try:
                update = self.ledger.check(key, item.update, seen)
                segment = self._admit(update, item, self.max_pass_rows - response.rows)
            except Refusal as refusal:
                result.outcome.CopyFrom(self.ledger.refuse(key, refusal))
            else:
                admitted.append(_Admitted(update, segment, item.top_logits, result))
                response.rows += segment.rows
        if admitted:
            self._run_pass(admitted)
        elif not request.items:
            if not len(self.ledger):
                self.verifier.graphs.retry_captures()
            response.graphs.CopyFrom(self.verifier.graph_status())
        response.load.CopyFrom(self.load())
        return response

    def _admit(self, update: Update, item: target_pb2.VerifyItem, free_rows: int) -> Segment:
        """Checks the item and reserves its KV, cutting its tree if that makes it fit."""
        tree = self._checked_tree(update, item)
        spare_rows = free_rows - len(update.token_ids)
        if spare_rows < 0:
            raise Refusal.no_room()
        tree = tree.prefix(min(spare_rows, self.engine.max_model_len - update.end))
        pool = self.engine.pool
        if not pool.reserve(update.key, update.end + len(tree)):
            tree = TokenTree()
            if not pool.reserve(update.key, update.end):
                raise Refusal.no_room()
        return Segment(
            pool.pages_of(update.key),
            update.start,
            update.token_ids,
            tree if item.HasField("tree") else None,
            update.sampling,
        )

    def _checked_tree(self, update: Update, item: target_pb2.VerifyItem) -> TokenTree:
        try:
            tree = TokenTree.from_proto(item.tree)
        except ValueError as error:
            raise Refusal.invalid(error) from error
        vocab_size = self.engine.config.vocab_size
        if max((*update.token_ids, *tree.token_ids)) >= vocab_size:
            raise Refusal.invalid(f"token ids must be below {vocab_size}")
        if item.top_logits > min(MAX_TOP_LOGITS, vocab_size):
            raise Refusal.invalid(f"top_logits is at most {min(MAX_TOP_LOGITS, vocab_size)}")
        return tree

    def _run_pass(self, admitted: list[_Admitted]) -> None:
        segments = [each.segment for each in admitted]
        if self._simulation and any(each.tree for each in segments):
            depth = self._simulation.draw_depth()
            segments = [replace(each, forced_depth=depth) for each in segments]
        try:
            verdicts = self.verifier.verify(segments)
        except Exception as error:
            logger.exception("a verify step failed")
            synchronize(self.engine.device)
            for each in admitted:
                outcome = self.ledger.refuse(each.update.key, Refusal.failed(error))
                each.result.outcome.CopyFrom(outcome)
        else:
            for each, verdict in zip(admitted, verdicts, strict=True):
                self._report(each, verdict)

    def _report(self, item: _Admitted, verdict: Verdict) -> None:
        key, result = item.update.key, item.result
        held = item.update.end + len(verdict.path)
        self.engine.pool.reserve(key, held)  # Returns the rejected nodes' pages.
        result.outcome.CopyFrom(self.ledger.advance(key, held))
        result.token_ids.extend(verdict.token_ids)
        result.path.extend(verdict.path)
        result.verified_nodes = len(item.segment.tree or ())
        result.can_run_cuda_graph = verdict.on_graph
        if item.top_logits:
            logits, token_ids = verdict.logits.topk(item.top_logits)
            for node_ids, node_logits in zip(token_ids.tolist(), logits.tolist(), strict=True):
                result.top_logits.add(token_ids=node_ids, logits=node_logits)
