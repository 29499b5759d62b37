import json
import re

import jsonschema
import pytest

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.body import parse
from draftwire_gateway.entrypoints.http.openai.chat_request import ChatRequest
from draftwire_gateway.entrypoints.http.openai.logprobs import chat_logprobs, completion_logprobs
from tests.support.http import over_grpc

FOX = [{"role": "user", "content": "fox"}]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": [1, 2]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}


def translated(default_max_tokens=0, **body):
    raw = json.dumps({"messages": FOX, **body}).encode()
    [request] = parse(raw, ChatRequest).to_requests(default_max_tokens)
    return request


def test_a_chat_equals_grpcs_whole_and_streamed(sdk, model, plain):
    parts = [{"type": "text", "text": "the"}, {"type": "text", "text": "fox"}]
    messages = [{"role": "developer", "content": "dog"}, {"role": "user", "content": parts}]
    same = [{"role": "system", "content": "dog"}, {"role": "user", "content": "the\nfox"}]
    expected = plain.generate(same, max_tokens=25).wait()
    body = {"model": model, "messages": messages, "max_completion_tokens": 25}
    body["extra_body"] = {"return_token_ids": True}

    whole = sdk.chat.completions.create(**body)
    [choice] = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.finish_reason, whole.object) == ("length", "chat.completion")
    assert whole.prompt_token_ids == expected.start.prompt_token_ids

    stream = sdk.chat.completions.create(
        **body, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = stream
    pieces = [chunk.choices[0] for chunk in chunks]
    assert "".join(piece.delta.content or "" for piece in pieces) == expected.text
    assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
    assert pieces[0].token_ids == expected.token_ids[:1]
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_logprobs_equal_grpcs_whole_and_streamed(sdk, model, plain):
    [expected] = over_grpc(plain, chat={"messages": FOX}, max_tokens=70, logprobs=3)
    body = {"model": model, "messages": FOX, "max_tokens": 70, "logprobs": True, "top_logprobs": 3}
    content = sdk.chat.completions.create(**body).choices[0].logprobs.content
    assert len(content) == 70
    for ours, theirs in zip(content, expected.logprobs, strict=True):
        assert [(bytes(each.bytes), each.logprob) for each in (ours, *ours.top_logprobs)] == [
            (each.utf8, each.logprob) for each in (theirs.token, *theirs.top)
        ]
    pieces = (each.choices[0].logprobs for each in sdk.chat.completions.create(**body, stream=True))
    assert [each for piece in pieces if piece for each in piece.content] == content


def test_logprobs_are_finite_and_parts_of_characters_keep_apart():
    tokens = [
        {"text": "\ufffd", "utf8": b"\xe2", "logprob": float("-inf")},
        {"text": "\ufffd", "utf8": b"\x80", "logprob": float("nan")},
    ]
    position = gateway_pb2.Logprobs(token=tokens[0], top=tokens)
    assert chat_logprobs([position])["content"][0]["logprob"] == -9999
    assert completion_logprobs([position], 0)["top_logprobs"] == [
        {"bytes:\\xe2": -9999, "bytes:\\x80": -9999}
    ]


@pytest.mark.parametrize(
    "option",
    [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            }
        },
        {"structured_outputs": {"json": SCHEMA}},
        {"guided_json": json.dumps(SCHEMA)},
    ],
)
def test_each_way_to_give_a_schema_is_held_to(sdk, model, option):
    [choice] = sdk.chat.completions.create(model=model, messages=FOX, extra_body=option).choices
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"response_format": {"type": "json_object"}}, r"\s*\{.*"),
        ({"structured_outputs": {"json_object": True}}, r"\s*\{.*"),
        ({"structured_outputs": {"regex": "[0-9]{4}"}}, "[0-9]{4}"),
        ({"guided_regex": "[0-9]{4}", "response_format": {"type": "text"}}, "[0-9]{4}"),
        ({"structured_outputs": {"choice": ["a.b (c)", "x|y"]}}, r"a\.b \(c\)|x\|y"),
        ({"guided_choice": ["<é> /\\\n~&#-"]}, re.escape("<é> /\\\n~&#-")),
    ],
)
def test_the_other_structures_are_held_to(sdk, model, option, pattern):
    answer = sdk.chat.completions.create(
        model=model, messages=FOX, max_tokens=20, extra_body=option
    )
    assert re.fullmatch(pattern, answer.choices[0].message.content, re.DOTALL)


def test_the_models_own_limit_is_only_a_default():
    assert not translated().HasField("max_tokens")
    assert translated(9).max_tokens == 9
    assert translated(9, max_tokens=20).max_tokens == 20
    assert translated(9, max_tokens=20, max_completion_tokens=30).max_tokens == 30


def test_tools_and_their_history_reach_the_request_path():
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    chat = translated(
        messages=[
            {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "name": "f", "content": "4"},
        ],
        tools=[
            {"function": {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}}
        ],
        tool_choice={"type": "function", "function": {"name": "f"}},
        parallel_tool_calls=False,
        chat_template_kwargs={"enable_thinking": False},
    ).chat
    assert chat == gateway_pb2.Chat(
        messages=[
            {"role": "assistant", "tool_calls": [{"id": "c1", "name": "f", "arguments": "{}"}]},
            {"role": "tool", "tool_call_id": "c1", "name": "f", "content": "4"},
        ],
        tools=[{"name": "f", "description": "d", "parameters": json.dumps(SCHEMA), "strict": True}],
        required_tool="f",
        single_tool_call=True,
        template_variables='{"enable_thinking": false}',
    )
    assert translated(tool_choice="none").chat.tool_choice == gateway_pb2.TOOL_CHOICE_NONE
