"""Efforts, kept thoughts, tools and odd results, through real chat templates."""

import re

import pytest

from draftwire_gateway.entrypoints.http.anthropic.request import MessagesRequest
from draftwire_gateway.entrypoints.http.responses.request import ResponsesRequest
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.chat import render_chat
from tests.support.chats import prompt_of, served
from tests.support.real_templates import model_with, real_model, rendered

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}
TOOLS = [{"name": "cat", "description": "Reads a file."}]


def calling(*ids):
    return {"role": "assistant", "tool_calls": [{"id": each, "name": "cat"} for each in ids]}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


@pytest.mark.parametrize(
    ("name", "effort", "shown"),
    [
        ("qwen3_8", "high", "set to xhigh"),
        ("qwen3_8", "minimal", "set to low"),
        ("qwen3_8", "none", "<think>\n\n</think>"),
        ("gptoss", "max", "Reasoning: high"),
        ("gptoss", "minimal", "Reasoning: low"),
        ("glm5_2", "low", "Effort: High"),
        ("glm5_2", "xhigh", "Effort: Max"),
        ("mistral_medium_3_5", "minimal", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", "none", '"reasoning_effort": "none"'),
        ("nemotron_3_super", "low", "{reasoning effort: low}"),
        ("deepseekv3_v6", "low", "<｜Assistant｜><think>"),
        ("smollm3", "low", "Mode: /think"),
        ("smollm3", "none", "Mode: /no_think"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(name, effort, shown):
    assert shown in rendered(real_model(name), [SYSTEM, USER], reasoning_effort=effort)


def test_an_effort_starts_a_thought_that_only_the_default_system_prompt_asks_for():
    model = model_with(
        "{% if messages[0].role != 'system' %}Help.{{ ' Ponder.' if thinking }}{% endif %}"
        "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    )
    assert rendered(model, [USER], reasoning_effort="low") == "Help. Ponder.[Go.]"
    assert rendered(model, [SYSTEM, USER], reasoning_effort="low") == "[Be brief.\n\nPonder.][Go.]"
    assert rendered(model, [SYSTEM, USER], reasoning_effort="none") == "[Be brief.][Go.]"


@pytest.mark.parametrize("name", ["qwen3_6", "glm4_7", "gemma4", "qwen3"])
@pytest.mark.parametrize("keeps", [False, True])
def test_both_agent_apis_keep_a_loops_thoughts_past_a_note_and_earlier_ones_if_asked(name, keeps):
    def thought(text):
        return {"type": "thinking", "thinking": text}

    def item(text):
        return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}

    call = {"type": "tool_use", "id": "a", "name": "cat", "input": {}}
    reminder = {"type": "text", "text": "<system-reminder>NOTE</system-reminder>"}
    messages = [
        USER,
        {"role": "assistant", "content": [thought("OLD"), {"type": "text", "text": "Yes."}]},
        USER,
        {"role": "assistant", "content": [thought("NEW"), call]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}, reminder]},
    ]
    edits = [{"type": "clear_thinking_20251015", "keep": "all"}] * keeps
    anthropic = {"messages": messages, "max_tokens": 1, "context_management": {"edits": edits}}
    items = [
        *(USER, item("OLD"), {"role": "assistant", "content": "Yes."}, USER, item("NEW")),
        {"type": "function_call", "call_id": "a", "name": "cat", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": ""},
        {"role": "developer", "content": "NOTE"},
    ]
    responses = {"input": items, "reasoning": {"context": "all_turns" if keeps else "auto"}}
    for api, body in ((MessagesRequest, anthropic), (ResponsesRequest, responses)):
        [request] = api.model_validate(body).to_requests(0)
        prompt = render_chat(request.chat, real_model(name))
        assert [prompt.count(each) for each in ("OLD", "NEW", "NOTE")] == [keeps, 1, 1]


@pytest.mark.parametrize("name", ["smollm3", "gemma3", "phi3", "phi4", "phi4_mini", "deepseekv3"])
def test_the_model_sees_its_tools_and_the_answers_schema_once(name):
    prompt = rendered(real_model(name), [USER], tools=TOOLS, json_schema={"title": "Weather"})
    assert prompt.count("Reads a file.") == prompt.count('{"title": "Weather"}') == 1
    assert ('<|tool|>[{"name": "cat"' in prompt) == (name == "phi4_mini")


def test_a_missing_result_keeps_its_place_and_a_late_one_changes_no_earlier_text():
    model, first = real_model("qwen2_5"), [USER, calling("a", "b"), result("b", "B")]
    before = rendered(model, first)
    assert "no result.\n</tool_response>\n<tool_response>\nB" in before
    after = rendered(model, [*first, calling("c"), result("a", "A"), result("c", "C")])
    assert after.startswith(before)
    assert "C\n\nThe earlier call of cat (a) returned:\nA\n</tool_response>" in after


def test_results_without_ids_go_by_their_order():
    history = [USER, calling("", ""), result("", "A"), result("", "B")]
    assert "A\n</tool_response>\n<tool_response>\nB" in rendered(real_model("qwen3"), history)


@pytest.mark.parametrize(("call_id", "result_id"), [("", ""), ("same", "same"), ("{}", "")])
def test_a_result_that_no_id_places_goes_by_its_name(call_id, result_id):
    calls = [{"id": call_id.format(name), "name": name} for name in ("cat", "ls", "pwd")]
    named = [result(result_id, name.upper()) | {"name": name} for name in ("ls", "cat")]
    history = [USER, {"role": "assistant", "tool_calls": calls}, result(result_id, "PWD"), *named]
    assert re.findall("CAT|LS|PWD", rendered(real_model("qwen3"), history)) == ["CAT", "LS", "PWD"]


def test_calls_that_end_a_chat_lack_a_result_only_if_an_answer_is_to_follow():
    model, history = real_model("qwen3"), [USER, calling("a")]
    assert "returned no result" in rendered(model, history)
    assert "returned no result" not in rendered(model, history, add_generation_prompt=False)


@pytest.mark.parametrize(
    "name", ["gemma3", "llama3_1", "mistral_nemo", "mistral_large_4", "qwen3_6"]
)
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_a_chat_that_the_user_does_not_end_is_shown_whole(name, tools):
    prefill = {"role": "assistant", "content": "Well"}
    for rest in ([], [calling("a"), result("a", "DONE")], [prefill], [USER, prefill]):
        continues = prefill in rest
        history = [SYSTEM, *rest]
        prompt = rendered(real_model(name), history, tools=tools, continue_final_message=continues)
        assert all(prompt.count(each["content"]) == 1 for each in history if "content" in each)
        assert prompt.count("Reads a file.") == len(tools)
        assert prompt.endswith("Well") == continues


def test_keeping_thoughts_does_not_disturb_a_prefill():
    prefill = {"role": "assistant", "reasoning": "IDEA", "content": "So"}
    for name in ("qwen3", "qwen3_6", "glm4moe", "gemma4", "gptoss", "deepseekv3_v6"):
        options = {"continue_final_message": True, "reasoning_effort": "high"}
        options["template_variables"] = {"preserve_thinking": True}
        prompt = rendered(real_model(name), [USER, prefill], **options)
        format = real_model(name).formats.reasoning
        *_, answer = prompt.partition("Go.")
        assert re.fullmatch(r"(?s).*IDEA.*So", answer)
        assert answer.count(format.open) == answer.count("IDEA") == 1


def test_an_empty_answer_that_the_template_refuses_is_left_out_unless_it_is_continued():
    model, empty = real_model("mistral_large_4"), {"role": "assistant", "content": ""}
    assert rendered(model, [USER, empty, USER]) == rendered(model, [USER, USER])
    assert rendered(model, [USER, empty], continue_final_message=True).endswith("Go.[/INST]")


def test_a_question_that_is_asked_twice_does_not_list_the_tools_twice():
    history = [USER, {"role": "assistant", "content": "No."}, USER]
    assert rendered(real_model("mistral_nemo"), history, tools=TOOLS).count("Reads a file.") == 1


def test_a_template_that_lists_the_tools_in_each_system_message_gets_only_one():
    model = model_with(
        "{% for m in messages %}[{{ m.content }}{{ tools if m.role == 'system' }}]{% endfor %}",
        tool_call_parser="hermes",
    )
    prompt = rendered(model, [SYSTEM, SYSTEM, USER, SYSTEM], tools=TOOLS)
    assert (prompt.count("Be brief."), prompt.count("Reads a file.")) == (3, 1)


def test_a_template_that_shows_only_a_calls_id_gets_one_with_the_functions_name():
    model = model_with(  # Kimi K2's is like this.
        "{% for m in messages %}{% for c in m.tool_calls %}[{{ c.id }}"
        "{{ c.function.arguments | tojson }}]{% endfor %}{{ m.tool_call_id }}{{ m.content }}"
        "{% endfor %}",
        tool_call_parser="kimi_k2",
    )
    history = [USER, calling("functions.cat:7", "b"), result("b", "B"), result("", "A")]
    assert rendered(model, history) == (
        "Go.[functions.cat:7{}][functions.cat:1{}]functions.cat:7Afunctions.cat:1B"
    )


def test_phi_4_mini_gets_calls_and_results_with_its_own_tokens():
    prompt = rendered(real_model("phi4_mini"), [USER, calling("a"), result("a", "A")], tools=TOOLS)
    assert prompt.endswith(
        '<|assistant|><|tool_call|>[{"name": "cat", "arguments": {}}]<|/tool_call|><|end|>'
        "<|tool_response|>A<|end|><|assistant|>"
    )
    assert not real_model("phi4_mini").formats.separates_reasoning
    assert real_model("phi4_mini_reasoning").formats.separates_reasoning


def test_a_template_with_a_fixed_system_prompt_gets_ours_in_the_users_message():
    model = model_with(  # Phi-4-reasoning's is like this.
        "Use <think>.{% for m in messages if m.role in ('user', 'assistant') %}"
        "[{{ m.role }}:{{ m.content }}]{% endfor %}"
    )
    assert rendered(model, [SYSTEM, USER]) == "Use <think>.[user:Be brief.\n\nGo.]"


@pytest.mark.parametrize(
    ("name", "messages", "cause"),
    [
        ("qwen3", [calling("a"), result("x", "X")], "the id 'x', but no call has"),
        ("qwen3", [calling("a"), result("", "X"), result("", "Y")], "more results than"),
        ("qwen3", [{"role": "critic", "content": "No."}], "cannot show the role 'critic'"),
        ("qwen3", [calling(*[""] * 4097)], "may have 4096 calls, not 4097"),
        ("lfm2_v2", [], "writes calls in a known format"),
    ],
)
def test_what_cannot_be_shown_is_refused_by_name(name, messages, cause):
    with pytest.raises(InvalidRequest, match=cause):
        rendered(real_model(name), [USER, *messages], tools=TOOLS)


def test_a_schema_is_in_the_prompt_only_beside_tools():
    model, schema = served("{{ messages[0].content }}"), {"title": "Weather"}
    assert prompt_of(model, json_schema=schema, tools=TOOLS).endswith('{"title": "Weather"}')
    assert prompt_of(model, json_schema=schema) == "hello"


def test_a_request_overrides_the_servers_template_variables():
    source = real_model("smollm3").codec.chat_template
    model = model_with(source, template_defaults={"enable_thinking": False})
    assert "Mode: /no_think" in rendered(model, [USER])
    for own in ({"reasoning_effort": "low"}, {"template_variables": {"enable_thinking": True}}):
        assert "Mode: /think" in rendered(model, [USER], **own)


@pytest.mark.parametrize("name", ["qwen3_8", "nemotron_3_super", "smollm3"])
@pytest.mark.parametrize("level", ["none", "low", "high"])
def test_the_servers_default_effort_acts_as_a_requests(name, level):
    plain = real_model(name)
    model = model_with(plain.codec.chat_template, template_defaults={"reasoning_effort": level})
    assert rendered(model, [USER]) == rendered(plain, [USER], reasoning_effort=level)
    own = {"reasoning_effort": "medium"}
    assert rendered(model, [USER], **own) == rendered(plain, [USER], **own)


@pytest.mark.parametrize(
    ("name", "order"),
    [
        *((name, "CTR") for name in ("qwen3_6", "gemma3", "glm4_7", "deepseekv3")),
        *((name, "CRT") for name in ("gptoss", "deepseekv3_v6", "deepseekv4_1_flash")),
    ],
)
def test_text_after_a_call_stays_in_place_or_follows_the_result(name, order):
    call = {"role": "assistant", "tool_calls": [{"name": "ls", "arguments": '{"a": "~C"}'}]}
    rest = [{"role": "assistant", "content": "~T"}, {"role": "tool", "content": "~R"}]
    prompt = rendered(real_model(name), [USER, call, *rest], tools=TOOLS)
    assert "".join(each[0] for each in prompt.split("~")[1:]) == order


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "deepseekv3_v6", "nemotron_3_super"])
@pytest.mark.parametrize("keeps", [False, True])
def test_an_answer_that_quotes_a_thoughts_markers_is_shown_whole(name, keeps):
    def prompt(text):
        answer = {"role": "assistant", "reasoning": "IDEA", "content": text}
        variables = {"preserve_thinking": keeps}
        return rendered(real_model(name), [USER, answer, USER], template_variables=variables)

    quoting = "Parse <think> and </think> here."
    assert prompt(quoting) == prompt("PLAIN").replace("PLAIN", quoting)


def test_a_loop_keeps_its_thoughts_where_the_template_has_no_field_for_them():
    def step(thought):
        call = {"role": "assistant", "reasoning": thought, "tool_calls": [{"name": "ls"}]}
        return [USER, call, {"role": "tool", "content": "b"}]

    history = step("earlier") + step("latest")
    prompt = rendered(real_model("smollm3"), history, tools=TOOLS)
    assert "<|im_start|>assistant\n<think>\nlatest\n</think>\n<tool_call>" in prompt
    assert "earlier" not in prompt
    prefill = {"role": "assistant", "reasoning": "last", "content": "So"}
    prompt = rendered(real_model("smollm3"), [USER, prefill], continue_final_message=True)
    assert prompt.endswith("<think>\nlast\n</think>\nSo")
    # This one cuts thoughts out of the text on purpose.
    assert "latest" not in rendered(real_model("deepseek_r1_distill"), history, tools=TOOLS)
