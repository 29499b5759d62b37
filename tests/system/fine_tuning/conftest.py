from types import SimpleNamespace

import httpx
import pytest

from draftwire.lora_modules import LoraModule
from draftwire.worker.inbox import Inbox
from draftwire_gateway.fleet import discovery
from draftwire_gateway.workers.replica import TargetReplica
from tests.support import checkpoints
from tests.support.adapters import save_adapter
from tests.support.engines import F32_KERNELS


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(discovery, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(discovery, "_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(TargetReplica, "_stall_seconds", lambda *_: 60)  # The brake is no stall.


@pytest.fixture
def brake(brake, monkeypatch):
    """A target checks new files between passes, so each such job lets one pass end."""

    def put_job(inbox, job):
        original(inbox, job)
        brake.allow(1)

    original = Inbox.put_job
    monkeypatch.setattr(Inbox, "put_job", put_job)
    return brake


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Three adapters of the tiny model, PEFT's logprobs for each, and the model's next weights."""
    root, model = tmp_path_factory.mktemp("allowed"), checkpoints.random_llama().bfloat16()
    saved = {name: save_adapter(model, root / name, seed=ord(name)) for name in "abc"}
    trained = checkpoints.save(checkpoints.blurred(checkpoints.random_llama()), root / "trained")
    paths = {name: path for name, (path, _) in saved.items()}
    logprobs = {name: each for name, (_, each) in saved.items()}
    return SimpleNamespace(root=str(root), trained=trained, logprobs=logprobs, **paths)


def start_target(services, model, allowed, adapters=None, **engine):
    modules = [LoraModule(name, path) for name, path in (adapters or {}).items()]
    flags = {"allowed_weights_path": allowed and str(allowed), "lora_modules": modules}
    return services.target(model, enable_lora=True, kernels=F32_KERNELS, flags=flags, **engine)


@pytest.fixture(scope="session")
def oracle(lasting_services, tiny, files):
    """Plain decoding without a cache, by the tiny model and by each adapter."""
    adapters = {name: getattr(files, name) for name in "abc"}
    target = start_target(lasting_services, tiny, None, adapters, enable_prefix_caching=False)
    return lasting_services.gateway(target)


@pytest.fixture(scope="session")
def trained_oracle(lasting_services, files):
    """A fresh start on the next weights."""
    target = start_target(lasting_services, files.trained, None, {"a": files.a})
    return lasting_services.gateway(target)


@pytest.fixture
def new_target(services, tiny, files):
    def new_target(adapters=None, allowed=files.root, **engine):
        return start_target(services, tiny, allowed, adapters, **engine)

    return new_target


@pytest.fixture
def new_gateway(services, files):
    def new_gateway(target, draft="ngram", allowed=files.root, **options):
        return services.gateway(target, draft, allowed_weights_path=str(allowed), **options)

    return new_gateway


@pytest.fixture(scope="session")
def web():
    with httpx.Client(trust_env=False, headers={"connection": "close"}, timeout=60) as client:
        yield client
