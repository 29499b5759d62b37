"""Reasoning through the parser, the grammar and the chat template, without a model."""

import re

import pytest

from draftwire.errors import StartupError
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.formats.selection import select_formats
from tests.support.chats import HELLO, TEMPLATE, allows, matcher_of, parsed, prompt_of, served

TOOLS = [{"name": "f"}]
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
THINKING = TEMPLATE + "{# <think> <tool_call> #}"
ANALYSIS = "<|channel|>analysis<|message|>hm\nso<|end|>"
NEXT = "<|start|>assistant"
# What the prompt ends with, the thought, and what stands between it and the answer.
THOUGHTS = [
    ("qwen3", "", "<think>\nhm\nso\n</think>", "\n\n"),
    ("deepseek_r1", "<think>\n", "hm\nso\n</think>", "\n\n"),
    ("glm45", "", "\n<think>hm\nso</think>", "\n"),
    ("gemma4", "", "<|channel>thought\nhm\nso\n<channel|>", ""),
    ("gemma4", "<|channel>thought\n", "hm\nso\n<channel|>", ""),
    ("mistral", "", "[THINK]hm\nso[/THINK]", ""),
    ("openai_gptoss", "", ANALYSIS, f"{NEXT}<|channel|>final<|message|>"),
]


def opening(text):
    return {"template_variables": {"opening": text}}


@pytest.fixture(scope="module", params=["special", "added", "text"])
def thinker(request):
    tokens = {} if request.param == "text" else {request.param: TAGS}
    return served(THINKING, reasoning_parser="none", **tokens)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(("name", "prompt", "thought", "gap"), THOUGHTS)
def test_a_thought_is_kept_apart_and_a_grammar_starts_after_it(name, prompt, thought, gap, special):
    tokens = dict.fromkeys(re.findall(r"<[^<>]+>|\[/?THINK\]", prompt + thought + gap))
    model = served(special=tokens if special else (), reasoning_parser=name)
    for run in (1, 3, 99):
        answer = parsed(model, f"{thought}{gap}42", run=run, **opening(prompt))
        assert (answer.reasoning, answer.text) == ("hm\nso", "42")
        assert answer.reasoning_tokens == len(model.codec.encode(thought))
    structures = {
        "regex": "[0-9]+",
        "json_schema": {"type": "integer"},
        "grammar": 'root ::= digit+\ndigit ::= [0-9] | "(" root ")"',
    }
    for kind, structure in structures.items():
        matcher = matcher_of(model, **{kind: structure}, **opening(prompt))
        assert allows(matcher, model, f"{thought}{gap}42")
        for wrong in (f"{thought}{gap}no", f"{thought}{gap}no{thought}{gap}42", thought[:-12]):
            assert not allows(matcher, model, wrong)
        assert allows(matcher, model, gap.removeprefix(NEXT).strip() + "42") == (not prompt)


def test_gpt_oss_is_always_parsed_and_may_think_between_messages():
    model = served(TEMPLATE + "{# <|channel|>analysis to=functions. #}")
    call = f"{NEXT}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{}}"
    preamble = f"{NEXT}<|channel|>commentary<|message|>Looking.<|end|>{NEXT}"
    answer = parsed(model, ANALYSIS + preamble + ANALYSIS + call, tools=TOOLS)
    assert (answer.reasoning, answer.text) == ("hm\nso" * 2, "Looking.")
    assert [each.name for each in answer.tool_calls] == ["f"]
    matcher = matcher_of(model, tools=[{"name": "f", "strict": True}])
    assert allows(matcher, model, ANALYSIS + call)
    assert allows(matcher, model, f"{ANALYSIS}{NEXT}<|channel|>final<|message|>No.")
    assert not allows(matcher, model, ANALYSIS + call.replace("{}", '{"a": 1}'))


@pytest.mark.parametrize(
    ("whole", "reasoning", "text"),
    [
        ("\n\nSay <think>a</think>\n", "", None),
        ("<thin", "", None),
        ("\n", "", None),
        (" \r\n a", "", None),
        ("<think>a</think>\n ", "a", " "),
        ("<think>a</think>b<think>c</think>", "a", "b<think>c</think>"),
        ("<think>\n\n</think>\n\n  b", "", "  b"),
        ("<think>a <think> b </thin", "a <think> b </thin", ""),
    ],
)
def test_only_the_start_of_an_answer_opens_a_thought(thinker, whole, reasoning, text):
    answer = parsed(thinker, whole, separate_reasoning=True)
    assert (answer.reasoning, answer.text) == (reasoning, whole if text is None else text)


def test_a_users_tag_opens_no_thought(thinker):
    answer = parsed(thinker, "a", [{"role": "user", "content": "<think>"}], separate_reasoning=True)
    assert (answer.text, answer.reasoning_tokens) == ("a", 0)


@pytest.mark.parametrize("prompt", ["", "<think>"])
def test_a_call_within_a_thought_is_not_a_call(thinker, prompt):
    whole = f"<think>{CALL}</think>No need.".removeprefix(prompt)
    apart = parsed(thinker, whole, tools=TOOLS, separate_reasoning=True, **opening(prompt))
    assert (apart.reasoning, apart.text, apart.tool_calls) == (CALL, "No need.", [])
    joined = parsed(thinker, whole, tools=TOOLS, **opening(prompt))
    shown = re.sub("</?think>", "", whole) if len(thinker.codec.special_tokens) > 1 else whole
    assert (joined.reasoning, joined.text, joined.tool_calls) == ("", shown, [])
    assert joined.reasoning_tokens == 0


@pytest.mark.parametrize("before", [" ", "\r\n", "\n \n", "<think></think>\n"])
def test_white_space_or_an_earlier_thought_does_not_hide_a_thought(thinker, before):
    whole = f"{before}<think>{CALL}</think>\nNo need."
    apart = parsed(thinker, whole, tools=TOOLS, separate_reasoning=True)
    assert (apart.reasoning, apart.text, apart.tool_calls) == (CALL, "No need.", [])
    joined = parsed(thinker, whole, tools=TOOLS)
    shown = re.sub("</?think>", "", whole) if len(thinker.codec.special_tokens) > 1 else whole
    assert (joined.text, joined.tool_calls) == (shown, [])


def test_a_required_or_strict_call_may_follow_a_thought_that_ponders_one(thinker):
    whole = f"<think>Or <tool_call>?</think>\n\n{CALL}"
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert allows(matcher_of(thinker, separate_reasoning=True, **required), thinker, whole)
    assert allows(matcher_of(thinker, tools=[{"name": "f", "strict": True}]), thinker, whole)
    assert len(parsed(thinker, whole, separate_reasoning=True, **required).tool_calls) == 1


def test_without_a_parser_a_grammar_holds_for_all_of_the_text(thinker):
    options = {"tools": TOOLS, "tool_choice": "required", **opening("<think>")}
    matcher = matcher_of(thinker, **options)
    assert allows(matcher, thinker, CALL)
    assert not allows(matcher, thinker, f"hm</think>{CALL}")
    assert len(parsed(thinker, CALL, **options).tool_calls) == 1


def test_a_prompt_that_ends_the_thought_leaves_room_for_no_other(thinker):
    options = {"regex": "a", "separate_reasoning": True, **opening("<think>\n\n</think>\n\n")}
    matcher = matcher_of(thinker, **options)
    assert allows(matcher, thinker, "a")
    assert not allows(matcher, thinker, "<think></think>a")


def test_a_grammar_that_names_the_closing_tag_covers_the_thought_itself():
    model = served(THINKING, added=TAGS, reasoning_parser="auto")
    matcher = matcher_of(model, grammar='start: <think> /<h/ </think> "<b>" // <nothing>')
    assert allows(matcher, model, "<think><h</think><b>")
    assert not allows(matcher, model, "<think>a</think><think><h</think><b>")
    with pytest.raises(InvalidRequest, match="<nothing> is not a special token"):
        matcher_of(model, grammar="start: <nothing>")
    with pytest.raises(InvalidRequest, match="neither Lark"):
        matcher_of(model, grammar="what")


HISTORY = (
    "{{ reasoning_effort }} {{ enable_thinking }} {% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }};{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
SAID = {"role": "assistant", "reasoning": "hm", "content": "so"}


@pytest.mark.parametrize(
    ("last", "options", "prompt"),
    [
        (SAID, {}, "  [user]hello;[assistant]<think>hm</think>so;[assistant]"),
        (SAID, {"add_generation_prompt": False}, "[assistant]<think>hm</think>so;"),
        (SAID, {"continue_final_message": True}, "[assistant]<think>hm</think>so"),
        (SAID | {"content": ""}, {"continue_final_message": True}, "[assistant]<think>hm"),
        (HELLO[0], {"reasoning_effort": "low"}, "low True [user]hello;[user]hello;[assistant]"),
        (HELLO[0], {"reasoning_effort": "none"}, "low False [user]hello;[user]hello;[assistant]"),
    ],
)
def test_what_the_template_is_given(last, options, prompt):
    assert prompt_of(served(HISTORY), [*HELLO, last], **options).endswith(prompt)


@pytest.mark.parametrize(
    ("last", "reasoning"),
    [
        (SAID, ""),
        (SAID | {"content": ""}, "a"),
        ({"role": "assistant", "content": "<think>h"}, "a"),
    ],
)
def test_a_continued_message_goes_on_in_its_thought_or_after_it(last, reasoning):
    model = served(HISTORY, reasoning_parser="auto")
    assert parsed(model, "a", [*HELLO, last], continue_final_message=True).reasoning == reasoning
    with pytest.raises(InvalidRequest, match="cannot go together"):
        prompt_of(model, continue_final_message=True, add_generation_prompt=True)


def test_a_message_with_calls_is_not_continued_as_if_it_had_none():
    last = SAID | {"tool_calls": [{"name": "f", "arguments": "{}"}]}
    with pytest.raises(InvalidRequest, match="with tool calls cannot be continued"):
        prompt_of(served(HISTORY), [*HELLO, last], continue_final_message=True)


def test_by_default_a_thought_is_kept_apart_and_may_precede_a_schema():
    model, whole = served(THINKING), "hm</think>42"
    answer = parsed(model, whole, **opening("<think>"))
    assert (answer.reasoning, answer.text) == ("hm", "42")
    assert allows(matcher_of(model, json_schema={}, **opening("<think>")), model, whole)
    assert parsed(model, whole, separate_reasoning=False, **opening("<think>")).text == whole


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"thinking_token_budget": 99}])
def test_a_model_without_reasoning_keeps_its_text_and_its_schema(options):
    model, whole = served(TEMPLATE + "{# <tool_call> #}"), "<think>\nhm</think>\n42"
    answer = parsed(model, whole, **options)
    assert (answer.reasoning, answer.text) == ("", whole)
    assert not allows(matcher_of(model, json_schema={}, **options), model, whole)


def test_an_unknown_parser_is_refused_with_the_known_ones():
    with pytest.raises(
        StartupError, match=r"--reasoning-parser has no 'x'; it takes auto, .*qwen3"
    ):
        select_formats("", "x")
    with pytest.raises(StartupError, match=r"--tool-call-parser has no 'x'; .*hermes"):
        select_formats("", None, "x")
