"""The gateway's side of one stream to a target."""

from collections.abc import Sequence

from draftwire.v1 import common_pb2, target_pb2
from draftwire_gateway.core.scheduler import Turn
from draftwire_gateway.core.sequence import Generation
from draftwire_gateway.observability.spans import RoundTrace
from draftwire_gateway.workers.replica import Target
from draftwire_gateway.workers.stream import BatchStream, Hop

VerifyHop = Hop[target_pb2.VerifyResponse]


class TargetLink:
    def __init__(self, replica: Target) -> None:
        assert replica.info
        self.replica, self.limits = replica, replica.info
        self.stream: BatchStream[target_pb2.VerifyResponse] = BatchStream(replica.stub.Verify)
        self.graphs = self.limits.graphs
        self.seconds_per_row = self._per_row(self.limits.step_seconds, 1)  # In the latest pass.
        self.pass_seconds = 0.0
        self.processors = frozenset(self.limits.processors)
        self.features: common_pb2.FeatureSpec | None = None  # Those that the drafter reads.
        self._placed: set[int] = set()

    @property
    def load(self) -> common_pb2.WorkerLoad:
        return self.replica.load

    @property
    def foreign_sequences(self) -> int:
        """Those of other gateways."""
        return max(self.load.sequences - len(self._placed), 0)

    @property
    def may_starve_others(self) -> bool:
        """Whether another gateway could have a request that the free KV does not hold."""
        is_shared = bool(self.replica.info and self.replica.info.status.streams > 1)
        return is_shared and self.load.free_kv_tokens < self.limits.max_model_len

    async def verify(self, turns: Sequence[Turn], trace: RoundTrace) -> VerifyHop:
        request = target_pb2.VerifyRequest(alone=turns[0].is_trial)
        for turn in turns:
            turn.wants_features &= bool(self.features)  # The drafter may have changed since.
            _write_item(request.items.add(), turn, trace.verify_parent(turn))
        hop = await self._exchange(request)
        if not hop.response and self.stream.has_crashed:
            for turn in turns:
                was_running_alone = self.stream.begun_batch_id == request.batch_id > 0
                turn.generation.suspect(range(turn.start, turn.end), is_certain=was_running_alone)
        return hop

    async def place(self, generations: Sequence[Generation]) -> None:
        """Starts the sequences from the target's prefix cache."""
        request = target_pb2.VerifyRequest(lookups=[each.lookup() for each in generations])
        if response := (await self._exchange(request)).response:
            held = {outcome.sequence_id: outcome.held for outcome in response.lookups}
            self._placed |= held.keys()
            for generation in generations:
                # A head reads the first new token with the features of the last cached one.
                run_again = bool(self.features and generation.request.max_draft_nodes)
                generation.place(max(held.get(generation.sequence_id, 0) - run_again, 0))

    async def recall(self, gaps: dict[int, range]) -> dict[int, common_pb2.Features]:
        """Has the target make the features of these sequences' positions again."""
        request = target_pb2.VerifyRequest()
        for sequence_id, gap in gaps.items():
            request.recalls.add(sequence_id=sequence_id, start=gap.start, end=gap.stop)
        response = (await self._exchange(request)).response
        return dict(zip(gaps, response.recalled if response else (), strict=False))

    async def release(self, generations: Sequence[Generation]) -> None:
        sequence_ids = [generation.sequence_id for generation in generations]
        await self._exchange(target_pb2.VerifyRequest(released_sequence_ids=sequence_ids))
        self._placed.difference_update(sequence_ids)

    async def refresh_load(self) -> None:
        await self.release([])

    async def _exchange(self, request: target_pb2.VerifyRequest) -> VerifyHop:
        if self.features:
            request.features.CopyFrom(self.features)
        hop = await self.stream.send(request)
        if response := hop.response:
            self.replica.load = response.load
            if response.HasField("graphs"):
                self.graphs = response.graphs
            if response.rows:
                self.pass_seconds = response.timings.compute_seconds
                self.seconds_per_row = self._per_row(self.pass_seconds, response.rows)
        return hop

    def _per_row(self, seconds: float, rows: int) -> float:
        """A small pass could have run more rows in the same time."""
        return seconds / max(rows, self.limits.cheap_rows)


def _write_item(item: target_pb2.VerifyItem, turn: Turn, traceparent: str) -> None:
    """In place, since protobuf would copy a message that was built apart."""
    generation, request = turn.generation, turn.generation.request
    generation.write_update(item.update, turn.start, turn.end)
    item.update.traceparent = traceparent
    if turn.tree:
        item.tree.CopyFrom(turn.tree.to_proto())
    elif turn.yields_tokens:
        item.tree.SetInParent()
    if turn.top_logits:
        item.top_logits = turn.top_logits
    if turn.wants_features:
        item.features = True
    if turn.masks:
        item.masks.extend(turn.masks)
    if request.logprobs is not None:
        item.logprobs = request.logprobs
        if generation.is_scoring_prompt:
            item.scored_token_ids.extend(request.prompt[turn.start + 1 : turn.end + 1])
