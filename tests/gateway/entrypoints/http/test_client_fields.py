import logging
from importlib.metadata import version

import httpx
import pytest

from draftwire_gateway.entrypoints.http.anthropic.request import MessagesRequest
from draftwire_gateway.entrypoints.http.common import long_json
from draftwire_gateway.entrypoints.http.common.options import GenerationBody
from draftwire_gateway.entrypoints.http.openai import completion_reply as replies
from draftwire_gateway.entrypoints.http.openai import echo
from draftwire_gateway.entrypoints.http.responses.request import ResponsesRequest
from draftwire_gateway.inputs import validation
from tests.support.http import error_of, events
from tests.support.services import eventually

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
FOX = [{"role": "user", "content": "fox"}]
HINT = {"cache_control": {"type": "ephemeral"}}


def test_harmless_keys_change_nothing(thinker, prompts):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    tool = {"type": "function", "function": {"name": "f"}}
    turn = {"role": "assistant", "content": "Hm.", "tool_calls": [call]}
    plain = {"messages": [*FOX, turn], "tools": [tool]}
    part = {"type": "text", "text": "fox", "id": "lc_1", "index": 0, "annotations": [], **HINT}
    litellm = {"provider_specific_fields": {"refusal": None}, "thinking_blocks": [], "images": []}
    noisy = {
        "messages": [
            {"role": "user", "content": [part], **HINT},
            turn | litellm | {"tool_calls": [call | {"index": 0} | HINT], "audio": None},
        ],
        "tools": [tool | HINT],
        "store": False,
        "prompt_cache_retention": "24h",
        "prompt_cache_options": {"mode": "implicit"},
    }
    for body in (plain, noisy):
        response = httpx.post(thinker.url + CHAT, json=body, trust_env=False)
        assert response.status_code == 200, response.text
    assert prompts[0] == prompts[-1]


def test_no_value_of_an_agents_field_is_a_server_error(web):
    good = {
        "/v1/responses": (ResponsesRequest, {"input": "fox", "max_output_tokens": 1}),
        "/v1/messages": (MessagesRequest, {"messages": FOX, "max_tokens": 1}),
    }
    empty = [{"role": "user", "content": []}]
    for path, (schema, body) in good.items():
        for name in schema.model_fields.keys() - GenerationBody.model_fields.keys():
            for value in (-1, "", [], [[]], [{}], {}, [{"type": []}], {"type": {}}, empty):
                response = web.post(path, json=body | {name: value})
                assert response.status_code in (200, 400), (name, value, response.text)


def test_stop_reason_names_the_requests_own_stop(web):
    def choices(**fields):
        body = {"prompt": "fox", "temperature": 0, "return_token_ids": True} | fields
        streamed = events(web.post(TEXT, json=body | {"stream": True}))[-1]
        return [each["choices"][0] for each in (web.post(TEXT, json=body).json(), streamed)]

    free, _ = choices()
    token, letter = free["token_ids"][3], next(filter(str.isalpha, free["text"]))
    assert free["stop_reason"] is None
    assert [each["stop_reason"] for each in choices(stop_token_ids=[token])] == [token] * 2
    assert [each["stop_reason"] for each in choices(stop=letter)] == [letter] * 2


def test_prompt_logprobs_are_the_echos_in_vllms_shape(web):
    body = {"messages": [{"role": "user", "content": "fox " * 40}], "return_token_ids": True}
    chat = web.post(CHAT, json=body | {"prompt_logprobs": 2, "max_tokens": 1}).json()
    ids, scores = chat["prompt_token_ids"], chat["prompt_logprobs"]
    body = {"prompt": ids, "max_tokens": 1, "n": 2, "seed": 1}
    plain = web.post(TEXT, json=body).json()["choices"]
    choices = web.post(TEXT, json=body | {"prompt_logprobs": 2}).json()["choices"]
    assert choices == [each | {"prompt_logprobs": scores} for each in plain]
    echoed = web.post(TEXT, json=body | {"echo": True, "logprobs": 2}).json()["choices"][1][
        "logprobs"
    ]
    assert (scores[0], len(scores)) == (None, len(ids))
    for index, score in list(enumerate(scores))[1:]:
        assert score[str(ids[index])]["logprob"] == echoed["token_logprobs"][index]
        [best] = [each["logprob"] for each in score.values() if each["rank"] == 1]
        assert best == max(echoed["top_logprobs"][index].values())


def test_long_events_of_several_prompts_stay_whole(web, monkeypatch):
    for module in (replies, long_json):
        monkeypatch.setattr(module, "BYTES_A_WRITE", 100)
    body = {"prompt": [[5] * 70, [6] * 90], "n": 2, "echo": True, "logprobs": 2, "seed": 1}
    streamed = [[] for _ in range(4)]
    for event in events(web.post(TEXT, json=body | {"stream": True})):
        [choice] = event["choices"]
        streamed[choice["index"]] += choice["logprobs"]["top_logprobs"]
    whole = [
        each["logprobs"]["top_logprobs"] for each in web.post(TEXT, json=body).json()["choices"]
    ]
    assert (streamed, [len(each) for each in whole]) == (whole, [86, 86, 106, 106])


def test_a_repeated_echo_is_converted_once_and_in_slices(web, monkeypatch):
    sizes, convert = [], echo.completion_logprobs

    def counting(positions, shift):
        sizes.append(len(positions))
        return convert(positions, shift)

    monkeypatch.setattr(echo, "completion_logprobs", counting)
    body = {"prompt": [5] * 200, "n": 4, "echo": True, "logprobs": 1, "max_tokens": 0}
    choices = web.post(TEXT, json=body).json()["choices"]
    assert [len(each["logprobs"]["tokens"]) for each in choices] == [200] * 4
    assert (sum(sizes), max(sizes)) == (200, long_json.POSITIONS_A_TURN)


@pytest.mark.parametrize(
    "fields", [{"echo": True, "logprobs": 0}, {"echo": True}, {"return_token_ids": True}]
)
def test_the_limit_on_a_reply_is_for_all_of_its_prompts(web, monkeypatch, fields):
    for module in (replies, validation):
        monkeypatch.setattr(module, "MAX_REPLY_LOGPROBS", 100)
    body = {"n": 2, "max_tokens": 1, "stream": True} | fields
    assert events(web.post(TEXT, json=body | {"prompt": [[5] * 20] * 2}))
    error = error_of(web.post(TEXT, json=body | {"prompt": [[5] * 20] * 3}), 400)
    assert "a reply may have 100" in error["message"]


def test_the_log_has_the_id_that_the_client_knows(web, caplog):
    caplog.set_level(logging.INFO, "draftwire_gateway")
    body = {"prompt": "fox", "max_tokens": 1}
    web.post(TEXT, json=body | {"request_id": "unused"}, headers={"x-request-id": "header"})
    web.post(TEXT, json=body | {"request_id": "body"})
    own = web.post("/v1/messages", json={"messages": FOX, "max_tokens": 1}).json()["id"]
    eventually(lambda: all(f"request {each!r}" in caplog.text for each in ("header", "body", own)))


def test_version_and_ping(web):
    assert web.get("/version").json() == {"version": version("draftwire")}
    assert web.get("/ping").status_code == web.post("/ping").status_code == 200


def test_cors_is_off_unless_asked_for(web, services, target):
    origin, allowed = "http://page.test", "access-control-allow-origin"
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    assert allowed not in web.options(CHAT, headers={"origin": origin} | asking).headers
    gateway = services.gateway(target, allowed_origins=[origin], api_keys=["key"])
    with httpx.Client(base_url=gateway.url, trust_env=False) as page:
        preflight = page.options(CHAT, headers={"origin": origin} | asking)
        assert (preflight.status_code, preflight.headers[allowed]) == (200, origin)
        refused = page.post(CHAT, headers={"origin": origin})
        assert (refused.status_code, refused.headers[allowed]) == (401, origin)
        assert allowed not in page.post(CHAT, headers={"origin": "http://other.test"}).headers
