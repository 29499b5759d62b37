"""Forms each pass from the items that gateways send, and owns their KV."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from draftwire.sampling import LogitsAdjustment, SamplingOptions
from draftwire.tree import NO_TREE, Draw, TokenTree
from draftwire.v1 import common_pb2, target_pb2
from draftwire.worker.sequence_table import Refusal, SequenceKey, SequenceTable, refuse_oversized
from draftwire_engine.batch import NO_SLOT, Segment
from draftwire_engine.engine import Engine
from draftwire_engine.platform.device import synchronize
from draftwire_target.checks.invariance import GraphGuard
from draftwire_target.verify import constrained
from draftwire_target.verify.adapter_slots import AdapterSlots
from draftwire_target.verify.dp_attention import new_verifier
from draftwire_target.verify.hidden_states import HiddenStateReader
from draftwire_target.verify.items import CheckedItem, check_item
from draftwire_target.verify.logprobs import read_logprobs, top_logits
from draftwire_target.verify.modes import MODES_WITH_ITEMS
from draftwire_target.verify.overflow import before_broken_node, find_fault
from draftwire_target.verify.prefill import most_uncached_tokens, with_uncached_tokens
from draftwire_target.verify.recompute import Recomputer
from draftwire_target.verify.simulation import SimulatedAcceptance
from draftwire_target.verify.step import Step, VerifyOutput
from draftwire_target.verify.transfers import Transfers

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Admitted:
    item: CheckedItem
    segment: Segment
    result: target_pb2.VerifyResult  # It is filled in after the pass.
    reader: HiddenStateReader | None  # It is set if the item asks for hidden states.


class TargetWorker:
    def __init__(
        self,
        engine: Engine,
        max_pass_rows: int,
        simulation: SimulatedAcceptance | None,
        eos_token_ids: Iterable[int] = (),
    ) -> None:
        self.engine = engine
        self.verifier = new_verifier(engine)
        self._guard = GraphGuard(engine, self.verifier)
        self._simulation = simulation
        self._restore = partial(engine.pool.restore, eos_token_ids=frozenset(eos_token_ids))
        self.max_pass_rows = max_pass_rows
        self.adapters = AdapterSlots(engine)
        self._recomputer = Recomputer(engine.pool)
        self.transfers = Transfers(engine.device)
        self.sequences = SequenceTable(
            engine.max_model_len, engine.config.vocab_size, self._release
        )
        if engine.capture or engine.device.type != "cpu":
            self._compile_options()

    def load(self) -> common_pb2.WorkerLoad:
        usage = self.engine.pool.usage()._asdict()
        return common_pb2.WorkerLoad(sequences=len(self.sequences), **usage)

    def fit_one_step(self, requests: Sequence[target_pb2.VerifyRequest]) -> bool:
        """Whether one pass takes them whole, and without leaving the graphs."""
        if sum(len(request.items) for request in requests) > self.max_pass_rows:
            return False  # This comes first, so that a huge request is never iterated.
        items = [item for request in requests for item in request.items]
        nodes = sum(len(item.tree.parents) for item in items)
        tokens = sum(len(item.update.token_ids) for item in items)
        if nodes + tokens + sum(map(most_uncached_tokens, requests)) > self.max_pass_rows:
            return False
        roots = sum(len(item.update.token_ids) == 1 for item in items)
        shapes = [
            shape
            for step, shape in self.verifier.graphs.shapes()
            if shape.captured and (step is Step.VERIFY or not nodes)
        ]
        return not shapes or any(s.rows >= roots + nodes and s.sequences >= roots for s in shapes)

    def run(
        self, batches: Sequence[tuple[int, target_pb2.VerifyRequest]]
    ) -> list[target_pb2.VerifyResponse]:
        admitted: list[_Admitted] = []
        responses = [self._take(stream, request, admitted) for stream, request in batches]
        for together in self.adapters.passes(admitted, lambda each: each.item.update.key):
            self._run_pass(together)
        rows = sum(each.segment.rows for each in admitted)
        for (_, request), response in zip(batches, responses, strict=True):
            response.rows = rows
            response.load.CopyFrom(self.load())
            if request.HasField("sync") and not len(self.sequences):
                self.verifier.graphs.retry_captures()
                self._guard.check_new_graphs()
            if not response.results:
                response.graphs.CopyFrom(self.verifier.graph_status())
        return responses

    def _release(self, key: SequenceKey) -> None:
        self._recomputer.release(key)
        self.transfers.release(key)
        self.adapters.release(key)
        self.engine.pool.release(key)

    def _take(
        self, stream: int, request: target_pb2.VerifyRequest, admitted: list[_Admitted]
    ) -> target_pb2.VerifyResponse:
        """Answers all but the items that can run, which it adds to `admitted`."""
        if refused := refuse_oversized(
            items=request.items,
            lookups=request.lookups,
            ranges=request.recompute.ranges,
            releases=request.released_sequence_ids,
        ):
            return target_pb2.VerifyResponse(results=[{"outcome": refused}])
        if request.items and (mode := request.WhichOneof("mode")) not in MODES_WITH_ITEMS:
            detail = f"a request in the mode {mode} has no items"
            refused = common_pb2.ItemOutcome(status=common_pb2.ITEM_STATUS_INVALID, detail=detail)
            return target_pb2.VerifyResponse(results=[{"outcome": refused}])
        lookups = self.sequences.look_up(stream, request.lookups, self._restore)
        response = target_pb2.VerifyResponse(lookups=lookups)
        reader, why_no_reader = self._hidden_state_reader(request)  # This may capture graphs.
        self._guard.check_new_graphs()
        if request.HasField("recompute"):
            response.recomputed.extend(self._recompute(stream, request, reader))
        free_rows = self.max_pass_rows - sum(each.segment.rows for each in admitted)
        seen: set[SequenceKey] = set()
        for message in with_uncached_tokens(request, response.lookups, free_rows):
            key, result = SequenceKey(stream, message.update.sequence_id), response.results.add()
            try:
                update = self.sequences.check(key, message.update, seen, free_rows)
                item = check_item(update, message, self.engine.config.vocab_size)
                if item.returns_hidden_states and not reader:
                    raise Refusal.invalid(why_no_reader)
                segment = self._admit(item, free_rows, message.update.adapter)
            except (Refusal, ValueError) as refusal:
                result.outcome.CopyFrom(self.sequences.refuse(key, refusal))
                result.kv_rank = self.engine.pool.rank_of(key)
            else:
                admitted.append(
                    _Admitted(item, segment, result, reader if item.returns_hidden_states else None)
                )
                free_rows -= segment.rows
        return response

    def _hidden_state_reader(
        self, request: target_pb2.VerifyRequest
    ) -> tuple[HiddenStateReader | None, str]:
        """Returns a reader, or why there is none. A bad spec harms only the items that use it."""
        if not request.HasField("aux_spec"):
            return None, "an item that asks for hidden states needs the request's aux_spec"
        try:
            return HiddenStateReader(self.engine, self.verifier, request.aux_spec), ""
        except ValueError as error:
            return None, str(error)

    def _recompute(
        self, stream: int, request: target_pb2.VerifyRequest, reader: HiddenStateReader | None
    ) -> list[common_pb2.AuxHiddenStates]:
        try:
            if reader:
                ranges, most_rows = request.recompute.ranges, self.max_pass_rows
                return reader.recompute(stream, ranges, most_rows, self._recomputer, self.adapters)
        except Exception:
            logger.exception("recomputing hidden states failed")
            synchronize(self.engine.device)
        return [common_pb2.AuxHiddenStates()] * len(request.recompute.ranges)

    def _admit(self, item: CheckedItem, free_rows: int, adapter: str) -> Segment:
        """Reserves the item's KV, cutting its tree if that makes it fit."""
        update, pool = item.update, self.engine.pool
        self.adapters.assign(update.key, adapter)
        if (computed := pool.rewind(update.key, update.start)) < update.start:
            raise Refusal.resend(computed)
        most_nodes = min(free_rows - len(update.token_ids), self.engine.max_model_len - update.end)
        tree = (item.tree or NO_TREE).prefix(most_nodes)
        reserve = partial(pool.reserve, update.key, update.end, update.cache_salt)
        if not reserve(len(tree)):
            tree = NO_TREE
            if not (reserve() or (self._recomputer.release_all() and reserve())):
                raise Refusal.no_room()
        return Segment(
            pool.pages_of(update.key),
            update.start,
            update.token_ids,
            None if item.tree is None else tree,
            update.sampling,
            scored_rows=len(item.scored_token_ids),
            rank=pool.rank_of(update.key),
            returns_logits=bool(item.top_logits) or item.logprobs is not None,
        )

    def _run_pass(self, admitted: list[_Admitted]) -> None:
        try:
            pairs, faults = [], []
            for each, output in zip(admitted, self._verify(admitted), strict=True):
                if fault := find_fault(self.engine, each.segment, output):
                    logger.error("a request failed, since %s", fault)
                    faults.append((each, Refusal(common_pb2.ITEM_STATUS_FAILED, fault)))
                elif cause := constrained.find_dead_end(each.segment, each.item.masks, output):
                    faults.append((each, Refusal.invalid(cause)))
                else:
                    pairs.append((each, before_broken_node(each.segment, output)))
                    self._describe(*pairs[-1])
            self._add_top_logits([(a, v) for a, v in pairs if a.item.top_logits])
            self._add_logprobs([(a, v) for a, v in pairs if a.item.logprobs is not None])
            for reader in {each.reader for each in admitted if each.reader}:
                self._return_hidden_states(reader, [(a, v) for a, v in pairs if a.reader is reader])
        except Exception as error:
            synchronize(self.engine.device)
            self._isolate(admitted, error)
            return
        for each, refusal in faults:
            self._fail(each, refusal)
        for each, output in pairs:
            update, pool = each.item.update, self.engine.pool
            computed = update.end + len(output.path)
            pool.commit(update.key, update.token_ids + output.token_ids[:-1])
            each.result.outcome.CopyFrom(self.sequences.advance(update.key, computed))

    def _return_hidden_states(
        self, reader: HiddenStateReader, pairs: list[tuple[_Admitted, VerifyOutput]]
    ) -> None:
        inline, apart = [], []
        for each, output in pairs:
            if reader.fits_inline(each.segment):
                inline.append((each.segment, output, each.result.aux_hidden_states))
            else:
                apart.append((each, output))
        reader.write(inline)  # It waits for the device, so it goes before the long copies start.
        for each, output in apart:
            update, rows = each.item.update, reader.gather(each.segment, output)
            self.transfers.add(update.key, update.start, rows, each.result.aux_transfer)

    def _isolate(self, admitted: list[_Admitted], error: Exception) -> None:
        """Runs each half of a failed pass again, so that only an item that fails alone fails."""
        for each in admitted:
            each.result.Clear()
        if half := len(admitted) // 2:
            error.__traceback__ = None  # It holds the failed pass's tensors.
            self._run_pass(admitted[:half])
            self._run_pass(admitted[half:])
        else:
            logger.error("a verify step failed", exc_info=error)
            self._fail(admitted[0], Refusal.failed(error))

    def _fail(self, admitted: _Admitted, refusal: Refusal) -> None:
        """The pass's tokens were not committed, so the prefix cache gets none of them."""
        admitted.result.outcome.CopyFrom(self.sequences.refuse(admitted.item.update.key, refusal))

    def _verify(self, admitted: list[_Admitted]) -> list[VerifyOutput]:
        slots = self.adapters.place(each.item.update.key for each in admitted)
        segments = [
            each.segment if slot == NO_SLOT else replace(each.segment, lora_slot=slot)
            for each, slot in zip(admitted, slots, strict=True)
        ]
        if self._simulation and any(each.tree for each in segments):
            depth = self._simulation.draw_depth()
            segments = [replace(each, forced_depth=depth) for each in segments]
        items = {}
        for index, each in enumerate(admitted):
            if constrained.is_constrained(each.segment, each.item.masks):
                history = self.engine.pool.history(each.item.update.key, each.segment.token_ids)
                items[index] = constrained.ConstrainedItem(
                    segments[index], history, each.item.masks
                )
                segments[index] = constrained.undecided(segments[index])
        outputs = self.verifier.verify(segments)
        if items:
            decided = constrained.decide(
                self.engine, [*items.values()], [outputs[i] for i in items]
            )
            for index, output in zip(items, decided, strict=True):
                outputs[index] = output
        return outputs

    def _describe(self, admitted: _Admitted, output: VerifyOutput) -> None:
        result = admitted.result
        result.token_ids.extend(output.token_ids)
        result.path.extend(output.path)
        result.verified_nodes = len(admitted.segment.tree or ())
        result.can_run_cuda_graph, result.kv_rank = output.on_graph, admitted.segment.rank

    def _add_top_logits(self, pairs: list[tuple[_Admitted, VerifyOutput]]) -> None:
        if not pairs:
            return
        logits = torch.cat([output.logits[each.segment.scored_rows :] for each, output in pairs])
        most = max(each.item.top_logits for each, _ in pairs)
        token_ids, values = (each.tolist() for each in top_logits(self.engine.ops, logits, most))
        owners = (each for each, _ in pairs for _ in range(each.segment.tree_outputs))
        for each, node_ids, node_logits in zip(owners, token_ids, values, strict=True):
            top = each.item.top_logits
            each.result.top_logits.add(token_ids=node_ids[:top], logits=node_logits[:top])

    def _add_logprobs(self, pairs: list[tuple[_Admitted, VerifyOutput]]) -> None:
        found = read_logprobs(self.engine.ops, [(a.item, a.segment, v) for a, v in pairs])
        for (each, _), logprobs in zip(pairs, found, strict=True):
            each.result.logprobs.extend(logprobs)

    def _compile_options(self) -> None:
        """Runs one item with every option, so that no request waits for a kernel to compile."""
        sampling = SamplingOptions(1, adjustment=LogitsAdjustment())
        tree = TokenTree((0,), (0,), (1,), (Draw(0, (0,), (0,)),))
        update = {"token_ids": [0], "sampling": sampling.to_proto()}
        item = target_pb2.VerifyItem(update=update, tree=tree.to_proto(), logprobs=1)
        self.run([(-1, target_pb2.VerifyRequest(items=[item]))])
        self.engine.pool.rewind(SequenceKey(-1, 0), 0)  # Otherwise it would be cached.
        self.sequences.release_stream(-1)
