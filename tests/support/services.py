"""Runs the real services on loopback, inside the test process."""

import asyncio
import threading
import time
from concurrent.futures import Future

import grpc
import httpx
from prometheus_client.parser import text_string_to_metric_families

from draftwire import Client
from draftwire.rpc import Endpoint
from draftwire.tracing import Tracing
from draftwire.v1 import draft_pb2, draft_pb2_grpc, target_pb2, target_pb2_grpc
from draftwire.worker.version import PROTOCOL_VERSION
from draftwire_draft import service as draft_service
from draftwire_draft.drafters import load_drafter
from draftwire_engine.options import EngineOptions
from draftwire_gateway import service as gateway_service
from draftwire_gateway.options import GatewayOptions
from draftwire_target import service as target_service
from draftwire_target.startup.loading import TargetOptions

HOST = "127.0.0.1"
_WEB = httpx.Client(trust_env=False, headers={"connection": "close"})  # Slow to make.


def background_loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def wait_for_requests(client, count):
    eventually(lambda: (info := client.info()).waiting_requests + info.running_requests >= count)


def target_info(address):
    with grpc.insecure_channel(address) as channel:
        stub = target_pb2_grpc.TargetServiceStub(channel)
        return stub.Info(target_pb2.TargetServiceInfoRequest(protocol_version=PROTOCOL_VERSION))


def draft_info(address):
    with grpc.insecure_channel(address) as channel:
        return draft_pb2_grpc.DraftServiceStub(channel).Info(
            draft_pb2.DraftServiceInfoRequest(protocol_version=PROTOCOL_VERSION)
        )


def is_idle(info):
    return info.load.sequences == 0 and info.load.free_kv_tokens == info.load.total_kv_tokens


def scrape(url):
    """{(name, *label values): value}, less the labels that every series has."""
    common = ("model_name", "engine")
    families = text_string_to_metric_families(_WEB.get(f"{url}/metrics").text)
    return {
        (
            each.name,
            *(v for k, v in each.labels.items() if k not in common),
        ): each.value
        for family in families
        for each in family.samples
    }


def _addresses(workers):
    listed = workers if isinstance(workers, list) else filter(None, [workers])
    return [getattr(each, "address", each) for each in listed]


class Running:
    def __init__(self, loop, serving):
        self._loop, self._stop, ready = loop, asyncio.Event(), Future()

        async def serve():
            try:
                async with serving() as service:
                    ready.set_result(service)
                    await self._stop.wait()
            except Exception as error:
                if ready.done():
                    raise
                ready.set_exception(error)

        self._ended = asyncio.run_coroutine_threadsafe(serve(), loop)
        self.address, self._drain, self.url = ready.result(120)
        self.port = int(self.address.rpartition(":")[2])

    def drain(self):
        """As SIGTERM does. Returns a future that is done once it could stop."""
        return asyncio.run_coroutine_threadsafe(self._drain(), self._loop)

    def stop(self):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._ended.result(30)


class Services:
    def __init__(self, loop):
        self.loop = loop
        self._running = []
        self._clients = []

    def target(
        self,
        model,
        *,
        host=HOST,
        port=0,
        tls=None,
        max_num_batched_tokens=None,
        simulate_acceptance=None,
        flags=None,
        **engine,
    ):
        options = TargetOptions(
            model=model,
            engine=EngineOptions(**engine),
            max_num_batched_tokens=max_num_batched_tokens,
            simulate_acceptance=simulate_acceptance,
            **(flags or {}),
        )
        endpoint = Endpoint(host, port, tls)
        return self._start(lambda: target_service.serving(options, endpoint, Tracing("target")))

    def draft(
        self, drafter, *, port=0, tls=None, target_model=None, allowed_weights_path=None, **engine
    ):
        """`drafter` is a name, or a drafter of the test's own."""

        def load():
            if not isinstance(drafter, str):
                return drafter
            return load_drafter(drafter, EngineOptions(**engine), target_model=target_model)

        return self._start(
            lambda: draft_service.serving(
                load,
                Endpoint(HOST, port, tls),
                Tracing("draft"),
                allowed_weights_path=allowed_weights_path,
            )
        )

    def gateway(self, target, draft=None, *, port=0, tls=None, tracing=None, **options):
        """Returns a client of a new gateway, with the gateway's `address` and HTTP `url`.

        `target` and `draft` are each a service, an address, or a list of those. Without a `draft`
        it decodes plainly, and "ngram" speculates without a draft service.
        """
        if draft is None:
            options.setdefault("num_speculative_tokens", 0)
        draft = None if draft == "ngram" else draft
        targets = _addresses(target)
        options.setdefault("draft_timeout", 30)  # A busy machine must not look like a late drafter.
        settings = GatewayOptions(
            target_addresses=targets, draft_addresses=_addresses(draft), **options
        )
        endpoint, tracing = Endpoint(HOST, port, tls), tracing or Tracing("gateway")
        running = self._start(lambda: gateway_service.serving(settings, endpoint, 0, tracing))
        client = self.client(running.address, resume_timeout=0)
        client.address, client.url, client.port = running.address, running.url, running.port
        client.stop_gateway, client.drain_gateway = running.stop, running.drain
        return client

    def client(self, address, **options):
        self._clients.append(Client(address, **options))
        return self._clients[-1]

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(120)

    def close(self):
        for client in self._clients:
            client.close()
        for running in reversed(self._running):
            running.stop()

    def _start(self, serving):
        self._running.append(Running(self.loop, serving))
        return self._running[-1]
