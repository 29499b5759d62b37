"""The gateway's side of the target service."""

import asyncio
from collections.abc import Sequence

from draftwire.v1 import common_pb2, target_pb2, target_pb2_grpc
from draftwire_gateway.generation import Generation
from draftwire_gateway.link import Mismatch, WorkerLink
from draftwire_gateway.scheduler import Turn
from draftwire_gateway.served_model import ServedModel
from draftwire_gateway.spans import RoundTrace
from draftwire_gateway.stream import BatchStream, Hop

# A target that comes back must agree on these, or running requests would change their text.
_IDENTITY = ("numerics_id", "tokenizer_fingerprint", "max_pass_rows", "simulated_acceptance")


class TargetLink(WorkerLink[target_pb2.VerifyResponse]):
    role = "target"

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._stub = target_pb2_grpc.TargetServiceStub(self._channel)
        self.model: ServedModel | None = None
        self.load = common_pb2.WorkerLoad()
        self.graphs = target_pb2.Graphs()
        self.seconds_per_row = 0.0  # In the latest pass.
        self.pass_seconds = 0.0
        self.processors: frozenset[str] = frozenset()
        self.features: common_pb2.FeatureSpec | None = None  # Those that the drafter reads.

    async def _connect(self) -> BatchStream[target_pb2.VerifyResponse]:
        info = await self._stub.Info(target_pb2.TargetServiceInfoRequest(), wait_for_ready=True)
        if self.model is None:
            call = self._stub.GetTextConfig(target_pb2.GetTextConfigRequest())
            text = target_pb2.TextConfig.FromString(b"".join([each.piece async for each in call]))
            self.model = await asyncio.to_thread(ServedModel, info, text)
        for name in _IDENTITY:
            if (now := getattr(info, name)) != (before := getattr(self.model.info, name)):
                raise Mismatch(f"its {name} changed from {before} to {now}; restart the gateway")
        if info.protocol_version < self.model.info.protocol_version:
            raise Mismatch("it is of an older release than before; restart the gateway")
        # The context can depend on free memory. The target refuses what no longer fits.
        self.model.info.max_model_len = info.max_model_len
        self.load, self.seconds_per_row = info.load, info.step_seconds
        self.graphs, self.processors = info.graphs, frozenset(info.processors)
        return BatchStream(self._stub.Verify)

    async def verify(
        self,
        stream: BatchStream[target_pb2.VerifyResponse],
        turns: Sequence[Turn],
        trace: RoundTrace,
    ) -> Hop[target_pb2.VerifyResponse]:
        request = target_pb2.VerifyRequest()
        for turn in turns:
            turn.wants_features &= bool(self.features)  # The drafter may have changed since.
            _write_item(request.items.add(), turn, trace.verify_parent(turn))
        return await self._exchange(stream, request)

    async def place(
        self, stream: BatchStream[target_pb2.VerifyResponse], generations: Sequence[Generation]
    ) -> None:
        """Starts the sequences from the target's prefix cache."""
        request = target_pb2.VerifyRequest(lookups=[each.lookup() for each in generations])
        if response := (await self._exchange(stream, request)).response:
            held = {outcome.sequence_id: outcome.held for outcome in response.lookups}
            for generation in generations:
                # A head reads the first new token with the features of the last cached one.
                run_again = bool(self.features and generation.request.max_draft_nodes)
                generation.place(max(held.get(generation.sequence_id, 0) - run_again, 0))

    async def recall(self, gaps: dict[int, range]) -> dict[int, common_pb2.Features]:
        """Has the target make the features of these sequences' positions again."""
        request = target_pb2.VerifyRequest()
        for sequence_id, gap in gaps.items():
            request.recalls.add(sequence_id=sequence_id, start=gap.start, end=gap.stop)
        response = (await self._exchange(self.stream, request)).response if self.stream else None
        return dict(zip(gaps, response.recalled if response else (), strict=False))

    async def release(self, generations: Sequence[Generation]) -> None:
        if self.stream:
            sequence_ids = [generation.sequence_id for generation in generations]
            request = target_pb2.VerifyRequest(released_sequence_ids=sequence_ids)
            await self._exchange(self.stream, request)

    async def refresh_load(self) -> None:
        await self.release([])

    async def _exchange(
        self, stream: BatchStream[target_pb2.VerifyResponse], request: target_pb2.VerifyRequest
    ) -> Hop[target_pb2.VerifyResponse]:
        if self.features:
            request.features.CopyFrom(self.features)
        hop = await stream.send(request)
        if response := hop.response:
            self.load = response.load
            if response.HasField("graphs"):
                self.graphs = response.graphs
            if response.rows:
                self.pass_seconds = response.timings.compute_seconds
                self.seconds_per_row = self.pass_seconds / response.rows
        return hop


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
