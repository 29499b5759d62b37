import logging

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from draftwire import Client, DraftwireError
from draftwire_gateway.entrypoints import refusals
from tests.support.http import connect

CHAT, SECRET = "/v1/chat/completions", "s3cret"
GOOD = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 1}
GENERATE = "/draftwire.v1.GatewayService/Generate"


@pytest.fixture
def gateway(services, target):
    return services.gateway(target)


@pytest.fixture
def web(gateway):
    with httpx.Client(base_url=gateway.url, trust_env=False) as client:
        yield client


def counts(web, name, label):
    families = text_string_to_metric_families(web.get("/metrics").text)
    samples = next(each for each in families if each.name == name).samples
    return {(each.labels["route"], each.labels[label]): each.value for each in samples}


def lines(caplog):
    return [each.getMessage() for each in caplog.records if each.name == refusals.__name__]


def test_each_refusal_is_logged_with_its_cause_and_counted(gateway, web, caplog):
    caplog.set_level(logging.DEBUG, "draftwire_gateway")
    causes = [
        ({"model": SECRET}, "404: the model is not served here"),
        ({"temperature": -1, "stream": True}, "400: temperature must be from 0"),
        ({"temperature": SECRET}, "temperature: input should be a valid number"),
        ({"seed\n": 1}, r"seed\n: there is no such field"),
        ({"logit_bias": {SECRET: 1}}, "logit_bias: the value is not a token id"),
        ({"tools": [{"type": SECRET}]}, "tools[0].type: the value is not supported"),
        ({"messages": [{"role": "robot", "content": SECRET}]}, "messages: the chat template"),
        ({"guided_regex": f"({SECRET}"}, "guided_regex: a schema, regex or grammar cannot be"),
        ({"guided_regex": "[xy]", "allowed_token_ids": [1]}, "400: the answer cannot go on"),
    ]
    for fields, _ in causes:
        web.post(CHAT, json=GOOD | fields)
    web.get(f"/{SECRET}")
    web.get(f"/v1/models/{SECRET}")
    web.post("/v1/embeddings")
    with connect(gateway.url) as connection:
        connection.sendall(b"\0\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 400"
    with Client(gateway.address) as client, pytest.raises(DraftwireError):
        client.generate(SECRET, n=0).wait()
    expected = [cause for _, cause in causes]
    expected += ["Not Found", "not served", "Embeddings", "not valid HTTP", "n must be from 1"]
    for cause, line in zip(expected, lines(caplog), strict=True):
        assert cause in line
    ours = [each for each in caplog.records if each.name.startswith("draftwire")]
    assert not [each for each in ours if SECRET in each.getMessage()]
    assert counts(web, "draftwire_request_errors", "status") == {
        (CHAT, "404"): 1,
        (CHAT, "400"): 8,
        ("other", "404"): 1,
        ("other", "400"): 1,
        ("/v1/models/{name}", "404"): 1,
        ("/v1/embeddings", "404"): 1,
        (GENERATE, "INVALID_ARGUMENT"): 1,
    }


def test_an_ignored_input_is_logged_once_and_always_counted(web, caplog, monkeypatch):
    monkeypatch.setattr(refusals, "MAX_LOGGED_NAMES", 3)
    known = {"colour": SECRET, "tools": [{"type": "web_search"}]}
    for fields in (known, known, {"a\nb": 1}, {"past_the_limit": 1}):
        assert web.post(CHAT, json=GOOD | fields).status_code == 200
    for name, line in zip(["'colour'", "'web_search'", r"'a\nb'"], lines(caplog), strict=True):
        assert name in line
    expected = {(CHAT, "field"): 4, (CHAT, "tool"): 2}
    assert counts(web, "draftwire_ignored_inputs", "kind") == expected
    many = web.post(CHAT, json=GOOD | {f"x{n}": 1 for n in range(1000)})
    assert (many.status_code, "128 unknown fields" in many.text) == (400, True)
