"""The SDKs' rarer inputs reach the prompt as their plain equivalents do."""

import base64
import json
import re

import httpx
import pytest

from tests.support.http import error_of, named_events, openai_client

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = {"role": "user", "content": "Hi"}
F, G = ({"type": "function", "name": name} for name in "fg")
CHAT_F, CHAT_G = ({"type": "function", "function": {"name": name}} for name in "fg")
TOOL = {"name": "f", "input_schema": {}}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
SEARCH = [
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
]


def said(content, role="user"):
    return {"role": role, "content": content}


def result(content, **fields):
    block = {"type": "tool_result", "tool_use_id": "a", "content": content, **fields}
    return {"messages": [HI, said([USE], "assistant"), said([block])]}


def allowed(**fields):
    return {"tool_choice": {"type": "allowed_tools", **fields}}


CASES = {
    "a text document": (
        MESSAGES,
        {
            "messages": [
                said(
                    [{"type": "document", "title": "T", "source": {"type": "text", "data": "Body"}}]
                )
            ]
        },
        {"messages": [said("Title: T\nBody")]},
    ),
    "a search result": (
        MESSAGES,
        result([{"type": "search_result", "title": "T", "source": "S", "content": "Body"}]),
        result("Title: T\nSource: S\nBody"),
    ),
    "a tool reference": (
        MESSAGES,
        result([{"type": "tool_reference", "tool_name": "f"}]),
        result("The tool f is available."),
    ),
    "a failed result": (MESSAGES, result("No.", status="failed"), result("Error: No.")),
    "input examples": (
        MESSAGES,
        {"tools": [TOOL | {"input_examples": [{"a": 1}]}]},
        {"tools": [TOOL | {"description": 'Example input: {"a": 1}'}]},
    ),
    "a cleared reminder": (
        MESSAGES,
        {"messages": [HI, said("Note.", "system") | {"clear_at": "next_user_message"}, HI]},
        {"messages": [HI, HI]},
    ),
    "a removed tool": (
        MESSAGES,
        {
            "tools": [TOOL],
            "messages": [
                HI,
                said(
                    [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}],
                    "system",
                ),
            ],
        },
        {},
    ),
    "thinking between tools": (
        MESSAGES,
        {"thinking": {"type": "between_tools"}},
        {"thinking": {"type": "disabled"}},
    ),
    "Anthropic's web search": (
        MESSAGES,
        {
            "tools": [{"type": "web_search_20250305", "name": "web_search"}, TOOL],
            "messages": [HI, said([*SEARCH, {"type": "text", "text": "Yes."}], "assistant"), HI],
        },
        {"tools": [TOOL], "messages": [HI, said("Yes.", "assistant"), HI]},
    ),
    "OpenAI's web search": (
        RESPONSES,
        {"tools": [{"type": "web_search"}, F], "input": [HI, {"type": "web_search_call"}]},
        {"tools": [F]},
    ),
    "a chat's web search": (CHAT, {"web_search_options": {}, "verbosity": "low"}, {}),
    "allowed tools": (RESPONSES, {"tools": [F, G], **allowed(tools=[G])}, {"tools": [G]}),
    "a chat's allowed tools": (
        CHAT,
        {"tools": [CHAT_F, CHAT_G], **allowed(allowed_tools={"mode": "auto", "tools": [CHAT_G]})},
        {"tools": [CHAT_G]},
    ),
    "added tools": (
        RESPONSES,
        {"tools": [F], "input": [HI, {"type": "additional_tools", "tools": [G]}]},
        {"tools": [F, G]},
    ),
    "a configuration update": (
        RESPONSES,
        {
            "tools": [F],
            "input": [
                HI,
                {
                    "type": "configuration_update",
                    "reasoning": {"effort": "low"},
                    "tools": {"replace": [{"definition": G}]},
                },
            ],
        },
        {"tools": [G], "reasoning": {"effort": "low"}},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_input_gives_the_prompt_of_its_plain_form(thinker, prompts, case):
    path, *forms = CASES[case]
    start = {"input": "Hi"} if path == RESPONSES else {"messages": [HI], "max_tokens": 1}
    with httpx.Client(base_url=thinker.url, trust_env=False) as web:
        for fields in forms:
            response = web.post(path, json=start | fields)
            assert response.status_code == 200, response.text
    assert prompts[0] == prompts[-1]


@pytest.mark.parametrize(
    ("header", "name", "data", "is_text"),
    [
        ("data:text/plain;charset=utf-8;base64,", "a", "é".encode(), True),
        ("data:application/x-yaml;base64,", "a", "é".encode("utf-8-sig"), True),
        ("", "a", "é".encode("utf-16"), True),
        ("", "a", b"PK\0", False),
        ("", "a.PDF", b"%PDF-1.4", False),
        ("data:application/pdf;base64,", "a", b"%PDF-1.4", False),
    ],
)
def test_a_file_is_shown_if_it_is_text(thinker, prompts, header, name, data, is_text):
    file = {"filename": name, "file_data": header + base64.b64encode(data).decode()}
    for path, body in (
        (RESPONSES, {"input": [said([{"type": "input_file", **file}])]}),
        (CHAT, {"messages": [said([{"type": "file", "file": file}])]}),
    ):
        response = httpx.post(thinker.url + path, json=body, trust_env=False)
        if is_text:
            assert prompts.pop() == "[user]File: a\né<eos>[ask]"
        else:
            assert "reads only text" in error_of(response, 400)["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_no_tokens_fills_the_prefix_cache(web, stream):
    body = {"messages": [said("fox " * 50)], "cache_salt": f"warm {stream}"}
    response = web.post(MESSAGES, json=body | {"max_tokens": 0, "stream": stream})
    end = named_events(response)[-2] if stream else response.json()
    assert (end.get("delta", end)["stop_reason"], end["usage"]["output_tokens"]) == (
        "max_tokens",
        0,
    )
    assert not end.get("content")
    assert not end["usage"]["cache_read_input_tokens"]
    assert web.post(MESSAGES, json=body | {"max_tokens": 1}).json()["usage"]["input_tokens"] == 1
    chat = web.post(CHAT, json=body | {"max_tokens": 0, "n": 2}).json()
    assert [each["finish_reason"] for each in chat["choices"]] == ["length"] * 2


def test_token_filters_reach_the_sampler(web):
    a, b = (web.post("/tokenize", json={"prompt": each}).json()["tokens"][-1] for each in "ab")
    body = {"prompt": "fox", "max_tokens": 4, "allowed_token_ids": [a, b]}
    for word, text in (("a", "bbbb"), ("b", "aaaa")):
        answer = web.post("/v1/completions", json=body | {"bad_words": [word]}).json()
        assert answer["choices"][0]["text"] == text


def test_a_response_to_allowed_tools_has_their_mode(thinker):
    body = {"input": "Hi", "tools": [F, G], **allowed(mode="auto", tools=[G])}
    with openai_client(thinker) as sdk:
        assert sdk.responses.create(**body).tool_choice == "auto"


def test_the_older_functions_make_a_loop(thinker):
    ask = {"model": "", "functions": [{"name": "weather"}]}
    with openai_client(thinker) as sdk:
        [choice] = sdk.chat.completions.create(messages=[HI], **ask).choices
        call = choice.message.function_call
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
        with sdk.chat.completions.stream(messages=[HI], **ask) as stream:
            assert stream.get_final_completion().choices[0].message.function_call == call
        history = [HI, choice.message, {"role": "function", "name": "weather", "content": "Sun"}]
        [choice] = sdk.chat.completions.create(messages=history, **ask).choices
        assert choice.message.content == "It is sunny."


def test_a_chats_custom_tool_makes_a_loop(thinker):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "Oslo"}}
    named = {"type": "custom", "custom": {"name": "weather"}}
    ask = {"model": "", "tools": [named | {"custom": {"name": "weather", "format": grammar}}]}
    with openai_client(thinker) as sdk:
        create = sdk.chat.completions.create
        forced = ask | {"messages": [HI], "tool_choice": named, "temperature": 0}
        message = create(**forced).choices[0].message
        [call] = message.tool_calls
        assert (call.type, call.custom.input) == ("custom", "Oslo")
        deltas = [each.choices[0].delta for each in create(**forced, stream=True)]
        pieces = [call.to_dict() for delta in deltas for call in delta.tool_calls or ()]
        assert (pieces[0]["type"], pieces[0]["custom"]["name"]) == ("custom", "weather")
        assert "".join(each["custom"]["input"] for each in pieces) == "Oslo"
        assert not deltas[-1].tool_calls  # Nothing was held back until the end.
        # Without a grammar, this model puts the input under another key.
        free = {"model": "", "messages": [HI], "tools": [named]}
        assert create(**free).choices[0].message.tool_calls[0].custom.input == "Oslo"
        *_, last = create(**free, stream=True)
        assert last.choices[0].delta.tool_calls[0].to_dict()["custom"] == {"input": "Oslo"}
        history = [HI, message, {"role": "tool", "tool_call_id": call.id, "content": "Sun"}]
        assert create(messages=history, **ask).choices[0].message.content == "It is sunny."


def _keep(keep):
    return {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}}


@pytest.mark.parametrize(
    ("path", "fields", "shown"),
    [
        (MESSAGES, _keep("all"), "0123"),
        (MESSAGES, _keep({"type": "all"}), "0123"),
        (MESSAGES, _keep({"type": "thinking_turns", "value": 2}), "123"),
        (MESSAGES, _keep(None), "23"),
        (RESPONSES, {"reasoning": {"context": "all_turns"}}, "0123"),
        (RESPONSES, {"reasoning": {"context": "current_turn"}}, "23"),
    ],
)
def test_the_model_sees_the_thoughts_of_the_turns_that_are_kept(
    thinker, prompts, path, fields, shown
):
    history = []
    for number, question in enumerate(["a", "b", "c", "<system-reminder>d</system-reminder>"]):
        thought, answer = f"thought{number}", {"type": "text", "text": "Yes."}
        if path == MESSAGES:
            thinking = {"type": "thinking", "thinking": thought}
            history += [said(question), said([thinking, answer], "assistant")]
        else:
            item = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]}
            history += [said(question), item, said("Yes.", "assistant")]
    history.append(said("Hurry.", "system"))
    body = {"messages": history, "max_tokens": 1} if path == MESSAGES else {"input": history}
    response = httpx.post(thinker.url + path, json=body | fields, trust_env=False)
    assert response.status_code == 200, response.text
    assert "".join(re.findall(r"<think>thought(\d)", prompts[-1])) == shown


_UNSUPPORTED = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (RESPONSES, {"input": "Hi", "text": {"format": _UNSUPPORTED}}, "text"),
        (RESPONSES, {"input": "Hi", "tools": [F], "tool_choice": G}, "tool_choice"),
        (
            RESPONSES,
            {"input": []},
            "input",
        ),
        (CHAT, {"messages": [HI], "functions": [{"name": "a b"}]}, "functions"),
        (CHAT, {"messages": [HI], "chat_template_kwargs": {"tools": 1}}, "chat_template_kwargs"),
    ],
)
def test_a_refusal_of_a_chat_or_a_grammar_names_the_bodys_field(thinker, path, body, param):
    response = httpx.post(thinker.url + path, json=body, trust_env=False)
    assert error_of(response, 400)["param"] == param


def test_the_gateways_template_variables_are_a_requests_defaults(services, scripted_workers):
    defaults = {"enable_thinking": False}
    gateway = services.gateway(scripted_workers[0], default_chat_template_kwargs=defaults)
    assert gateway.generate([HI]).wait().text == "It is sunny."
    assert gateway.generate([HI], reasoning_effort="low").wait().reasoning == "Look it up."
