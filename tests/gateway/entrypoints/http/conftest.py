import httpx
import openai
import pytest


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
