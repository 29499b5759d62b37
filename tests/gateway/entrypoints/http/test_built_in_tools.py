"""The providers' own agent libraries run the tools whose schemas they do not send."""

import asyncio
import json

import agents
import anthropic
import httpx
import openai
import pydantic
import pytest
from anthropic.lib.tools._beta_builtin_memory_tool import BetaLocalFilesystemMemoryTool
from anthropic.types.beta import BetaMemoryTool20250818Command
from openai.types.responses import ResponseStreamEvent

from draftwire_gateway.entrypoints.http.common.built_in_tools import ANTHROPIC_TOOLS
from tests.support.http import named_events, openai_client

CALLS = {
    "shell": {"commands": ["ls", "pwd"], "timeout_ms": 5},
    "local_shell": {"command": ["ls", "-l"]},
    "apply_patch": {"type": "update_file", "path": "a", "diff": "@@\n-x\n+y\n"},
}


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def shell(request):
    output, outcome = agents.ShellCommandOutput, agents.ShellCallOutcome
    first, second = request.data.action.commands
    ended = output(stdout=first, stderr="oh", outcome=outcome(type="exit", exit_code=2))
    return agents.ShellResult([ended, output(stdout=second, outcome=outcome(type="timeout"))])


class Editor:
    def update_file(self, operation):
        return agents.apply_diff("x", operation.diff)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("tool", "result"),
    [
        (agents.ShellTool(executor=shell), "ls\noh\n[Exit code 2]\npwd\n[Timed out]"),
        (agents.LocalShellTool(lambda request: "+".join(request.data.action.command)), "ls+-l"),
        (agents.ApplyPatchTool(Editor()), "The patch completed.\ny"),
    ],
    ids=CALLS,
)
def test_openai_agents_runs_the_tool(thinker, answers, prompts, tool, result, streams):
    async def run():
        transport = openai.DefaultAsyncHttpxClient(trust_env=False)
        settings = {"api_key": "none", "max_retries": 0, "http_client": transport}
        async with openai.AsyncOpenAI(base_url=f"{thinker.url}/v1", **settings) as client:
            model = agents.OpenAIResponsesModel(thinker.info().model, client)
            agent = agents.Agent(name="a", tools=[tool], model=model)
            if not streams:
                return await agents.Runner.run(agent, "Go.")
            run = agents.Runner.run_streamed(agent, "Go.")
            assert [event async for event in run.stream_events()]
            return run

    agents.set_tracing_disabled(True)
    answers += [written := call(tool.name, CALLS[tool.name]), "Done."]
    assert asyncio.run(run()).final_output == "Done."
    assert f"[assistant]{written}<eos>[toolcall_" in prompts[-1]
    assert prompts[-1].endswith(f"]{result}<eos>[tell]")


@pytest.mark.parametrize("name", CALLS)
def test_a_chosen_tool_streams_in_the_openai_packages_types(thinker, answers, name):
    answers += [call(name, CALLS[name])] * 2
    body = {"model": "", "input": "Go.", "tools": [{"type": name}], "tool_choice": "required"}
    if name != "local_shell":  # OpenAI has no such choice.
        body["tool_choice"] = {"type": name}
    url = f"{thinker.url}/v1/responses"
    events = named_events(httpx.post(url, json=body | {"stream": True}, trust_env=False))
    *_, added, done, last = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert added.item.type == done.item.type == f"{name}_call"
    assert last.response.output == [done.item]
    assert last.response.to_dict().items() >= {k: body[k] for k in ("tools", "tool_choice")}.items()
    with openai_client(thinker) as sdk, sdk.responses.stream(**body) as stream:
        assert stream.get_final_response().output[0].type == f"{name}_call"


def test_a_command_that_is_cut_off_is_not_a_shell_call(thinker, answers):
    answers.append(call("shell", {"commands": ["echo " + "long " * 99]}))
    with openai_client(thinker) as sdk:
        response = sdk.responses.create(
            input="Go.", tools=[{"type": "shell"}], max_output_tokens=70
        )
    [item] = response.output
    assert (item.type, item.status) == ("function_call", "incomplete")


def test_a_shell_shows_its_skills_unless_the_provider_hosts_it(thinker, answers, prompts):
    answers += ["Yes."] * 2
    skill = {"name": "pdf", "description": "Reads PDFs.", "path": "/skills/pdf"}
    with openai_client(thinker) as sdk:
        for place in ({"type": "local", "skills": [skill]}, {"type": "container_auto"}):
            sdk.responses.create(input="Go.", tools=[{"type": "shell", "environment": place}])
    assert "/skills/pdf/SKILL.md. Reads PDFs." in prompts[0]
    assert prompts[-1] == "[user]Go.<eos>[ask]"


@pytest.fixture
def messages(thinker):
    settings = {"api_key": "none", "http_client": anthropic.DefaultHttpxClient(trust_env=False)}
    with anthropic.Anthropic(base_url=thinker.url, max_retries=0, **settings) as client:
        yield client.beta.messages


ASK = {"model": "", "max_tokens": 200, "messages": [{"role": "user", "content": "Go."}]}


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_runner_keeps_a_memory(messages, answers, tmp_path, stream):
    create = {"command": "create", "path": "/memories/a", "file_text": "Oslo"}
    answers += [call("memory", create), "Done."]
    tools = [BetaLocalFilesystemMemoryTool(str(tmp_path))]
    last = messages.tool_runner(**ASK, tools=tools, stream=stream).until_done()
    assert (last.content[0].text, (tmp_path / "memories/a").read_text()) == ("Done.", "Oslo")


def test_the_memory_tool_has_the_commands_of_the_anthropic_package():
    commands = pydantic.TypeAdapter(BetaMemoryTool20250818Command).json_schema()["$defs"].values()
    ours = ANTHROPIC_TOOLS["memory"][1]["properties"]
    assert ours.keys() == {name for each in commands for name in each["properties"]}
    assert {*ours["command"]["enum"]} == {e["properties"]["command"]["const"] for e in commands}


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "a"}),
        (
            "text_editor_20250728",
            "str_replace_based_edit_tool",
            {"command": "insert", "path": "a", "insert_line": 0, "insert_text": "b"},
        ),
    ],
)
def test_a_call_that_is_held_to_the_schema_has_anthropics_arguments(
    messages, answers, kind, name, arguments
):
    answers.append(call(name, arguments))
    tools = [{"type": kind, "name": name}]
    [use] = messages.create(**ASK, tools=tools, tool_choice={"type": "any"}).content
    assert (use.type, use.name, use.input) == ("tool_use", name, arguments)
