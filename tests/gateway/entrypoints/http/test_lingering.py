"""urllib writes a whole request before it reads, and asks for the connection to be closed."""

import urllib.error
import urllib.request

import pytest

from draftwire_gateway.inputs.validation import MAX_REQUEST_BYTES

BIG = b" " * (2 * MAX_REQUEST_BYTES)


def refusal(url, body, headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as error:
        opener.open(urllib.request.Request(url, body, headers), timeout=30)
    with error.value as response:
        return response.code, response.read().decode()


def test_an_early_refusal_reaches_a_client_that_is_still_sending(services, target):
    url, key = services.gateway(target, api_keys=["k"]).url, {"authorization": "Bearer k"}
    for status, words, path, body, headers in (
        (413, str(MAX_REQUEST_BYTES), "/v1/completions", BIG, key),
        (413, str(MAX_REQUEST_BYTES), "/tokenize", iter([BIG]), key),
        (401, "API key", "/v1/completions", BIG, {}),
        (404, "/v1/embeddings", "/v1/embeddings", BIG, key),
        (400, "headers are longer", "/health", None, {"cookie": "a" * len(BIG)}),
    ):
        code, text = refusal(url + path, body, headers)
        assert (code, words in text) == (status, True)
