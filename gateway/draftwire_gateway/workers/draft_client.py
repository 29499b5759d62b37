"""What a lane tells its drafter, and what it makes of the replies, none of which is trusted."""

from collections.abc import Iterable, Iterator, Sequence

from draftwire.sampling import MAX_TOP_LOGITS
from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2, draft_pb2
from draftwire_gateway.core.scheduler import Turn, fall_back
from draftwire_gateway.core.sequence import Generation
from draftwire_gateway.observability.fallbacks import Fallback
from draftwire_gateway.observability.spans import RoundTrace
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.workers.compatibility import check_pairing
from draftwire_gateway.workers.draft_connection import DraftConnection, ProposeHop
from draftwire_gateway.workers.hidden_states import HeldFeatures
from draftwire_gateway.workers.replica import Drafter
from draftwire_gateway.workers.target_client import TargetLink

_FALLBACK_BY_STATUS = {
    common_pb2.ITEM_STATUS_RESEND: Fallback.DRAFT_BEHIND,
    common_pb2.ITEM_STATUS_NO_ROOM: Fallback.DRAFT_NO_ROOM,
}


class DraftLink:
    """It has one drafter at a time, or none."""

    def __init__(self, target: TargetLink, options: GatewayOptions) -> None:
        self._connection: DraftConnection | None = None
        self._target, self._limits = target, target.limits
        self._timeout = options.draft_timeout
        self._by_rejection = options.accept == "rejection"
        self.info = draft_pb2.DraftServiceInfoResponse()
        self.features = HeldFeatures()
        # What the drafter will hold once it has read all that was sent. It says so if it doesn't.
        self._held: dict[int, int] = {}
        self._verified: dict[int, draft_pb2.Verified] = {}  # To go with the next item.

    def connect(self, replica: Drafter) -> None:
        assert replica.info
        self._connection, self.info = DraftConnection(replica), replica.info
        self.features = HeldFeatures(check_pairing(self._limits, self.info))
        self._target.features = self.info.features if self.features.are_wanted else None
        self._held.clear()
        self._verified.clear()
        replica.info.status.streams += 1  # For the next lane's choice, until it says so itself.

    def disconnect(self) -> None:
        if self._connection:
            self._connection.close()

    @property
    def replica(self) -> Drafter | None:
        """While the stream to it is open."""
        connection = self._connection
        return connection.replica if connection and connection.stream.is_open else None

    @property
    def obstacle(self) -> Fallback | None:
        """Why the drafter cannot be asked now."""
        return self._connection.obstacle if self._connection else Fallback.DRAFT_DOWN

    @property
    def wanted_top_logits(self) -> int:
        return min(self.info.top_logits, MAX_TOP_LOGITS, self._limits.vocab_size)

    @property
    def pass_rows(self) -> int:
        """The most tokens that one chunk of draft prefill carries."""
        return min(self._limits.max_pass_rows, self.features.rows_in_a_message)

    def pass_on(self, turn: Turn, top_logits: Iterable[common_pb2.TopLogits]) -> None:
        if self.knows(turn):
            self._verified[turn.generation.sequence_id] = draft_pb2.Verified(
                length=turn.end, tree=turn.tree.to_proto(), top_logits=top_logits
            )

    def knows(self, turn: Turn) -> bool:
        return turn.generation.sequence_id in self._held

    def unread_tokens(self, turn: Turn) -> int:
        return max(turn.end - self._held.get(turn.generation.sequence_id, 0), 0)

    def feature_gap(self, turn: Turn) -> range:
        """Among the positions that the target has run."""
        start = min(self._first_to_send(turn), turn.start + 1)
        return self.features.first_gap(turn.generation.sequence_id, start, turn.start + 1)

    def draws_for(self, turn: Turn) -> bool:
        """At temperature zero the two rules are one."""
        return self._by_rejection and turn.generation.request.sampling.temperature > 0

    async def place(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """Starts new sequences from the drafter's prefix cache. Returns the turns that it can
        draft for. Here and below, the others fall back."""
        if obstacle := self.obstacle:
            fall_back(turns, obstacle)
            return []
        fall_back([turn for turn in turns if turn.generation.breaks_drafters], Fallback.DRAFT_ERROR)
        turns = self._within_context([t for t in turns if not t.generation.breaks_drafters])
        new = [turn.generation for turn in turns if not self.knows(turn)]
        if not new:
            return turns
        prefixes = {each.sequence_id: each.tokens[:-1] for each in new}
        self._held |= dict.fromkeys(prefixes, 0)
        lookups = [{"sequence_id": key, "token_ids": ids} for key, ids in prefixes.items()]
        response = (await self._ask(draft_pb2.ProposeRequest(lookups=lookups), turns)).response
        for outcome in response.lookups if response else ():
            if (prefix := prefixes.get(outcome.sequence_id)) is not None:
                self._held[outcome.sequence_id] = min(outcome.held, len(prefix))
        return turns if response else []

    async def prefill(self, turns: Sequence[Turn], trace: RoundTrace) -> ProposeHop | None:
        """Sends one chunk of the tokens that the drafter lacks."""
        request, spare_rows = draft_pb2.ProposeRequest(), self.pass_rows
        for turn in turns:
            # A root is left for the item that asks for its tree.
            wanted = min(self.unread_tokens(turn) - turn.is_decoding, spare_rows)
            if wanted > 0 and (rows := self._readable(turn, wanted)):
                self._add_item(request, turn, rows, 0, trace)
                spare_rows -= rows
        return await self._exchange(request, turns, trace)

    async def propose(
        self, turns: Sequence[Turn], price: float, least_chance: float, trace: RoundTrace
    ) -> ProposeHop | None:
        """Gives each turn its tree. `price` is that of the drafter's time, in tokens a second."""
        request = draft_pb2.ProposeRequest(tokens_per_second=price, least_chance=least_chance)
        spare_rows, message_rows = self._limits.max_pass_rows, self.features.rows_in_a_message
        for turn in turns:
            unread = turn.end - self._first_to_send(turn)
            rows = self._readable(
                turn, min(unread, 1 + turn.node_budget + spare_rows, message_rows)
            )
            spare_rows -= max(0, rows - 1 - turn.node_budget)
            message_rows -= rows
            if rows < unread:
                fall_back([turn], Fallback.DRAFT_BEHIND)
            if rows:
                self._add_item(request, turn, rows, turn.node_budget, trace)
        hop = await self._exchange(request, turns, trace)
        for turn, proposal in self._proposals(turns, hop):
            if proposal.length == turn.end:
                try:
                    turn.tree = self._read_tree(turn, proposal)
                except ValueError:
                    fall_back([turn], Fallback.DRAFT_ERROR)
        for turn in turns:
            turn.draft_seconds += (
                hop.response.timings.compute_seconds if hop and hop.response else 0
            )
        return hop

    def release(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            self.features.release(generation.sequence_id)
        known = [each.sequence_id for each in generations if each.sequence_id in self._held]
        for sequence_id in known:
            del self._held[sequence_id]
            self._verified.pop(sequence_id, None)
        if known and self._connection:
            self._connection.send(draft_pb2.ProposeRequest(released_sequence_ids=known))

    def _within_context(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        limit = self.info.max_model_len
        if past := [turn for turn in turns if 0 < limit < len(turn.generation.tokens)]:
            fall_back(past, Fallback.DRAFT_CONTEXT)
            self.release([turn.generation for turn in past])
            return [turn for turn in turns if len(turn.generation.tokens) <= limit]
        return turns

    def _first_to_send(self, turn: Turn) -> int:
        """With nothing unread it is the last token again, since an update is never empty."""
        return min(self._held.get(turn.generation.sequence_id, 0), turn.end - 1)

    def _readable(self, turn: Turn, most: int) -> int:
        start = self._first_to_send(turn)
        return self.features.readable(turn.generation.sequence_id, start, start + most)

    def _add_item(
        self,
        request: draft_pb2.ProposeRequest,
        turn: Turn,
        rows: int,
        nodes: int,
        trace: RoundTrace,
    ) -> None:
        generation, start = turn.generation, self._first_to_send(turn)
        end = self._held[generation.sequence_id] = start + rows
        item = request.items.add(node_budget=nodes)
        generation.write_update(item.update, start, end)
        self.features.write(generation.sequence_id, start, end, into=item.features)
        item.update.traceparent = trace.propose_parent(turn, nodes)
        if (
            verified := self._verified.pop(generation.sequence_id, None)
        ) and verified.length <= end:
            item.verified.CopyFrom(verified)
        if self._limits.simulated_acceptance:
            item.chain = True
        elif self.draws_for(turn):
            item.draw, item.vocab_size = True, self._limits.vocab_size

    async def _exchange(
        self, request: draft_pb2.ProposeRequest, turns: Sequence[Turn], trace: RoundTrace
    ) -> ProposeHop | None:
        if not request.items:
            return None
        # A drafter that was gone already cannot have been crashed by these turns.
        connection = self._connection if self.replica else None
        hop = trace.propose_hop = await self._ask(request, turns)
        if connection and connection.stream.has_crashed:
            for turn in turns:
                turn.generation.draft_failures += 1
        if hop.response:
            asked = {turn.generation.sequence_id: turn for turn in turns}
            for outcome in hop.response.outcomes:
                if outcome.sequence_id in asked:
                    self._note_outcome(asked[outcome.sequence_id], outcome)
        return hop

    def _note_outcome(self, turn: Turn, outcome: common_pb2.ItemOutcome) -> None:
        if outcome.status == common_pb2.ITEM_STATUS_OK:
            turn.generation.draft_failures = 0
            self.features.note_read(outcome.sequence_id, outcome.held)
        else:
            turn.generation.draft_failures += outcome.status == common_pb2.ITEM_STATUS_FAILED
            self._held[outcome.sequence_id] = min(outcome.held, turn.end)
            fall_back([turn], _FALLBACK_BY_STATUS.get(outcome.status, Fallback.DRAFT_ERROR))

    async def _ask(self, request: draft_pb2.ProposeRequest, turns: Sequence[Turn]) -> ProposeHop:
        """The drafter gets as long as the target would take for the same rows, plus the timeout."""
        rows = sum(len(item.update.token_ids) + item.node_budget for item in request.items)
        connection = self._connection
        assert connection
        hop = await connection.ask(request, self._timeout + rows * self._target.seconds_per_row)
        if not hop.response:
            fall_back(turns, connection.obstacle or Fallback.DRAFT_LATE)
        return hop

    def _proposals(
        self, turns: Sequence[Turn], hop: ProposeHop | None
    ) -> Iterator[tuple[Turn, draft_pb2.Proposal]]:
        asked = {turn.generation.sequence_id: turn for turn in turns}
        for proposal in hop.response.proposals if hop and hop.response else ():
            if turn := asked.get(proposal.sequence_id):
                yield turn, proposal

    def _read_tree(self, turn: Turn, proposal: draft_pb2.Proposal) -> TokenTree:
        if not self.draws_for(turn):
            proposal.tree.ClearField("draws")  # They would change the text.
        tree = TokenTree.from_proto(proposal.tree).prefix(turn.node_budget)
        return tree.within_vocabulary(self._limits.vocab_size)
