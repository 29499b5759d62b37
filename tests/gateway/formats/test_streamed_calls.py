"""Calls in pieces, calls that end a thought, and calls that a prefill began."""

import itertools
import json
import random
import re
from dataclasses import replace

import pytest
from pydantic_core import from_json

from draftwire.client.options import build_request
from draftwire.v1.gateway_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from draftwire_gateway.entrypoints.http.common.custom_input import CustomInput
from draftwire_gateway.formats.tools import INPUT_SCHEMA
from draftwire_gateway.inputs.validation import validate
from draftwire_gateway.outputs.processor import OutputProcessor
from draftwire_gateway.outputs.tool_calls import ToolCallParser
from tests.gateway.formats.test_tool_calls import (
    ARGUMENTS,
    CALLS,
    SCHEMA,
    TOKENS,
    TOOLS,
    calls_of,
    model_of,
)
from tests.support.chats import HELLO, TEMPLATE, allows, matcher_of, parsed, served

DAMAGE = ["", '"', "\n", "<", "{", "}", "]", ",", "\\", "\\ud83d", "\\ud83d\\ude00", "é", " ", "1e"]


def read(format, pieces, streams=True):
    parser = ToolCallParser(format, {"f": json.dumps(SCHEMA)}, single=False, streams=streams)
    text = "".join([parser.feed(piece, is_last=False) for piece in pieces])
    text += parser.feed("", is_last=True)
    calls = {}
    for piece in parser.calls:
        arguments = calls.get(piece.index, [""])[0] + piece.arguments
        assert isinstance(
            from_json(arguments, allow_partial=True), dict
        )  # As Anthropic's SDK does.
        calls[piece.index] = arguments, piece.complete
    return text, list(calls.values())


@pytest.mark.parametrize("family", CALLS)
def test_pieces_join_to_the_whole_call_or_never_become_json(family):
    format, rng, call = model_of(family).formats.tools, random.Random(0), CALLS[family]
    texts = [call[:end] for end in range(len(call) + 1)]
    for _ in range(60):
        start = rng.randrange(len(call))
        texts.append(call[:start] + rng.choice(DAMAGE) + call[start + rng.randrange(3) :])
    for text in texts:
        rest, calls = read(format, text)
        assert read(format, [text]) == (rest, calls), text
        whole_rest, whole = read(format, [text], streams=False)
        if format.parameter and whole and isinstance(json.loads(whole[0][0]).get("b"), str):
            continue  # A stream that began this object cannot fall back to its text.
        assert [each for each, complete in calls if complete] == [each for each, _ in whole], text
        for arguments in (each for each, complete in calls if not complete):
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)
        assert rest == whole_rest or not calls[-1][1], text


@pytest.mark.parametrize("family", CALLS)
@pytest.mark.parametrize("value", ["0471", "k"])
def test_a_long_string_is_sent_as_it_is_written(family, value):
    if (family, value) == ("gemma4", "k"):
        value = "}"
    before = CALLS[family][: CALLS[family].index({"k": '"k"', "}": '}<|"'}.get(value, value))]
    text = before + '"' * (value == "k") + "word " * 200
    rest, [(arguments, complete)] = read(model_of(family).formats.tools, text)
    assert (rest, arguments.count("word"), complete) == ("", 200, False)


@pytest.mark.parametrize("family", CALLS)
def test_a_raw_control_character_in_a_string_is_escaped(family):
    format, raw = model_of(family).formats.tools, "}\n\t]\r\n\x1b{"
    expected = ARGUMENTS | {"a": raw, "b": {"k": [1, raw, None]}}
    text = re.sub(r'0471|(?<=[">])}(?="|<\|")', raw, CALLS[family])
    for pieces, streams in ((text, True), ([text], True), ([text], False)):
        rest, [(arguments, _)] = read(format, pieces, streams)
        assert (rest, json.loads(arguments)) == ("", expected)


@pytest.mark.parametrize("family", ["hermes", "llama3_json", "mistral", "glm47", "deepseek_v32"])
def test_a_backslash_that_starts_no_escape_is_text(family):
    format, stray = model_of(family).formats.tools, "\\d+\\. C:\\users\\ud8 \\\n\\u12\\é"
    text = CALLS[family].replace('"}"', f'"{stray}\\\\d\\n\\u00e9\\"\\u"')
    expected = ARGUMENTS | {"b": {"k": [1, f'{stray}\\d\né"\\u', None]}}
    for pieces, streams in ((text, True), ([text], True), ([text], False)):
        rest, [(arguments, _)] = read(format, pieces, streams)
        assert (rest, json.loads(arguments)) == ("", expected)
    _, [(start, _)] = read(format, text.partition("é")[0])
    assert "users" in start


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "gemma4"])
def test_a_stream_that_is_resumed_within_a_call_goes_on_with_its_pieces(family):
    model = model_of(family)
    request = validate(build_request(HELLO, {"tools": TOOLS, "stream_tool_calls": True}), model)
    tokens = model.codec.encode(f"So.{CALLS[family]}")
    expected = list(OutputProcessor(request, model.codec).process(tokens).chunk.tool_calls)
    for cut in range(1, len(tokens), 7):
        resumed = replace(request, resumed_answers=(tuple(tokens[:cut]),))
        processor = OutputProcessor(resumed, model.codec)
        rest = processor.process(tokens[cut:]).chunk
        assert [*processor.replayed.tool_calls, *rest.tool_calls] == expected
    assert (expected[0].text_offset, expected[-1].complete) == (3, True)


def test_an_answer_with_a_malformed_call_does_not_end_in_calls():
    bad = '<tool_call>{"name": "f", "arguments": {"a": "x" "b"}}</tool_call>'
    answer = parsed(model_of("hermes"), CALLS["hermes"] + bad, tools=TOOLS, stream_tool_calls=True)
    assert [call.complete for call in answer.tool_calls] == [True, False]
    assert (answer.text, answer.reason) == (bad, FINISH_REASON_STOP)


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "kimi_k2", "deepseek_v32", "mistral"])
def test_calls_that_end_an_unclosed_thought_are_read(family):
    model, call = served(TEMPLATE + "{# <think> #}", tool_call_parser=family), CALLS[family]
    for streams in (False, True):
        options = {"tools": TOOLS, "stream_tool_calls": streams}
        answer = parsed(model, f"<think>{call} or so.\n\n{call}\n{call}\n", **options)
        assert (answer.reasoning, answer.text) == (f"{call} or so.", "")
        assert calls_of(answer) == [("f", ARGUMENTS)] * 2
        assert answer.reason == FINISH_REASON_TOOL_CALLS
    for thought, after in ((call, "</think>"), (f"{call} no", ""), (call[:-30], "")):
        answer = parsed(model, f"<think>{thought}{after}", tools=TOOLS)
        assert (answer.reasoning, answer.tool_calls) == (thought.rstrip("\n"), [])


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "glm47", "kimi_k2", "deepseek_v32"])
def test_a_grammar_lets_calls_end_an_unclosed_thought_and_holds_them(family, special):
    call = CALLS[family]
    tokens = re.findall(r"</?(?:tool_call|arg_\w+)>|<\|\w+\|>|｜DSML｜", call) * special
    model = served(TEMPLATE + "{# <think> #}", added=tokens, tool_call_parser=family)
    for options in ({"tool_choice": "required"}, {}, {"json_object": True}):
        matcher = matcher_of(model, tools=[TOOLS[0] | {"strict": True}], **options)
        for thought in (f"So.\n{call}", f"{call} or so.\n{call}\n{call}", f"{call}</think>{call}"):
            assert allows(matcher, model, f"<think>{thought}")
        for thought in ("So.", f"{call} no", call.replace("null", "nil")):
            assert not allows(matcher, model, f"<think>{thought}")


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("family", ["hermes", "qwen3_coder"])
def test_a_call_in_a_thought_cannot_pass_for_a_mention_of_its_marker(family, special):
    call, tokens = CALLS[family], ["<tool_call>", "</tool_call>"] * special
    model = served(TEMPLATE + "{# <think> #}", added=tokens, tool_call_parser=family)
    matcher = matcher_of(model, tools=[TOOLS[0] | {"strict": True}])
    for mention in ("<tool_call> tags", "`<tool_call>`", "<tool_call></tool_call> tags"):
        assert allows(matcher, model, f"<think>Use {mention}.\n{call}")
    for space in ("", " ", "\t", " \n", "\r\n"):
        wrong = re.sub("(?i)true", "1", call).replace("\n", space, 1)
        assert not allows(matcher, model, f"<think>{wrong}\n{call}")


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("family", [each for each in CALLS if each != "openai"])
def test_no_spelling_of_a_call_escapes_a_strict_schema(family, special):
    call, template = CALLS[family], TEMPLATE + "{# <think> #}"
    template += "{# [TOOL_CALLS] #}" * (family == "mistral list")
    tokens = dict.fromkeys(TOKENS.findall(call) * special)
    model = served(template, added=tokens, tool_call_parser=family.split()[0])
    tools = [TOOLS[0] | {"strict": True}]
    format = validate(build_request(HELLO, {"tools": tools}), model).parsing.tool_format
    wrong = re.sub("(?i)true(?!.>)", "1", call)
    bare = wrong.removeprefix(format.section[0]).removesuffix(format.section[1])
    spellings = [bare, *(bare.replace(format.open, each, 1) for each in format.other_opens)]
    spellings += [wrong.replace("[{", ",{", 1), wrong.replace("<tool_call>\n<f", "<f", 1)]
    spellings += [
        each[:at] + extra + each[at:]
        for each in (wrong, spellings[-1])
        for at in range(40)
        for extra in " ,."
    ]
    matcher = matcher_of(model, tools=tools)
    assert allows(matcher, model, call)
    for before, each in itertools.product(("", "<think>"), dict.fromkeys(spellings)):
        if allows(matcher, model, answer := f"{before}{each}\n{call}"):
            for _, arguments in calls_of(parsed(model, answer, tools=tools)):
                assert arguments.get("c", True) is True, answer


def test_a_required_call_may_go_with_a_response_format():
    model = model_of("hermes")
    matcher = matcher_of(model, tools=TOOLS, tool_choice="required", json_object=True)
    assert allows(matcher, model, CALLS["hermes"])
    assert not allows(matcher, model, "{}")


@pytest.mark.parametrize("options", [{}, {"json_object": True}])
def test_a_strict_call_without_its_opening_tag_is_held_to_its_schema(options):
    model = served(TEMPLATE + "{# <think> #}", tool_call_parser="qwen3_coder")
    matcher = matcher_of(model, tools=[TOOLS[0] | {"strict": True}], **options)
    for before in ("", "<think>So.\n"):
        call = before + CALLS["qwen3_coder"].removeprefix("<tool_call>\n")
        assert allows(matcher, model, call)
        assert not allows(matcher, model, call.replace("True", "1"))


@pytest.mark.parametrize("streams", [False, True])
def test_a_call_that_a_prefill_began_is_read_whole(streams):
    start, middle, rest = CALLS["hermes"].partition("0471")
    messages = [*HELLO, {"role": "assistant", "content": start}]
    options = {"tools": TOOLS, "tool_choice": "required", "stream_tool_calls": streams}
    answer = parsed(
        model_of("hermes"), middle + rest, messages, continue_final_message=True, **options
    )
    assert (answer.text, calls_of(answer)) == ("", [("f", ARGUMENTS)])


@pytest.mark.parametrize(
    ("family", "arguments", "text"),
    [
        ("hermes", '"arguments": {"input": "a\\n\\u00e9", "other": "b"}', "a\né"),
        ("hermes", '"arguments": {"other": "b", "input": "a\\né"}', "a\né"),
        ("hermes", '"arguments": {"patch": "a"}', "a"),
        ("hermes", '"arguments": {"input": {"text": "a"}}', "a"),
        ("hermes", '"arguments": {"input": {"é": 1}}', '{"é": 1}'),
        ("hermes", '"arguments": {"input": {"a": "b", "c": "d"}}', '{"a": "b", "c": "d"}'),
        ("hermes", '"arguments": "a\\né"', "a\né"),
        ("hermes", '"input": "a"', "a"),
        ("qwen3_coder", "<parameter=patch>\na\né\n</parameter>", "a\né"),
        ("qwen3_coder", '<parameter=body>\n{"a":"b"}\n</parameter>', '{"a":"b"}'),
        ("qwen3_coder", "<parameter=code>\n1.50\n</parameter>", "1.50"),
        ("qwen3_coder", "a\né", "a\né"),
        ("qwen3_coder", "", ""),
    ],
)
def test_a_custom_tools_input_is_its_text_whatever_wraps_it(family, arguments, text):
    body = f"<function=f>\n{arguments}\n</function>"
    body = f'{{"name": "f", {arguments}}}' if family == "hermes" else body
    tools, reader = {"f": json.dumps(INPUT_SCHEMA)}, CustomInput()
    parser = ToolCallParser(model_of(family).formats.tools, tools, single=False, streams=True)
    assert not any(parser.feed(each, is_last=False) for each in f"<tool_call>{body}</tool_call>")
    assert parser.count == 1
    assert "".join(reader.feed(each.arguments) for each in parser.calls) + reader.flush() == text


def test_a_schemas_byte_order_mark_does_not_reach_the_parser():
    request = build_request(HELLO, {"tools": TOOLS})
    clean = validate(request, model_of("hermes"), ()).parsing.tools
    for tool in request.chat.tools:
        tool.parameters = tool.parameters and "\ufeff" + tool.parameters
    assert any(clean.values())
    assert validate(request, model_of("hermes"), ()).parsing.tools == clean
