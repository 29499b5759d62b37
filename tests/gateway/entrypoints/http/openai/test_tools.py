import json
import shutil
from pathlib import Path

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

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
