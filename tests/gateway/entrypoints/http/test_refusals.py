import json

import openai
import pytest

from draftwire_gateway.entrypoints.http.common import body as body_module
from draftwire_gateway.entrypoints.http.openai.chat_request import ChatRequest
from draftwire_gateway.entrypoints.http.openai.completion_request import (
    MAX_TOTAL_CHOICES,
    CompletionRequest,
)
from draftwire_gateway.entrypoints.http.server import MAX_HEAD_BYTES
from draftwire_gateway.inputs.validation import MAX_REQUEST_BYTES
from tests.support.http import connect, error_of

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {
    TEXT: {"prompt": "fox", "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "fox"}], "max_tokens": 1},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (TEXT, {"use_beam_search": True}, "use_beam_search"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"temprature": 1}, "temprature"),
        (TEXT, {"stream_options": {"includeUsage": True}}, "stream_options.includeUsage"),
        (TEXT, {"sede": 1}, "sede"),
        (TEXT, {"repeat_penalty": 1.1}, "repeat_penalty"),
        (TEXT, {"top_a": 0.5}, "top_a"),
        (CHAT, {"max_output_tokens": 5}, "max_output_tokens"),
        (
            CHAT,
            {"tools": [{"function": {"name": "f", "input_schema": {}}}]},
            "tools[0].function.input_schema",
        ),
        (TEXT, {"stop": [""]}, "stop"),
        (TEXT, {"logit_bias": {"9999": 1}}, "logit_bias"),
        (TEXT, {"temperature": "1"}, "temperature"),
        (TEXT, {"temperature": -1}, "temperature"),
        (TEXT, {"temperature": 1e300}, "temperature"),
        (TEXT, {"temperature": 10**400}, "temperature"),
        (TEXT, {"top_p": 0}, "top_p"),
        (TEXT, {"top_k": -2}, "top_k"),
        (TEXT, {"allowed_token_ids": []}, "allowed_token_ids"),
        (TEXT, {"bad_words": [""]}, "bad_words"),
        (TEXT, {"max_tokens": True}, "max_tokens"),
        (TEXT, {"max_tokens": 2**32}, "max_tokens"),
        (TEXT, {"seed": 2**64}, "seed"),
        (TEXT, {"n": 0}, "n"),
        (TEXT, {"n": 2**32 - 1}, "n"),
        (TEXT, {"logprobs": 21}, "logprobs"),
        (TEXT, {"logit_bias": {"²": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {"1": 10**400}}, "logit_bias"),
        (TEXT, {"stop": [1]}, "stop[0]"),
        (TEXT, {"prompt": None}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": ["a", 1]}, "prompt[1]"),
        (TEXT, {"prompt": [[1], [2, -1]]}, "prompt[1][1]"),
        (TEXT, {"prompt": ["a"] * MAX_TOTAL_CHOICES, "n": 2}, "prompt"),
        (TEXT, {"prompt": [[1]] * (MAX_TOTAL_CHOICES + 1)}, "prompt"),
        (TEXT, {"guided_json": {"enum": [1.5] * 100_000}}, "guided_json"),
        (TEXT, {"guided_choice": []}, "guided_choice"),
        (TEXT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["hi"]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"prompt_logprobs": 1}, "prompt_logprobs"),
        (TEXT, {"echo": True, "logprobs": 1, "prompt_logprobs": 2}, "prompt_logprobs"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"tool_choice": "any"}, "tool_choice"),
        (CHAT, {"tools": [{"type": "shell"}]}, "tools[0].type"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
    ],
)
def test_a_bad_field_is_refused_by_name(web, path, fields, param):
    error = error_of(web.post(path, json={**GOOD[path], "stream": True, **fields}), 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert param.rpartition(".")[2] in error["message"]


def test_param_is_the_field_that_the_client_sent(web):
    body = GOOD[CHAT] | {"logprobs": True, "top_logprobs": 21}
    assert error_of(web.post(CHAT, json=body), 400)["param"] == "top_logprobs"


def test_no_value_of_any_field_is_a_server_error(web):
    values = [-1, 1e300, "", "{", [[]], [{}], {}, {"a": {}}]
    for path, schema in ((TEXT, CompletionRequest), (CHAT, ChatRequest)):
        for name in schema.model_fields:
            for value in values:
                response = web.post(path, json={**GOOD[path], name: value})
                assert response.status_code in (200, 400, 404), (name, value, response.text)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b"[]", "the body: input should be an object"),
        (b'{"prompt": "a"} x', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        ('{"prompt": "a"}'.encode("utf-16"), "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "top_p": 1e999}', "top_p"),
        (b'{"prompt": "a", "guided_json": {"maximum": 1e999}}', "guided_json"),
        (b'{"prompt": "a", "seed": ' + b"9" * 100_000 + b"}", "not valid JSON"),
        (b'{"prompt": ' + b"[" * 50_000 + b"]" * 50_000 + b"}", "recursion limit"),
        (b'{"prompt": "a", "guided_regex": "a", "guided_choice": ["a"]}', "only one structure"),
        (b'{"prompt": ["a", ""], "stream": true}', "the prompt is empty"),
    ],
    ids=range(13),
)
def test_a_bad_body_is_refused_with_its_cause(web, content, cause):
    assert cause in error_of(web.post(TEXT, content=content), 400)["message"]


def test_a_body_may_come_in_chunks_and_start_with_a_bom(web):
    pieces = [b"\xef\xbb\xbf", json.dumps(GOOD[TEXT]).encode(), b" " * 100_000]
    assert web.post(TEXT, content=iter(pieces)).json()["usage"]["completion_tokens"] == 1


def test_a_body_past_a_limit_is_413(web):
    spaces = b" " * (MAX_REQUEST_BYTES + 1)
    for content in (spaces, iter([spaces])):
        error = error_of(web.post(TEXT, content=content), 413)
        assert str(MAX_REQUEST_BYTES) in error["message"]
    lists = {"prompt": [[]] * body_module.MAX_MARKS}
    assert "brackets" in error_of(web.post(TEXT, json=lists), 413)["message"]
    copies = {"prompt": ["a"] * MAX_TOTAL_CHOICES, "guided_regex": "a" * (MAX_REQUEST_BYTES // 2)}
    assert "each prompt" in error_of(web.post(TEXT, json=copies), 413)["message"]


def test_a_body_that_never_ends_is_408(gateway, monkeypatch):
    monkeypatch.setattr(body_module, "MAX_BODY_SECONDS", 0.05)
    with connect(gateway.url) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_header_that_never_ends_is_refused(gateway):
    with connect(gateway.url) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\na: ".ljust(MAX_HEAD_BYTES + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_unknown_models_paths_and_methods_get_openais_errors(web, sdk):
    with pytest.raises(openai.NotFoundError) as caught:
        sdk.chat.completions.create(model="other", stream=True, **GOOD[CHAT])
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    assert "other/one" in error_of(web.get("/v1/models/other/one"), 404)["message"]
    assert "/v1/embeddings" in error_of(web.post("/v1/embeddings"), 404)["message"]
    response = web.get(TEXT, headers={"x-request-id": "7"})
    error_of(response, 405)
    assert (response.headers["allow"], response.headers["x-request-id"]) == ("POST", "7")


@pytest.mark.parametrize("request_id", [b"a" * 1000, b"caf\xe9", b"a\tb"], ids=range(3))
def test_an_odd_request_id_is_not_echoed(web, request_id):
    response = web.get("/health", headers={b"x-request-id": request_id})
    assert response.status_code == 200
    assert "x-request-id" not in response.headers
