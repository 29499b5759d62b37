import asyncio
import json
import re
from typing import Literal

import agents
import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.http import error_of, named_events, openai_client
from tests.support.scripted import ANSWER, CALL, REMARK, THOUGHT

PATH = "/v1/responses"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
TURN = f"[assistant]<think>{THOUGHT}</think>{REMARK}<tool_call>{CALL}</tool_call><eos>"


@pytest.fixture(scope="module")
def responses(thinker):
    with openai_client(thinker) as client:
        yield client.responses


def post(gateway, **body):
    return httpx.post(gateway.url + PATH, json=body, trust_env=False)


def summary(response):
    thought, message, call = response.output
    return thought.content[0].text, message.content[0].text, call.name, json.loads(call.arguments)


def test_a_turn_streams_as_it_reads_whole_and_goes_back_as_history(responses, prompts):
    body = {"model": "", "input": "Oslo?", "instructions": "Be brief.", "tools": [WEATHER]}
    whole = responses.create(**body, reasoning={"effort": "low"}, store=False)
    assert "[effort low][system]Be brief.<eos>[user]Oslo?<eos>" in prompts[-1]
    with responses.stream(**body) as stream:
        streamed = stream.get_final_response()
    assert summary(whole) == summary(streamed) == (THOUGHT, REMARK, "weather", {"city": "Oslo"})
    assert (whole.status, whole.usage.output_tokens) == ("completed", 10)
    assert 2 <= whole.usage.output_tokens_details.reasoning_tokens <= 4
    assert whole.metrics["speculative_decoding"]["num_accepted_draft_tokens"] > 0

    for output in (whole.output, [item.model_dump() for item in streamed.output]):
        call_id = dict(output[-1])["call_id"]
        result = {"type": "function_call_output", "call_id": call_id, "output": "sun"}
        history = [{"role": "user", "content": "Oslo?"}, *output, result]
        assert responses.create(**body | {"input": history}).output_text == ANSWER
        assert prompts[-1].endswith(f"{TURN}[tool{call_id}]sun<eos>[tell]")


@pytest.mark.parametrize("tool", [WEATHER, {"type": "custom", "name": "weather"}])
def test_every_event_has_the_openai_packages_shape(thinker, tool):
    events = named_events(post(thinker, input="Oslo?", tools=[tool], stream=True))
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    assert [adapter.validate_python(each).sequence_number for each in events] == [
        *range(len(events))
    ]
    items = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    assert items[-1]["type"] == ("function_call" if tool is WEATHER else "custom_tool_call")
    deltas = [
        "".join(e.get("delta", "") for e in events if e.get("item_id") == i["id"]) for i in items
    ]
    assert deltas == [THOUGHT, REMARK, items[-1].get("arguments", items[-1].get("input"))]


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_of_openai_agents_runs_its_tool(thinker, prompts, streams):
    @agents.function_tool
    def weather(city: Literal["Oslo"]) -> str:
        return f"sun in {city}"

    async def run():
        transport = openai.DefaultAsyncHttpxClient(trust_env=False)
        settings = {"api_key": "none", "max_retries": 0, "http_client": transport}
        async with openai.AsyncOpenAI(base_url=f"{thinker.url}/v1", **settings) as client:
            model = agents.OpenAIResponsesModel(thinker.info().model, client)
            agent = agents.Agent(name="a", instructions="Help.", tools=[weather], model=model)
            if not streams:
                return await agents.Runner.run(agent, "Oslo?")
            result = agents.Runner.run_streamed(agent, "Oslo?")
            assert [event async for event in result.stream_events()]
            return result

    agents.set_tracing_disabled(True)
    assert asyncio.run(run()).final_output == ANSWER
    assert TURN in prompts[-1]
    assert "sun in Oslo" in prompts[-1]


def test_a_request_in_the_shape_of_codexs(thinker, prompts):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
    response = post(
        thinker,
        instructions="One.",
        max_output_tokens=4,
        input=[
            message("developer", "Two."),
            message("user", "Three."),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"},
            {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "x"},
            {"type": "custom_tool_call_output", "call_id": "1", "output": "done"},
            message("developer", "Four."),
            message("user", "Five."),
        ],
        tools=[
            {"type": "custom", "name": "patch", "description": "Edits.", "format": grammar},
            {"type": "namespace", "name": "mcp", "description": "", "tools": [WEATHER]},
        ],
        tool_choice="auto",
        parallel_tool_calls=False,
        reasoning={"summary": "auto"},
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="k",
        client_metadata={"a": "b"},
    )
    Response.model_validate(response.json())
    assert "[system]One.\nTwo.<eos>[user]Three.<eos>" in prompts[-1]
    assert prompts[-1].endswith(
        '{"input": "x"}}\n</tool_call><eos>[tool1]done\n\nFour.<eos>[user]Five.<eos>[ask]'
    )
    assert "lark grammar" in prompts[-1]


@pytest.mark.parametrize(
    ("syntax", "definition"), [("regex", '"[0-9]\n/'), ("lark", 'start: "\\"" /[0-9]/ "\\n/"')]
)
def test_a_custom_tools_input_matches_its_grammar(thinker, syntax, definition):
    format = {"type": "grammar", "syntax": syntax, "definition": definition}
    tool = {"type": "custom", "name": "patch"}
    body = {"tools": [tool | {"format": format}], "tool_choice": tool, "thinking_token_budget": 0}
    [call] = post(thinker, input="Oslo?", max_output_tokens=99, **body).json()["output"]
    assert call["type"] == "custom_tool_call"
    assert re.fullmatch('"[0-9]\n/', call["input"])


def test_a_call_in_a_namespace_comes_back_with_it(thinker):
    tool = WEATHER | {"parameters": None}
    tools = [{"type": "namespace", "name": "mcp", "description": "", "tools": [tool]}]
    body = {"chat_template_kwargs": {"enable_thinking": False}, "temperature": 0}
    response = post(thinker, input="Oslo?", tools=tools, tool_choice="required", **body).json()
    call = response["output"][-1]
    assert (call["namespace"], call["name"]) == ("mcp", "weather")


def test_a_schema_and_a_limit_hold(sdk, model):
    class Choice(pydantic.BaseModel):
        is_red: bool

    parsed = sdk.responses.parse(model=model, input="fox", text_format=Choice, temperature=0)
    assert isinstance(parsed.output_parsed, Choice)
    cut = sdk.responses.create(input="fox", max_output_tokens=9, extra_body={"seed": 1})
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    messages = [{"role": "user", "content": "fox"}]
    chat = sdk.chat.completions.create(model=model, messages=messages, max_tokens=9, seed=1)
    assert cut.output_text == chat.choices[0].message.content


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "keeps no responses"),
        ({"store": True}, "store", "false"),
        ({"n": 2}, "n", "no place"),
        ({"tools": [{"type": "computer"}]}, "tools[0].type", "computer"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type", "item_reference"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
            "input_image",
        ),
        ({"max_output_tokens": -1}, "max_output_tokens", "equal to 0"),
        ({"input": "a" * 600}, None, "maximum context length"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(web, fields, param, cause):
    error = error_of(web.post(PATH, json={"input": "fox", "stream": True} | fields), 400)
    assert (error["param"], cause in error["message"]) == (param, True)
    assert error["code"] == (None if param else "context_length_exceeded")
