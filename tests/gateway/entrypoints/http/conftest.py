import httpx
import openai
import pytest
from transformers import AutoTokenizer

from draftwire_gateway.tokenizer import TextCodec
from tests.support.puppet import play
from tests.support.scripted import save_scripted


@pytest.fixture(scope="session")
def gateway(lasting_services, target, self_draft):
    """Its chunks have several tokens each."""
    return lasting_services.gateway(target, self_draft, num_speculative_tokens=4)


@pytest.fixture(scope="session")
def web(gateway):
    with httpx.Client(base_url=gateway.url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="session")
def sdk(gateway):
    transport = openai.DefaultHttpxClient(trust_env=False)
    settings = {"api_key": "none", "max_retries": 0, "http_client": transport}
    with openai.OpenAI(base_url=f"{gateway.url}/v1", **settings) as client:
        yield client


@pytest.fixture(scope="session")
def model(gateway):
    return gateway.info().model


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted_workers(lasting_services, scripted_folder):
    return lasting_services.target(scripted_folder), lasting_services.draft(scripted_folder)


@pytest.fixture(scope="session")
def thinker(lasting_services, scripted_workers):
    """Its chunks span the ends of thoughts."""
    return lasting_services.gateway(*scripted_workers, num_speculative_tokens=4)


@pytest.fixture
def answers(thinker, scripted_folder, monkeypatch):
    """A test adds the texts that `thinker` is to write, one for each request."""
    texts = []
    play(monkeypatch, AutoTokenizer.from_pretrained(scripted_folder), lambda *_: texts.pop(0))
    return texts


@pytest.fixture
def prompts(monkeypatch):
    """The text of each chat that is rendered."""
    texts, encode = [], TextCodec.encode

    def recording(self, text, **options):
        texts.append(text)
        return encode(self, text, **options)

    monkeypatch.setattr(TextCodec, "encode", recording)
    return texts
