"""What a model or a tool once put in a history must not fail every later turn."""

import json

import anthropic
import httpx
import pytest

from draftwire_gateway.entrypoints.http.common.body import parse
from draftwire_gateway.entrypoints.http.openai.chat_request import ChatRequest
from draftwire_gateway.inputs.chat import MAX_CALLS, render_chat
from draftwire_gateway.inputs.json_text import MAX_MARKS
from tests.support.http import error_of, openai_client
from tests.support.real_templates import model_with
from tests.support.scripted import ANSWER, TEMPLATE

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = {"role": "user", "content": "Hi"}
CUT, SHOWN = "\ude00 😀 \\ud83d \ud83d", "� 😀 \\ud83d �"


def step(arguments="{}", result="Done."):
    call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": result},
    ]


def bodies(text, arguments):
    """`text` stands in each place that has text. The Messages API takes arguments parsed."""
    user, tool = {"role": "user", "content": text}, {"name": "f", "description": text}
    use = {"type": "tool_use", "id": "a", "name": "f", "input": json.loads(arguments)}
    result = {"type": "tool_result", "tool_use_id": "a", "content": text}
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": arguments}
    output = {"type": "function_call_output", "call_id": "a", "output": text}
    blocks = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    return {
        CHAT: {
            "messages": [user | {"role": "system"}, user, *step(arguments, text)],
            "tools": [{"function": tool}],
        },
        RESPONSES: {
            "instructions": text,
            "input": [user, call, output],
            "tools": [tool | {"type": "function"}],
        },
        MESSAGES: {
            "system": text,
            "messages": [user, *blocks],
            "tools": [tool | {"input_schema": {}}],
            "max_tokens": 9,
        },
    }


@pytest.fixture(scope="module")
def post(thinker):
    """It escapes half a surrogate pair, as JavaScript does."""
    with httpx.Client(base_url=thinker.url, trust_env=False) as client:
        yield lambda path, body: client.post(path, content=json.dumps(body))


@pytest.mark.parametrize("is_escaped", [False, True])
def test_half_an_emoji_is_shown_as_a_replacement_character(thinker, post, prompts, is_escaped):
    given = bodies(CUT, json.dumps({"a": CUT}, ensure_ascii=is_escaped))
    for path, body in given.items():
        assert ANSWER in post(path, body | {"user": CUT}).text
    assert thinker.generate(given[CHAT]["messages"], tools=given[CHAT]["tools"]).wait().text
    assert [each.count("�") for each in prompts] == [10] * 4
    assert [each.count(SHOWN) for each in prompts] == [3] * 4


@pytest.mark.parametrize(
    "field",
    [
        {"stop": [CUT]},
        {"bad_words": [CUT]},
        {"guided_regex": CUT},
        {"cache_salt": CUT},
        {"guided_json": {"properties": {CUT: {}}}},
        {"tools": [{"function": {"name": "f", "parameters": {"const": CUT}}}]},
    ],
    ids=min,
)
def test_half_an_emoji_is_refused_where_it_must_match(post, field):
    body = {"messages": [HI | {"content": CUT}], **field}
    assert error_of(post(CHAT, body), 400)["param"] == min(field)


def test_numbers_that_json_lacks_are_shown(post, prompts):
    for path, body in bodies("Hi", '{"a": [NaN, 1e999, 12345678901234567890123]}').items():
        assert ANSWER in post(path, body).text
        assert '{"a": [NaN, Infinity, 12345678901234567890123]}' in prompts[-1]


def test_a_big_file_in_a_call_meets_only_the_contexts_limit(post, prompts):
    text = "a[{:," * MAX_MARKS
    for path, body in bodies("Hi", json.dumps({"a": text})).items():
        assert "maximum context length" in post(path, body).text
        assert text in prompts[-1]


@pytest.mark.parametrize("value", [[], 1])
def test_arguments_that_come_as_text_have_a_limit_on_their_values_together(post, value):
    arguments = json.dumps({"a": [value] * (MAX_MARKS // 4)})
    error = error_of(post(CHAT, {"messages": [HI, *step(arguments) * 4]}), 400)
    assert f"arguments may have {MAX_MARKS} opening brackets and commas" in error["message"]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        *((empty, {}) for empty in ("", " ", "null", "{")),
        ('\ufeff{"a": "1\n\t2"}', {"a": "1\n\t2"}),
        ('{"a": 1, "b": ["c", "\\u00e9', {"a": 1, "b": ["c", "é"]}),
        ('{"a": "say "hi" now", "b": 1}', None),
        ('{"a": "C:\\dir"}', None),
        ('{"a": 1}{"a": 2}', None),
        ("{'a': 1}", None),
        ("[1]", None),
        ("ls -l", None),
        ('{"a": ' + "9" * 5000 + "}", None),
        *(('{"a": ' * depth + "1" + "}" * depth, None) for depth in (65, 5000)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_arguments_that_are_no_json_object_are_shown(arguments, shown):
    body = parse(json.dumps({"messages": [HI, *step(arguments)]}).encode(), ChatRequest)
    shown = {"unparsed_arguments": arguments} if shown is None else shown
    prompt = render_chat(body.to_chat(), model_with(TEMPLATE))
    assert f'"arguments": {json.dumps(shown, ensure_ascii=False)}}}' in prompt


def test_an_agent_can_reach_the_limit_on_calls():
    chat = parse(
        json.dumps({"messages": [HI, *step() * MAX_CALLS]}).encode(), ChatRequest
    ).to_chat()
    assert render_chat(chat, model_with(TEMPLATE)).count("Done.") == MAX_CALLS


def test_raw_newlines_and_backslashes_in_a_call_reach_each_client_escaped(thinker, answers):
    arguments, tool = {"a": "if x:\r\n\t{}\n\\d C:\\users"}, {"name": "f"}
    answers += [f'<tool_call>{{"name": "f", "arguments": {{"a": "{arguments["a"]}"}}}}'] * 7
    with openai_client(thinker) as sdk:
        chat = {"model": "", "messages": [HI], "tools": [{"type": "function", "function": tool}]}
        with sdk.chat.completions.stream(**chat) as stream:
            completions = [stream.get_final_completion(), sdk.chat.completions.create(**chat)]
        calls = [each.choices[0].message.tool_calls[0].function for each in completions]
        request = {"model": "", "input": "Hi", "tools": [tool | {"type": "function"}]}
        with sdk.responses.stream(**request) as stream:
            calls += stream.get_final_response().output + sdk.responses.create(**request).output
    calls += thinker.generate([HI], tools=[tool]).wait().tool_calls
    assert [json.loads(each.arguments) for each in calls] == [arguments] * 5
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=thinker.url, api_key="none", http_client=transport) as sdk:
        request = chat | {"tools": [tool | {"input_schema": {}}], "max_tokens": 200}
        with sdk.messages.stream(**request) as stream:
            for message in (stream.get_final_message(), sdk.messages.create(**request)):
                assert (message.stop_reason, message.content[0].input) == ("tool_use", arguments)


def test_a_call_too_deep_to_be_sent_back_is_incomplete(post, answers):
    answers.append('<tool_call>{"name": "f", "arguments": {"a": %s}}' % ("[" * 200 + "]" * 200))
    body = {"messages": [HI], "tools": [{"name": "f", "input_schema": {}}], "max_tokens": 500}
    reply = post(MESSAGES, body).json()
    assert reply["stop_reason"] == "end_turn"
    body["messages"] += [{"role": "assistant", "content": reply["content"]}, HI]
    assert post(MESSAGES + "/count_tokens", body).status_code == 200
