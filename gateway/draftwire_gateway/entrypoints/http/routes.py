"""The HTTP server's paths."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import TypeVar

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.anthropic.reply import MessagesReply
from draftwire_gateway.entrypoints.http.anthropic.request import (
    CountTokensRequest,
    MessagesRequest,
)
from draftwire_gateway.entrypoints.http.common.body import (
    MAX_BYTES_WITH_MEDIA,
    check_size,
    parse,
    read_body,
)
from draftwire_gateway.entrypoints.http.common.completion import Completion
from draftwire_gateway.entrypoints.http.common.fields import Ignored
from draftwire_gateway.entrypoints.http.common.json_wire import (
    Json,
    as_request_error,
    echoed_headers,
    error_response,
    is_anthropic,
    json_response,
    route_of,
    to_json,
)
from draftwire_gateway.entrypoints.http.common.options import Addressed, GenerationBody
from draftwire_gateway.entrypoints.http.common.reply import Exchange, Reply
from draftwire_gateway.entrypoints.http.openai.chat_request import ChatRequest
from draftwire_gateway.entrypoints.http.openai.choices import ChatChoice, TextChoice
from draftwire_gateway.entrypoints.http.openai.completion_reply import choices_reply
from draftwire_gateway.entrypoints.http.openai.completion_request import CompletionRequest
from draftwire_gateway.entrypoints.http.openai.tokenizing import (
    DetokenizeRequest,
    TokenizeRequest,
    tokenizer_info,
)
from draftwire_gateway.entrypoints.http.responses.reply import ResponsesReply
from draftwire_gateway.entrypoints.http.responses.request import ResponsesRequest
from draftwire_gateway.entrypoints.http.trainers import Handler, TrainerRoutes
from draftwire_gateway.entrypoints.state import ServerState
from draftwire_gateway.errors import RequestError, Unauthenticated, Unavailable
from draftwire_gateway.inputs.validation import MAX_REQUEST_BYTES

Body = TypeVar("Body", bound=Addressed)
Result = TypeVar("Result")

# Below this, parsing takes about as long as a trip to another thread.
_MAX_INLINE_BYTES = 16 << 10
_WITH_MEDIA = (ChatRequest, ResponsesRequest, CountTokensRequest)
_PROBES = ("/health", "/ping")


class Routes:
    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._created = int(time.time())
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Big bodies take turns, or they would fill the pool in which every request is validated.
        self._threads = asyncio.Semaphore(2)

    def app(self) -> Starlette:
        keyed, complete, convert = self._keyed, self._complete, self._convert
        chat, text = partial(choices_reply, ChatChoice), partial(choices_reply, TextChoice)
        posted = {
            "/v1/chat/completions": partial(complete, ChatRequest, chat),
            "/v1/completions": partial(complete, CompletionRequest, text),
            "/v1/responses": partial(complete, ResponsesRequest, ResponsesReply),
            "/v1/messages": partial(complete, MessagesRequest, MessagesReply),
            "/v1/messages/count_tokens": partial(convert, CountTokensRequest),
            "/tokenize": partial(convert, TokenizeRequest),
            "/detokenize": partial(convert, DetokenizeRequest),
        }
        routes = [
            *(Route(path, keyed(handler), methods=["POST"]) for path, handler in posted.items()),
            Route("/v1/models", keyed(self._models)),
            Route("/v1/models/{name:path}", keyed(self._model)),
            Route("/tokenizer_info", keyed(self._tokenizer_info)),
            Route("/v1/embeddings", self._embeddings, methods=["POST"]),
            Route("/health", self._health),
            Route("/ping", self._health, methods=["GET", "POST"]),  # SageMaker probes this.
            Route("/version", self._version),
            Route("/metrics", self._metrics),
        ]
        for path, handler, methods in TrainerRoutes(self._state).table():
            routes.append(Route(path, keyed(handler), methods=methods))
        handlers = dict.fromkeys((RequestError, HTTPException, Exception), self._on_error)
        return Starlette(routes=routes, exception_handlers=handlers)

    def stop(self) -> None:
        """Ends every running completion with an error that its client can retry."""
        self._stopping.set_result(None)

    def _keyed(self, handler: Handler) -> Handler:
        async def checked(request: Request) -> Response:
            request.state.api_key = self._check_key(request)
            return await handler(request)

        return checked

    def _check_key(self, request: Request) -> bytes:
        try:
            return self._state.api_keys.check(request.headers)
        except Unauthenticated:
            if not (is_anthropic(request) and (key := request.headers.get("x-api-key"))):
                raise
            return self._state.api_keys.check({"authorization": f"Bearer {key}"})

    async def _complete(
        self, schema: type[GenerationBody], reply: Callable[[Exchange], Reply], request: Request
    ) -> Response:
        model = self._state.gateway.model

        def translate(
            body: GenerationBody,
        ) -> tuple[GenerationBody, list[gateway_pb2.GenerateRequest]]:
            messages = body.to_requests(model.max_new_tokens)
            if isinstance(body, _WITH_MEDIA):
                check_size(messages[0])
            return body, messages

        body, messages = await self._read(request, schema, translate, _MAX_INLINE_BYTES)
        for message in messages:
            self._state.api_keys.scope(message, request.state.api_key)
        exchange = Exchange(request, body, messages, model)
        return Completion(self._state, reply(exchange), self._stopping)

    async def _convert(
        self,
        schema: type[TokenizeRequest | DetokenizeRequest | CountTokensRequest],
        request: Request,
    ) -> Response:
        model = self._state.gateway.model
        text = await self._read(request, schema, lambda body: to_json(body.answer(model)), 0)
        return json_response(request, text)

    async def _read(
        self, request: Request, schema: type[Body], use: Callable[[Body], Result], inline_bytes: int
    ) -> Result:
        """Parses the body and passes it to `use`. A body above `inline_bytes` takes a thread."""
        limit = MAX_BYTES_WITH_MEDIA if issubclass(schema, _WITH_MEDIA) else MAX_REQUEST_BYTES
        raw, ignored = await read_body(request, limit), Ignored()

        def work() -> Result:
            body = parse(raw, schema, ignored)
            self._check_name(body.model)
            return use(body)

        if len(raw) <= inline_bytes:
            result = work()
        else:
            async with self._threads:
                result = await asyncio.to_thread(work)
        self._state.refusals.ignored(route_of(request), ignored)
        return result

    async def _tokenizer_info(self, request: Request) -> Response:
        return json_response(request, to_json(tokenizer_info(self._state.gateway.model)))

    async def _embeddings(self, request: Request) -> Response:
        raise HTTPException(404, "Embeddings are not served")

    async def _models(self, request: Request) -> Response:
        info, state = self._state.gateway.model.info, self._state.gateway.fleet.state.current
        paths = {each.name: each.path for each in state.adapters}
        names = dict.fromkeys((info.model, *info.model_aliases, *paths))
        cards = [self._card(name, paths) for name in names]
        return json_response(request, to_json({"object": "list", "data": cards}))

    async def _model(self, request: Request) -> Response:
        name = request.path_params["name"]
        if not name:
            return await self._models(request)
        self._check_name(name)
        paths = {each.name: each.path for each in self._state.gateway.fleet.state.current.adapters}
        return json_response(request, to_json(self._card(name, paths)))

    async def _health(self, request: Request) -> Response:
        if not self._state.gateway.fleet.is_healthy:
            raise Unavailable("the gateway has no target")
        return json_response(request, to_json({"status": "ok"}))

    async def _version(self, request: Request) -> Response:
        return json_response(request, to_json({"version": version("draftwire")}))

    async def _metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        text = encode(self._state.gateway.metrics.registry)
        return Response(text, headers={**echoed_headers(request), "content-type": content_type})

    def _card(self, name: str, adapter_paths: dict[str, str]) -> Json:
        info = self._state.gateway.model.info
        is_extra_adapter = name in adapter_paths and name != info.model
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "draftwire",
            "root": adapter_paths.get(name, info.model),
            "parent": info.model if is_extra_adapter else None,
            "max_model_len": info.max_model_len,
        }

    def _check_name(self, name: str) -> None:
        self._state.gateway.fleet.state.version(name)

    async def _on_error(self, request: Request, error: Exception) -> Response:
        """It is a coroutine because Starlette would run a plain function in a thread."""
        response, route = error_response(request, error), route_of(request)
        cause = error.detail if isinstance(error, HTTPException) else as_request_error(error).cause
        if route not in _PROBES:
            self._state.refusals.refused(route, response.status_code, cause)
        return response
