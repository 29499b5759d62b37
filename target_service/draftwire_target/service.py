"""The target's gRPC service."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from draftwire.rpc import Context, Server
from draftwire.tracing import Tracing
from draftwire.v1 import target_pb2, target_pb2_grpc
from draftwire.worker import WorkerHost
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.device import processor_names
from draftwire_engine.engine import Engine
from draftwire_engine.options import EngineOptions
from draftwire_engine.text_config import fingerprint, load_tokenizer, read_text_config
from draftwire_engine.warm_up import time_step
from draftwire_target.simulation import SimulatedAcceptance
from draftwire_target.worker import TargetWorker

_PIECE_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    model: str
    engine: EngineOptions
    served_model_name: str | None = None
    max_num_batched_tokens: int | None = None
    simulate_acceptance: float | None = None


class TargetServicer(target_pb2_grpc.TargetServiceServicer):
    def __init__(self, options: TargetOptions, tracing: Tracing) -> None:
        self._options = options
        self._info = target_pb2.TargetServiceInfoResponse()
        self._text_config = b""
        self.host = WorkerHost(self._load, tracing, "target.verify")

    def _load(self) -> TargetWorker:
        checkpoint = Checkpoint(self._options.model)
        engine = Engine(checkpoint, self._options.engine)
        simulated = self._options.simulate_acceptance
        worker = TargetWorker(
            engine,
            self._options.max_num_batched_tokens or engine.ops.default_pass_rows,
            SimulatedAcceptance(simulated) if simulated else None,
        )
        tokenizer = load_tokenizer(checkpoint)
        self._text_config = read_text_config(checkpoint, tokenizer).SerializeToString()
        self._info = target_pb2.TargetServiceInfoResponse(
            model=self._options.served_model_name or self._options.model,
            numerics_id=engine.numerics_id,
            exact=engine.ops.exact and not simulated,
            simulated_acceptance=simulated,
            tokenizer_fingerprint=fingerprint(tokenizer),
            vocab_size=engine.config.vocab_size,
            max_model_len=engine.max_model_len,
            max_pass_rows=worker.max_pass_rows,
            cheap_rows=engine.ops.cheap_rows,
            step_seconds=time_step(engine, worker.verifier.verify),
            processors=processor_names(engine.device),
            protocol_version=1,
            shape=engine.config.shape(),
            kernels=engine.ops.name,
        )
        return worker

    async def Info(self, request: object, context: object) -> target_pb2.TargetServiceInfoResponse:
        worker = await self.host.worker()
        info = target_pb2.TargetServiceInfoResponse(
            load=worker.load(), graphs=worker.verifier.graph_status()
        )
        info.MergeFrom(self._info)
        return info

    async def GetTextConfig(
        self, request: object, context: object
    ) -> AsyncIterator[target_pb2.GetTextConfigResponse]:
        await self.host.worker()
        for start in range(0, len(self._text_config), _PIECE_BYTES):
            piece = self._text_config[start : start + _PIECE_BYTES]
            yield target_pb2.GetTextConfigResponse(piece=piece)

    async def Verify(self, requests: AsyncIterator[object], context: Context) -> None:
        await self.host.answer(requests, context.write)


def serving(
    options: TargetOptions, host: str, port: int, tracing: Tracing
) -> AbstractAsyncContextManager[str]:
    """Serves during the block, which gets the address once the model is warm."""
    servicer = TargetServicer(options, tracing)
    service = target_pb2.DESCRIPTOR.services_by_name["TargetService"]
    server = Server(service, servicer, target_pb2_grpc.add_TargetServiceServicer_to_server)
    return servicer.host.serving(server, host, port)
