"""The client reads OpenAI's shapes as the HTTP API reads what the openai package sends."""

import json

import grpc
import httpx
import openai
import pydantic
import pytest
from openai.types.chat import (
    ChatCompletionFunctionTool,
    ChatCompletionMessage,
    ParsedChatCompletionMessage,
)
from openai.types.shared import ResponseFormatJSONObject, ResponseFormatJSONSchema

from draftwire import DraftwireError
from draftwire.client.options import build_request
from draftwire.v1 import gateway_pb2
from draftwire_cli.llm import _as_batch
from draftwire_gateway.entrypoints.http.common.body import parse
from draftwire_gateway.entrypoints.http.openai.chat_request import ChatRequest


class Weather(pydantic.BaseModel):
    """Of a café."""

    is_sunny: bool


SCHEMA = {"type": "object", "properties": {"é": {"default": None}}}
FUNCTION = {"name": "f", "description": "Does.", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"é": 1}'}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": SCHEMA}}
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b", "cache_control": {}}]
USER = {"role": "user", "content": "hi"}
RESULT = {"role": "tool", "tool_call_id": "c", "content": PARTS}
ANSWER = ChatCompletionMessage(role="assistant", tool_calls=[CALL], annotations=[], reasoning="r")
PARSED = ParsedChatCompletionMessage[Weather](
    role="assistant",
    content="{}",
    parsed=Weather(is_sunny=True),
    tool_calls=[CALL | {"function": CALL["function"] | {"parsed_arguments": {"é": 1}}}],
)


def over_http(messages, options):
    bodies = []

    def record(request):
        bodies.append(request.content)
        return httpx.Response(200, json={})

    http = httpx.Client(transport=httpx.MockTransport(record))
    client = openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=http)
    client.chat.completions.create(model="", messages=messages, **options)
    return parse(bodies[0], ChatRequest).to_requests(0)[0]


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([{"role": "developer", "content": PARTS, "name": "n"}, USER], {}),
        ([{"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}], {}),
        ([ChatCompletionMessage(role="assistant", refusal="No."), USER], {}),
        ([{"role": "assistant", "reasoning_content": "r", "images": [], "prefix": False}], {}),
        ([USER, ANSWER, RESULT], {"tools": TOOLS}),
        ([USER, ANSWER.model_dump(), RESULT], {"tools": TOOLS, "tool_choice": "none"}),
        ([USER, {"role": "assistant", "content": None, "tool_calls": ANSWER.tool_calls}], {}),
        ([USER, PARSED, RESULT], {"tools": [openai.pydantic_function_tool(Weather)]}),
        ([USER], {"tools": [ChatCompletionFunctionTool(**TOOLS[0])], "tool_choice": "auto"}),
        ([USER], {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}),
        ([USER], {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}),
        ([USER], {"response_format": {"type": "text"}, "parallel_tool_calls": True}),
        ([USER], {"response_format": ResponseFormatJSONObject(type="json_object")}),
        ([USER], {"response_format": FORMAT}),
        ([USER], {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}),
        ([USER], {"prediction": {"type": "content", "content": PARTS}}),
    ],
)
def test_the_request_is_the_one_that_http_makes(messages, options):
    assert build_request(messages, options) == over_http(messages, options)


def test_other_spellings_make_the_same_request():
    def request(call, tool, **options):
        messages = [USER, {"role": "assistant", "tool_calls": [call]}]
        return build_request(messages, {"tools": iter([tool]), **options})

    expected = request(CALL, TOOLS[0], response_format=FORMAT)
    assert json.loads(expected.json_schema) == SCHEMA
    assert json.loads(expected.chat.tools[0].parameters) == SCHEMA
    [call] = expected.chat.messages[1].tool_calls
    assert call == gateway_pb2.ToolCall(id="c", name="f", arguments='{"é": 1}')
    flat = {"id": "c", "name": "f", "arguments": {"é": 1}}
    as_object = ResponseFormatJSONSchema(**FORMAT)
    assert request(flat, FUNCTION, json_schema=SCHEMA) == expected
    assert request(call, FUNCTION | {"type": "function"}, response_format=as_object) == expected


def test_a_pydantic_class_is_a_response_format(plain):
    answer = plain.generate([USER], response_format=Weather, max_tokens=3).wait()
    assert answer.text.startswith("{")
    request = build_request("hi", {"response_format": Weather})
    assert json.loads(request.json_schema) == Weather.model_json_schema()


def test_llm_takes_a_chat_that_starts_with_an_object_as_one_prompt():
    assert _as_batch([ANSWER, USER]) == _as_batch([[ANSWER, USER]]) == [[ANSWER, USER]]


@pytest.mark.parametrize(
    ("message", "options", "cause"),
    [
        (USER | {"content": [{"type": "image_url"}]}, {}, "content[0].type: 'image_url' is not"),
        (USER | {"content": [{"type": "text"}]}, {}, "messages[1].content[0].text: field required"),
        (USER | {"content": [{"type": "text", "text": 1}]}, {}, "messages[1]: "),
        (USER | {"content": ["a"]}, {}, "content[0] must be a dict, not str"),
        (USER | {"content": PARTS[0]}, {}, "content must be a string or a list, not dict"),
        (USER, {"stop": "\ud800"}, "stop: "),
        (USER | {"audio": {"id": "a"}}, {}, "messages[1].audio: this field is not supported"),
        (USER | {"prefix": True}, {}, "messages[1].prefix"),
        (USER | {"tool_calls": [CALL | {"type": "custom"}]}, {}, "tool_calls[0].type: 'custom'"),
        (USER | {"tool_calls": [CALL | {"name": "g"}]}, {}, "tool_calls[0].function.name"),
        ("hi", {}, "messages[1] must be a dict, not str"),
        (USER, {"tools": TOOLS[0]}, "tools must be a list, not dict"),
        (USER, {"tools": [Weather]}, "tools[0] must be a dict"),
        (USER, {"tools": [{"type": "web_search"}]}, "tools[0].type: 'web_search'"),
        (USER, {"tools": [{"function": {"name": "f", "params": {}}}]}, "function.params"),
        (USER, {"tools": [{"name": "f", "parameters": {1, 2}}]}, "tools[0]: "),
        (USER, {"tool_choice": "f"}, "tool_choice must be"),
        (USER, {"tool_choice": {"type": "function"}}, "the name of a function"),
        (USER, {"tool_choice": {"type": "allowed_tools"}}, "'allowed_tools' is not supported"),
        (USER, {"tool_choice": {"name": "f"}, "required_tool": "g"}, "cannot go together"),
        (USER, {"parallel_tool_calls": "false"}, "parallel_tool_calls: "),
        (USER, {"response_format": "json"}, "response_format must be a dict"),
        (USER, {"response_format": SCHEMA}, "response_format.type: 'object'"),
        (USER, {"response_format": {"type": "json_schema"}}, "if, and only if"),
        (USER, {"response_format": FORMAT | {"json_schema": {}}}, "schema: field required"),
        (USER, {"response_format": FORMAT, "regex": "a"}, "response_format and regex cannot go"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(message, options, cause):
    with pytest.raises(DraftwireError) as error:
        build_request([USER, message], options)
    assert cause in str(error.value)
    assert error.value.code == grpc.StatusCode.INVALID_ARGUMENT
