"""The routes that trainers call, with the names and shapes of vLLM, SGLang and prime-rl."""

from collections.abc import Awaitable, Callable
from typing import ClassVar, Literal, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from draftwire.sampling import MAX_TOP_LOGPROBS
from draftwire.v1 import gateway_pb2
from draftwire_gateway.control import Control
from draftwire_gateway.entrypoints.http.common.body import parse, read_body
from draftwire_gateway.entrypoints.http.common.fields import Ignored, Object
from draftwire_gateway.entrypoints.http.common.json_wire import (
    Json,
    echoed_headers,
    error_body,
    json_response,
    route_of,
    to_json,
)
from draftwire_gateway.entrypoints.state import ServerState
from draftwire_gateway.errors import Forbidden, InvalidRequest, RequestError

Body = TypeVar("Body", bound=Object)
Action = Callable[[Request], Awaitable[Json | str]]
Handler = Callable[[Request], Awaitable[Response]]

_MAX_BODY_BYTES = 64 << 10
_GET, _POST = ["GET"], ["POST"]
_PAUSE_MODES = {
    "abort": gateway_pb2.PAUSE_MODE_ABORT,
    "wait": gateway_pb2.PAUSE_MODE_WAIT,
    **dict.fromkeys(("keep", "in_place", "retract"), gateway_pb2.PAUSE_MODE_KEEP),
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class UnloadRequest(Object):
    labels = frozenset({"lora_int_id", "lora_id"})

    lora_name: str


class LoadRequest(Object):
    labels = frozenset({"pinned", "lora_id"})
    neutral: ClassVar = {"is_3d_lora_weight": (False,)}

    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UpdateFromDiskRequest(Object):
    labels = frozenset({"flush_cache", "recapture_cuda_graph", "token_step", "torch_empty_cache"})
    neutral: ClassVar = {"load_format": ("auto",), "is_async": (False,), "keep_pause": (False,)}

    model_path: str
    weight_version: str = ""
    abort_all_requests: bool = False


class UpdateRequest(Object):
    neutral: ClassVar = {"update_info": ()}
    reasons: ClassVar = {"update_info": "weights come only from a folder, which weight_dir names"}

    weight_dir: str
    weight_version: str | int = ""


class PauseRequest(Object):
    mode: Literal["abort", "in_place", "retract"] = "abort"


class TrainerRoutes:
    def __init__(self, state: ServerState) -> None:
        self._state = state

    def table(self) -> list[tuple[str, Handler, list[str]]]:
        """Lists each path with its handler and methods. All of them need the key."""
        change, sglang = self._changing, self._with_success
        return [
            ("/v1/load_lora_adapter", change(self._load), _POST),
            ("/v1/unload_lora_adapter", change(self._unload), _POST),
            ("/load_lora_adapter", sglang(change(self._load_as_sglang)), _POST),
            ("/unload_lora_adapter", sglang(change(self._unload_as_sglang)), _POST),
            ("/update_weights", change(self._update), _POST),
            ("/update_weights_from_disk", sglang(change(self._update_from_disk)), _POST),
            ("/pause", change(self._pause), _POST),
            ("/resume", change(self._resume), _POST),
            ("/pause_generation", change(self._pause_generation), _POST),
            ("/continue_generation", change(self._continue_generation), _POST),
            ("/reset_prefix_cache", change(self._reset_prefix_cache), _POST),
            ("/flush_cache", change(self._flush_cache), _GET + _POST),
            ("/reset_encoder_cache", self._reset_encoder_cache, _POST),
            ("/is_paused", self._is_paused, _GET),
            ("/weight_info", self._weight_version, _GET),
            ("/get_weight_version", self._weight_version, _GET),
            ("/server_info", self._server_info, _GET),
        ]

    @property
    def _control(self) -> Control:
        return self._state.gateway.control

    def _changing(self, action: Action) -> Handler:
        async def handle(request: Request) -> Response:
            self._refuse_foreign_page(request)
            self._control.require_enabled()
            if isinstance(result := await action(request), str):
                return Response(result, headers=echoed_headers(request), media_type="text/plain")
            return json_response(request, to_json(result))

        return handle

    def _refuse_foreign_page(self, request: Request) -> None:
        """Without CORS a page cannot read an answer, but it could still pause a local server."""
        origin, allowed = request.headers.get("origin"), self._state.gateway.options.allowed_origins
        # A browser sends no Origin with a plain GET, such as an image's.
        is_from_page = origin or request.headers.get("sec-fetch-site", "none") != "none"
        if is_from_page and origin not in allowed and "*" not in allowed:
            raise Forbidden("a web page may call this only from one of --allowed-origins")

    def _with_success(self, handler: Handler) -> Handler:
        """SGLang's clients read these fields of a failure too."""

        async def handle(request: Request) -> Response:
            try:
                return await handler(request)
            except RequestError as error:
                self._state.refusals.refused(route_of(request), error.http_status, error.cause)
                fields = {"success": False, "message": error.detail, "error_message": error.detail}
                text = to_json(fields | error_body(request, error))
                return json_response(request, text, error.http_status)

        return handle

    async def _read(self, request: Request, schema: type[Body]) -> Body:
        ignored = Ignored()
        body = parse(await read_body(request, _MAX_BODY_BYTES) or b"{}", schema, ignored)
        self._state.refusals.ignored(route_of(request), ignored)
        return body

    async def _load(self, request: Request) -> str:
        body = await self._read(request, LoadRequest)
        await self._control.load_adapter(gateway_pb2.LoadLoraAdapterRequest(**dict(body)))
        return f"Success: the adapter {body.lora_name!r} is loaded."

    async def _unload(self, request: Request) -> str:
        body = await self._read(request, UnloadRequest)
        await self._control.unload_adapter(gateway_pb2.UnloadLoraAdapterRequest(**dict(body)))
        return f"Success: the adapter {body.lora_name!r} is unloaded."

    async def _load_as_sglang(self, request: Request) -> Json:
        await self._load(request)
        return self._loaded_adapters()

    async def _unload_as_sglang(self, request: Request) -> Json:
        await self._unload(request)
        return self._loaded_adapters()

    def _loaded_adapters(self) -> Json:
        paths = {each.name: each.path for each in self._state.gateway.fleet.state.current.adapters}
        return {"success": True, "error_message": "", "loaded_adapters": paths}

    async def _update(self, request: Request) -> Json:
        body = await self._read(request, UpdateRequest)
        path, label = body.weight_dir, str(body.weight_version)
        update = gateway_pb2.UpdateWeightsRequest(model_path=path, weight_version=label)
        await self._control.update_weights(update)
        return {"status": "ok"}

    async def _update_from_disk(self, request: Request) -> Json:
        body = await self._read(request, UpdateFromDiskRequest)
        await self._control.update_weights(gateway_pb2.UpdateWeightsRequest(**dict(body)))
        return {"success": True, "message": "The weights are updated.", "num_paused_requests": 0}

    async def _pause(self, request: Request) -> Json:
        query = request.query_params
        if not (mode := _PAUSE_MODES.get(query.get("mode", "abort"))):
            raise InvalidRequest.of("mode", "mode must be abort, wait or keep")
        if (clears := _BOOLEANS.get(query.get("clear_cache", "true").lower())) is None:
            raise InvalidRequest.of("clear_cache", "clear_cache must be true or false")
        await self._control.pause(gateway_pb2.PauseGenerationRequest(mode=mode, clear_cache=clears))
        return {"status": "paused"}

    async def _resume(self, request: Request) -> Json:
        await self._control.resume()
        return {"status": "resumed"}

    async def _pause_generation(self, request: Request) -> Json:
        mode = _PAUSE_MODES[(await self._read(request, PauseRequest)).mode]
        await self._control.pause(gateway_pb2.PauseGenerationRequest(mode=mode))
        return {"status": "ok", "message": "Generation is paused."}

    async def _continue_generation(self, request: Request) -> Json:
        await self._control.resume()
        return {"status": "ok", "message": "Generation goes on."}

    async def _reset_prefix_cache(self, request: Request) -> Json:
        await self._control.reset_prefix_cache()
        return {"success": True}

    async def _flush_cache(self, request: Request) -> str:
        await self._control.reset_prefix_cache()
        return "Cache flushed.\n"

    async def _reset_encoder_cache(self, request: Request) -> Response:
        """TRL calls it after every update. A server of text alone has no such cache to empty."""
        return Response(headers=echoed_headers(request))

    async def _is_paused(self, request: Request) -> Response:
        return json_response(request, to_json({"is_paused": self._state.gateway.info().paused}))

    async def _weight_version(self, request: Request) -> Response:
        label = self._state.gateway.info().weight_version
        return json_response(request, to_json({"weight_version": label}))

    async def _server_info(self, request: Request) -> Response:
        """Each field is named here, so that no key, address or variable can slip in."""
        if (form := request.query_params.get("config_format", "text")) not in ("text", "json"):
            raise InvalidRequest.of("config_format", "config_format must be text or json")
        options, target = self._state.gateway.options, self._state.gateway.model.info
        lora = {"max_loras": target.max_loras, "max_lora_rank": target.max_lora_rank}
        config = {
            "model_config": {
                "served_model_name": target.model,
                "max_model_len": target.max_model_len,
                "logprobs_mode": options.logprobs_mode,
                "max_logprobs": MAX_TOP_LOGPROBS,
                "return_sampling_mask": False,
            },
            "cache_config": {"enable_prefix_caching": target.caches_prefixes},
            "scheduler_config": {
                "max_num_seqs": options.max_num_seqs,
                "max_num_batched_tokens": target.max_pass_rows,
            },
            # TRL reads a higher data_parallel_size to mean that a load misses some replicas.
            "parallel_config": {
                "data_parallel_size": 1,
                "tensor_parallel_size": target.tensor_parallel_size,
            },
            "lora_config": lora if target.max_loras else None,
        }
        shown = config if form == "json" else to_json(config)
        return json_response(request, to_json({"vllm_config": shown}))
