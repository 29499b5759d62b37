import json
import shutil
from pathlib import Path

import anthropic
import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from draftwire.errors import DraftwireError
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.http import over_grpc

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}{% endfor %}" + CHAT_TEMPLATE
)
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
NAMES = ("weather", "time")
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS, "strict": True}}
    for name in NAMES
]
FOX = [{"role": "user", "content": "fox"}]


@pytest.fixture(scope="module")
def hermes(lasting_services, tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("hermes"), dirs_exist_ok=True)
    Path(folder, "chat_template.jinja").write_text(TEMPLATE)
    target = lasting_services.target(str(folder))
    return lasting_services.gateway(
        target, lasting_services.draft("ngram"), num_speculative_tokens=4
    )


@pytest.fixture(scope="module")
def chats(hermes):
    with openai.OpenAI(base_url=f"{hermes.url}/v1", api_key="none", max_retries=0) as client:
        yield client.chat.completions


def functions(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


def test_several_calls_stream_as_they_read_whole_and_as_grpc_gives_them(hermes, chats):
    # The bias against the end of the sequence makes it go on calling.
    options = {"max_tokens": 180, "logit_bias": {0: -100}}
    body = {"model": "", "messages": FOX, "tools": TOOLS, "tool_choice": "required", **options}
    whole = chats.create(**body).choices[0].message
    assert len({call.id for call in whole.tool_calls}) == len(whole.tool_calls) >= 2

    state = ChatCompletionStreamState()
    for chunk in chats.create(**body, stream=True):
        state.handle_chunk(chunk)
    assert functions(state.current_completion_snapshot.choices[0].message) == functions(whole)

    tools = [{"name": name, "parameters": json.dumps(PARAMETERS)} for name in NAMES]
    chat = {"messages": FOX, "tools": tools, "tool_choice": "TOOL_CHOICE_REQUIRED"}
    [expected] = over_grpc(hermes, chat=chat, **options)
    assert (whole.content or "") == expected.text
    assert "".join(arguments for _, arguments in functions(whole)) == "".join(
        piece.arguments for piece in expected.tool_calls
    )


def test_a_named_call_goes_back_as_the_openai_package_gives_it(chats):
    named = {"type": "function", "function": {"name": "time"}}
    with chats.stream(model="", messages=FOX, tools=TOOLS, tool_choice=named) as stream:
        first = stream.get_final_completion().choices[0]
    [call] = first.message.tool_calls
    whole = chats.create(model="", messages=FOX, tools=TOOLS, tool_choice=named).choices[0].message
    assert (whole.content, functions(whole)) == (None, functions(first.message))
    assert (first.finish_reason, call.function.name) == ("tool_calls", "time")
    jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)

    result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
    lengths = [
        chats.create(
            model="", messages=[*FOX, turn, result], tools=TOOLS, tool_choice="none", max_tokens=1
        ).usage.prompt_tokens
        for turn in (first.message, first.message.model_dump(), {"role": "assistant"})
    ]
    assert lengths[0] == lengths[1] > lengths[2]


def test_a_call_that_a_stop_string_cuts_short_is_not_offered_to_run(chats):
    cut = chats.create(model="", messages=FOX, tools=TOOLS, tool_choice="required", stop="city")
    assert cut.choices[0].finish_reason == "stop"


def test_thousands_of_labels_or_optional_properties_are_within_the_limits(chats):
    labels = [f"label number {number}" for number in range(2000)]
    answer = chats.create(model="", messages=FOX, extra_body={"guided_choice": labels})
    assert answer.choices[0].message.content in labels
    schema = {"type": "object", "properties": {each: {"const": 1} for each in labels[:1000]}}
    answer = chats.create(model="", messages=FOX, max_tokens=9, extra_body={"guided_json": schema})
    assert answer.choices[0].message.content.startswith("{")


@pytest.mark.parametrize("cut", [{}, {"stop_sequences": ["slo", "ima"]}])
def test_anthropics_accumulator_reads_a_calls_pieces_as_the_whole_reply_has_it(hermes, cut):
    tools = [{"name": "f", "input_schema": PARAMETERS}]
    body = {"model": "", "messages": FOX, "tools": tools, "max_tokens": 180, **cut}
    body |= {"tool_choice": {"type": "tool", "name": "f"}, "extra_body": {"seed": 1}}
    with anthropic.Anthropic(base_url=hermes.url, api_key="none") as client:
        whole = client.messages.create(**body)
        with client.messages.stream(**body) as stream:
            assert sum(event.type == "input_json" for event in stream) > 1
            streamed = stream.get_final_message()
    assert [each.input for each in streamed.content] == [each.input for each in whole.content]
    assert streamed.stop_reason == whole.stop_reason == ("stop_sequence" if cut else "tool_use")


def test_a_custom_tools_input_streams_and_a_cut_off_call_can_be_sent_back(hermes):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "(ab\n){20}"}
    body = {
        "model": "",
        "input": FOX,
        "tools": [{"type": "custom", "name": "f", "format": grammar}],
    }
    body |= {"tool_choice": {"type": "custom", "name": "f"}, "extra_body": {"seed": 1}}
    with openai.OpenAI(base_url=f"{hermes.url}/v1", api_key="none") as client:
        with client.responses.stream(**body) as stream:
            deltas = [each.delta for each in stream if each.type.endswith("input.delta")]
            whole = stream.get_final_response()
        assert len(deltas) > 5
        assert "".join(deltas) == whole.output[0].input == "ab\n" * 20
        most = whole.usage.output_tokens - 40
        [cut] = client.responses.create(**body, max_output_tokens=most).output
        assert cut.status == "incomplete"
        assert cut.input
        assert whole.output[0].input.startswith(cut.input)

        call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"input": "a'}
        result = {"type": "function_call_output", "call_id": "a", "output": "not JSON"}
        again = body | {"input": [*FOX, call, result], "max_output_tokens": 1}
        assert client.responses.create(**again).usage.output_tokens == 1


def test_a_grammar_starts_where_a_prefill_ends(hermes):
    def answer(prefill, **options):
        messages = [*FOX, {"role": "assistant", "content": prefill}]
        return hermes.generate(messages, continue_final_message=True, **options).wait()

    schema = PARAMETERS | {"properties": {"city": {"const": "Oslo"}}}
    for prefill in ('{"city":', '\n {"ci', '{"city": "Oslo"}'):
        assert json.loads(prefill + answer(prefill, json_schema=schema).text) == {"city": "Oslo"}
    assert answer("ab", regex="abcd").text == "cd"
    assert answer("a", grammar='root ::= "ab" "c"').text == "bc"
    tools = [{"name": "f", "parameters": schema}]
    [call] = answer('<tool_call>\n{"name": "f", "argu', tools=tools, required_tool="f").tool_calls
    assert json.loads(call.arguments) == {"city": "Oslo"}
    with pytest.raises(DraftwireError, match=r"prefill that the schema.* cannot continue"):
        answer("Sure!", json_schema=schema)
