import threading

import anthropic
import httpx
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from draftwire_engine.engine import Engine
from draftwire_gateway.entrypoints.http.common import block_reply as reply
from tests.support.http import named_events
from tests.support.scripted import ANSWER, CALL, REMARK, THOUGHT

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
OSLO = [{"role": "user", "content": "Oslo?"}]
ASK = {"model": "", "messages": OSLO, "tools": [{"name": "weather", "input_schema": CITY}]}
TURN = f"[assistant]<think>{THOUGHT}</think>{REMARK}<tool_call>{CALL}</tool_call><eos>"


def connect(gateway, **key):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    settings = {"max_retries": 0, "http_client": transport, **(key or {"api_key": "none"})}
    return anthropic.Anthropic(base_url=gateway.url, **settings)


@pytest.fixture(scope="module")
def client(thinker):
    with connect(thinker) as client:
        yield client


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_turn_streams_as_it_reads_whole_and_goes_back_as_history(client, prompts, display):
    body = ASK | {"system": "Be brief.", "thinking": {"type": "adaptive", "display": display}}
    whole = client.messages.create(**body, max_tokens=99)
    Message.model_validate(whole.to_dict())
    with client.messages.stream(**body, max_tokens=99) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thought, text, call = message.content
        assert thought.thinking == ("" if display == "omitted" else THOUGHT)
        assert (text.text, call.name, call.input) == (REMARK, "weather", {"city": "Oslo"})
        assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", 10)
        prompt_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert client.messages.count_tokens(**body).input_tokens == prompt_tokens

        result = {"type": "tool_result", "tool_use_id": call.id, "content": "sun"}
        turns = [{"role": "assistant", "content": message.content}]
        turns.append({"role": "user", "content": [result]})
        answer = client.messages.create(**body | {"messages": OSLO + turns}, max_tokens=99)
        assert ([each.text for each in answer.content], answer.stop_reason) == (
            [ANSWER],
            "end_turn",
        )
        assert prompts[-1].endswith(f"{TURN}[tool{call.id}]sun<eos>[tell]")
    assert streamed.usage.cache_read_input_tokens > 0


def test_a_stream_is_kept_alive_while_its_prompt_is_read(thinker, monkeypatch):
    pinged, forward = threading.Event(), Engine.forward
    monkeypatch.setattr(reply, "PING_SECONDS", 0.01)
    monkeypatch.setattr(Engine, "forward", lambda *args: pinged.wait(30) and forward(*args))
    url, body = f"{thinker.url}/v1/messages", ASK | {"max_tokens": 1, "stream": True}
    with httpx.stream("POST", url, json=body, trust_env=False, timeout=30) as response:
        names = (line for line in response.iter_lines() if line.startswith("event: "))
        first = [next(names), next(names)]
        pinged.set()
        assert first == ["event: message_start", "event: ping"]
        assert [*names][-1] == "event: message_stop"


def test_every_event_has_the_anthropic_packages_shape(web):
    body = {"messages": OSLO, "max_tokens": 9, "seed": 1}
    events = named_events(web.post("/v1/messages", json=body | {"stream": True}))
    parsed = pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    assert [each.type for each in parsed[:2] + parsed[-3:]] == [
        *("message_start", "content_block_start"),
        *("content_block_stop", "message_delta", "message_stop"),
    ]
    assert parsed[-2].delta.stop_reason == "max_tokens"
    chat = web.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    assert "".join(each.delta.text for each in parsed[2:-3]) == chat["content"]


def test_a_request_in_the_shape_of_claude_codes(client, prompts):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("no")], "is_error": True}
    message = client.beta.messages.create(
        **ASK
        | {
            "messages": [
                *OSLO,
                {"role": "assistant", "content": [use]},
                {"role": "user", "content": [result, text("Again.")]},
                {"role": "system", "content": "Hurry."},
            ]
        },
        system=[text("x-anthropic-billing-header: cch=1;"), text("One."), text("Two.")],
        max_tokens=8000,
        metadata={"user_id": "u"},
        thinking={"type": "enabled", "budget_tokens": 7999},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        betas=["context-management-2025-06-27"],
    )
    assert message.stop_reason == "tool_use"
    assert "[effort high][system]One.\nTwo.<eos>[user]Oslo?" in prompts[-1]
    assert prompts[-1].endswith("[tool1]Error: no<eos>[user]Again.\n\nHurry.<eos>[ask]")


def test_thinking_off_a_stop_sequence_and_a_prefill(client):
    def create(**fields):
        return client.messages.create(**{"model": "", "messages": OSLO} | fields, max_tokens=99)

    cut = create(thinking={"type": "disabled"}, stop_sequences=["sun"])
    assert (cut.content[0].text, cut.stop_reason) == ("It is ", "stop_sequence")
    assert cut.stop_sequence == "sun"
    begun = create(messages=[*OSLO, {"role": "assistant", "content": "It is"}])
    assert [each.text for each in begun.content] == [" sunny."]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "content[0].type: 'image'",
        ),
        ({"tools": [{"type": "computer_20250124", "name": "computer"}]}, "computer_20250124"),
        ({"tool_choice": {"type": "tool", "name": "other"}}, "not among the tools"),
        ({"container": "c"}, "container"),
        ({"system": "a" * 3000}, "prompt is too long"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_anthropics_shape(client, fields, cause):
    with pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(**ASK | fields, max_tokens=9, stream=True)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert cause in body["error"]["message"]


def test_the_key_may_come_in_either_header(services, target):
    gateway = services.gateway(target, api_keys=["right"])
    for header in ("api_key", "auth_token"):
        with connect(gateway, **{header: "right"}) as client:
            assert client.messages.count_tokens(model="", messages=OSLO).input_tokens
        refused = pytest.raises(anthropic.AuthenticationError, match="authentication_error")
        with connect(gateway, **{header: "wrong"}) as client, refused:
            client.messages.create(model="", messages=OSLO, max_tokens=1)
