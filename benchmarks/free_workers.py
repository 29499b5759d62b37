"""A target and a drafter with no model: every sequence is one text, over and over."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import grpc
from tokenizers import Tokenizer

from draftwire.rpc import PROTOCOL_VERSION
from draftwire.v1 import common_pb2, draft_pb2, draft_pb2_grpc, target_pb2, target_pb2_grpc

_OK = common_pb2.ITEM_STATUS_OK
_LOAD = common_pb2.WorkerLoad(free_kv_tokens=1 << 30, total_kv_tokens=1 << 30, page_tokens=32)


def _following(text: Sequence[int], update: common_pb2.SequenceUpdate, count: int) -> list[int]:
    length = update.held + len(update.token_ids)
    return [text[position % len(text)] for position in range(length, length + count)]


class _Target(target_pb2_grpc.TargetServiceServicer):
    def __init__(self, tokenizer: Tokenizer, text: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._text = text

    async def Info(self, request: object, context: object) -> target_pb2.TargetServiceInfoResponse:
        vocab_size = self._tokenizer.get_vocab_size()
        return target_pb2.TargetServiceInfoResponse(
            model="free",
            vocab_size=vocab_size,
            max_model_len=1 << 20,
            max_pass_rows=4096,
            load=_LOAD,
            protocol_version=PROTOCOL_VERSION,
        )

    async def GetTextConfig(
        self, request: object, context: object
    ) -> AsyncIterator[target_pb2.GetTextConfigResponse]:
        config = target_pb2.TextConfig(
            tokenizer_json=self._tokenizer.to_str(),
            eos_token_ids=[0],
            default_sampling={"top_p": 1},
        )
        yield target_pb2.GetTextConfigResponse(piece=config.SerializeToString())

    async def Verify(
        self, requests: AsyncIterator[target_pb2.VerifyRequest], context: object
    ) -> AsyncIterator[target_pb2.VerifyResponse]:
        async for request in requests:
            response = target_pb2.VerifyResponse(batch_id=request.batch_id, load=_LOAD)
            for item in request.items:
                update, nodes, result = item.update, len(item.tree.parents), response.results.add()
                result.outcome.status = _OK
                result.outcome.held = update.held + len(update.token_ids) + nodes
                if item.HasField("tree"):
                    result.token_ids.extend(_following(self._text, update, nodes + 1))
                    result.path.extend(range(1, nodes + 1))
            yield response


class _Drafter(draft_pb2_grpc.DraftServiceServicer):
    def __init__(self, text: Sequence[int]) -> None:
        self._text = text

    async def Info(self, request: object, context: object) -> draft_pb2.DraftServiceInfoResponse:
        return draft_pb2.DraftServiceInfoResponse(drafter="free")

    async def Propose(
        self, requests: AsyncIterator[draft_pb2.ProposeRequest], context: object
    ) -> AsyncIterator[draft_pb2.ProposeResponse]:
        async for request in requests:
            response = draft_pb2.ProposeResponse(batch_id=request.batch_id)
            for item in request.items:
                update, nodes = item.update, item.node_budget
                length = update.held + len(update.token_ids)
                response.outcomes.add(sequence_id=update.sequence_id, status=_OK, held=length)
                tree = response.proposals.add(sequence_id=update.sequence_id, length=length).tree
                tree.token_ids.extend(_following(self._text, update, nodes))
                tree.parents.extend(range(nodes))
                tree.chances.extend([1.0] * nodes)
            yield response


@asynccontextmanager
async def free_workers(tokenizer: Tokenizer, text: Sequence[int]) -> AsyncIterator[str]:
    """Serves both at the address that the block gets."""
    server = grpc.aio.server(options=[("grpc.http2.min_ping_interval_without_data_ms", 100)])
    target_pb2_grpc.add_TargetServiceServicer_to_server(_Target(tokenizer, text), server)
    draft_pb2_grpc.add_DraftServiceServicer_to_server(_Drafter(text), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(None)
