"""Each family's calls, as its own chat template writes them, through the parser and the grammar."""

import itertools
import json
import random
import re
import time

import jsonschema
import pytest

from draftwire.v1.gateway_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
)
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.formats.tools import HERMES, TOOL_FORMATS
from draftwire_gateway.outputs.tool_calls import ToolCallParser
from tests.support.chats import HELLO, TEMPLATE, allows, matcher_of, parsed, prompt_of, served
from tests.support.checkpoints import EOS

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string"}, "b": {"type": "object"}, "c": {"type": "boolean"}},
    "required": ["a"],
}
TOOLS = [{"name": "f", "parameters": SCHEMA}]
ARGUMENTS = {"a": "0471", "b": {"k": [1, "}", None]}, "c": True}
JSON, B = json.dumps(ARGUMENTS), json.dumps(ARGUMENTS["b"])
OBJECT = f'{{"name": "f", "arguments": {JSON}}}'
GLM = (
    "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>0471</arg_value>\n<arg_key>b</arg_key>\n"
    f"<arg_value>{B}</arg_value>\n<arg_key>c</arg_key>\n<arg_value>true</arg_value>\n</tool_call>"
)
DSML = (
    '<|calls>\n<|invoke name="f">\n<|parameter name="a" string="true">0471</|parameter>\n'
    f'<|parameter name="b" string="false">{B}</|parameter>\n'
    '<|parameter name="c" string="false">true</|parameter>\n</|invoke>\n</|calls>'
)
CALLS = {
    "hermes": f"<tool_call>\n{OBJECT}\n</tool_call>",
    "qwen3_coder": (
        "<tool_call>\n<function=f>\n<parameter=a>\n0471\n</parameter>\n"
        f"<parameter=b>\n{B}\n</parameter>\n<parameter=c>\nTrue\n</parameter>\n"
        "</function>\n</tool_call>"
    ),
    "llama3_json": f'{{"name": "f", "parameters": {JSON}}}',
    "mistral": f"[TOOL_CALLS]f[ARGS]{JSON}",
    "mistral list": f"[TOOL_CALLS][{OBJECT}]",
    "glm45": GLM,
    "glm47": GLM.replace("\n", ""),
    "deepseek_v3": (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n"
        f"```json\n{JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseek_v31": (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{JSON}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseek_v32": DSML.replace("|calls", "|function_calls").replace("|", "｜DSML｜"),
    "deepseek_v4": DSML.replace("|calls", "|tool_calls").replace("|", "｜DSML｜"),
    "deepseek_v41": DSML.replace("|", "｜DSML｜ "),
    "minimax_m2": re.sub(r' string="\w+"|\|', "", DSML.replace("|calls", "minimax:tool_call")),
    "granite": f"<|tool_call|>[{OBJECT}]",
    "phi4_mini_json": f"<|tool_call|>[{OBJECT}]<|/tool_call|>",
    "nemotron_json": f"<TOOLCALL>[{OBJECT}]</TOOLCALL>",
    "kimi_k2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:7<|tool_call_argument_begin|>"
        f"{JSON}<|tool_call_end|><|tool_calls_section_end|>"
    ),
    "gemma4": (
        '<|tool_call>call:f{a:<|"|>0471<|"|>,b:{k:[1,<|"|>}<|"|>,null]},c:true}<tool_call|>'
    ),
    "openai": f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{JSON}",
}
TOKENS = re.compile(
    r'<\|[\w"/]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[[A-Z_]+\]|｜DSML｜|</?(?:[\w:]*tool_call|arg_\w+)>'
)
ODD_SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{2,4}$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
        "mode": {"enum": ["1", "1 b", 2, True]},
        "size": {"$ref": "#/$defs/size"},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["code", "tree"],
    "additionalProperties": False,
    "$defs": {
        "size": {"type": "integer", "minimum": 1, "maximum": 99},
        "tree": {
            "type": "object",
            "properties": {
                "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 2},
                "under": {"$ref": "#/$defs/tree"},
            },
            "additionalProperties": False,
        },
    },
}


def model_of(family, special=False):
    tokens = dict.fromkeys(TOKENS.findall(CALLS[family])) if special else ()
    template = TEMPLATE + "{# [TOOL_CALLS] #}" * (family == "mistral list")
    return served(template, tokens, tool_call_parser=family.split()[0])


@pytest.fixture(scope="module", params=itertools.product(CALLS, [False, True]), ids=str)
def family(request):
    """With its markers spelled out, and as special tokens."""
    return model_of(*request.param), CALLS[request.param[0]]


def calls_of(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]


def test_every_format_has_a_case():
    assert {model_of(family).formats.tools for family in CALLS} == set(TOOL_FORMATS)


def test_a_call_is_read_however_its_tokens_fall_into_rounds(family):
    model, text = family
    for run in (1, 7, 999):
        answer = parsed(model, text, tools=TOOLS, run=run)
        assert (answer.text, calls_of(answer)) == ("", [("f", ARGUMENTS)])
        assert answer.reason == FINISH_REASON_TOOL_CALLS


def test_a_call_that_is_cut_anywhere_is_whole_or_stays_text(family):
    model, text = family
    tokens = model.codec.encode(text)
    for length in range(1, len(tokens), 5):
        answer = parsed(model, tokens, tools=TOOLS, max_tokens=length, run=999)
        assert answer.reason == FINISH_REASON_LENGTH
        if answer.tool_calls:
            assert calls_of(answer) == [("f", ARGUMENTS)]
        else:
            assert answer.text == model.codec.decode(tokens[:length])


def test_damaged_calls_read_the_same_in_any_pieces_and_lose_no_text(family):
    model, text = family
    rng = random.Random(0)

    def read(pieces):
        parser = ToolCallParser(model.formats.tools, {"f": json.dumps(SCHEMA)}, single=False)
        out = [parser.feed(piece, is_last=False) for piece in pieces]
        return "".join(out) + parser.feed("", is_last=True), parser.calls

    for _ in range(30):
        start = rng.randrange(len(text))
        damaged = text[:start] + rng.choice(["", '"', "\n", "<", "{"]) + text[start + 9 :]
        rest, calls = read([damaged])
        assert read(damaged) == (rest, calls)
        assert all(isinstance(json.loads(call.arguments), dict) for call in calls)
        assert calls or rest == damaged


def test_the_grammar_allows_the_familys_own_call_and_no_other_type(family):
    model, text = family
    strict = [TOOLS[0] | {"strict": True}]
    for options in ({"tools": TOOLS, "tool_choice": "required"}, {"tools": strict}):
        matcher = matcher_of(model, **options)
        assert allows(matcher, model, text)
        assert not allows(matcher, model, re.sub('true(?!")|True', "1", text))
        assert allows(matcher, model, "No <need>.") == ("tool_choice" not in options)


def test_whatever_the_grammar_allows_is_read_as_calls_that_match_the_schema(family):
    model, rng = family[0], random.Random(0)
    options = {"tools": [{"name": "f", "parameters": ODD_SCHEMA}, {"name": "fg"}]}
    grammar = matcher_of(model, tool_choice="required", **options)
    for _ in range(5):
        matcher, tokens = grammar.deep_copy(), []
        while tokens[-1:] != [EOS]:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            tokens.append(rng.choice(allowed))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        answer = parsed(model, tokens, run=999, **options)
        assert (answer.text, answer.reason) == ("", FINISH_REASON_TOOL_CALLS)
        for name, arguments in calls_of(answer):
            jsonschema.validate(arguments, ODD_SCHEMA if name == "f" else {"const": {}})


A = '<tool_call>\n{"name": "a", "arguments": {"x": ["}", "\\"</tool_call>"]}}\n</tool_call>'
CALL_A = ("a", {"x": ["}", '"</tool_call>']})
OPEN_STRING = '<tool_call>{"name": "forecast", "arguments": {"city": "Os</tool_call>'
F = [("f", {})]


@pytest.mark.parametrize(
    ("name", "whole", "text", "calls"),
    [
        ("hermes", f"So <{A}\n{A}\n done", "So <done", [CALL_A, CALL_A]),
        ("hermes", f"So.\n\n{A}", "So.", [CALL_A]),
        ("hermes", f"A <tool_call> tag: {A}", "A <tool_call> tag: ", [CALL_A]),
        ("hermes", '<tool_call>{"arguments": {}, "name": "f"}</tool_call>', "", F),
        ("hermes", '<tool_call>{"name": "f"}', "", F),
        ("hermes", OPEN_STRING, None, []),
        ("hermes", f"{OPEN_STRING}\n{A}", f"{OPEN_STRING}\n", [CALL_A]),
        ("hermes", '<tool_call>{"name":"c","arguments":{"x":1</tool_call>hi', None, []),
        ("hermes", '<tool_call>{"name":"c","arguments":{"x":NaN}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name":"c","args":{"x":1}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name":"c","arguments":{"x":1},"y":2}</tool_call>', None, []),
        ("llama3_json", '{"name":"f","arguments":{},"parameters":{"a":"1"}}', None, []),
        ("glm45", GLM.replace(">c<", ">a<"), None, []),
        ("hermes", '<tool_call>{"name":"c","arguments":[1]}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name":"c","arguments":{"x":"\\ud800"}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": 3}</tool_call><tool_call>[', None, []),
        ("hermes", "\n<tool_call>no</tool_call>\n <tool\n", None, []),
        ("hermes", "<tool_call>" + "[" * 2000 + "</tool_call>", None, []),
        ("llama3_json", '<|python_tag|>{"name": "f", "parameters": {}}', "", F),
        ("llama3_json", "; ".join(['{"name": "f", "parameters": {}}'] * 2), "", F * 2),
        ("llama3_json", '{"name": "f"}; {"name": "Bob", "parameters": {}}', None, []),
        ("llama3_json", 'Write {"name": "f", "parameters": {}}', None, []),
        ("mistral", "So[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}[TOOL_CALLS]f{}", "So", F * 2),
        ("openai", " to=functions.f<|channel|>commentary json<|message|>{}<|call|>", "", F),
        ("granite", '<tool_call>[{"arguments": {}, "name": "f"}]', "", F),
        ("gemma4", "<|tool_call>call:f{a:None}<tool_call|>", "", [("f", {"a": None})]),
        ("gemma4", "<|tool_call>call:f{a:Oslo}<tool_call|>", None, []),
        ("gemma4", "<|tool_call>call:f{'a':1}<tool_call|>", "", [("f", {"a": 1})]),
        ("glm47", "<tool_call>f</tool_call>", "", F),
        ("qwen3_coder", "So.\n<function=f>\n</function>\n</tool_call>", "So.", F),
        ("qwen3_coder", "<function=f></function>\n<function=f></function>", "", F * 2),
        ("qwen3_coder", "<function=other></function> <functional>", None, []),
        ("hermes", '<tool_call>{"name": "f"}\n' * 2, "", F * 2),
        ("kimi_k2", CALLS["kimi_k2"].replace("<|tool_call_end|>", ""), "", [("f", ARGUMENTS)]),
        ("kimi_k2", CALLS["kimi_k2"].partition("begin|>")[2], "", [("f", ARGUMENTS)]),
        ("phi4_mini_json", 'functools[{"name": "f"}, {"name": "f"}] so', "so", F * 2),
        ("phi4_mini_json", '<|tool_call|>{"name": "f"}, {"name": "f"}', "", F * 2),
        ("phi4_mini_json", '<|tool_call|>{"name": "f"}<|/tool_call|>' * 2, "", F * 2),
        ("phi4_mini_json", '<|tool_call|>[{"name": "f"}]', "", F),
        ("phi4_mini_json", "import functools; functools[0]", None, []),
        ("granite", "<|tool_call|>[]", None, []),
        ("glm47", "<tool_call>f<arg_key>a</arg_key></tool_call>", None, []),
        ("qwen3_coder", CALLS["qwen3_coder"].replace("</parameter>", "", 1), None, []),
    ],
)
def test_variants_and_malformed_calls(name, whole, text, calls):
    answer = parsed(model_of(name), whole, tools=TOOLS)
    assert (answer.text, calls_of(answer)) == (whole if text is None else text, calls)
    assert answer.reason == (FINISH_REASON_TOOL_CALLS if calls else FINISH_REASON_STOP)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "471", "471"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "\n  </tool_call> \n", "\n  </tool_call> \n"),
        ({"type": "integer"}, "471", 471),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, "[{1}]", "[{1}]"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"$ref": "#/$defs/text"}, "true", "true"),
        ({}, "0471", "0471"),
        ({}, "[1]", [1]),
    ],
)
def test_a_value_that_does_not_show_its_type_takes_its_schemas(schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}}
    call = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>"
    answer = parsed(model_of("qwen3_coder"), call, tools=[{"name": "f", "parameters": parameters}])
    assert answer.tool_calls[0].arguments == json.dumps({"a": value})


def test_a_single_call_ends_the_answer():
    answer = parsed(model_of("hermes"), A + A + "more", tools=TOOLS, single_tool_call=True)
    assert (answer.text, calls_of(answer)) == ("", [CALL_A])


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("hermes", "call_[0-9a-f]{24}"), ("mistral", "[0-9a-f]{9}"), ("kimi_k2", "functions.f:7")],
)
def test_an_id_is_one_that_the_familys_template_takes_back(name, pattern):
    assert re.fullmatch(pattern, parsed(model_of(name), CALLS[name], tools=TOOLS).tool_calls[0].id)


@pytest.mark.parametrize("special", [False, True])
def test_a_newline_after_the_last_call_forces_no_other(special):
    model = model_of("qwen3_coder", special)
    matcher = matcher_of(model, tools=TOOLS, tool_choice="required")
    assert allows(matcher, model, f"{CALLS['qwen3_coder']}\n" * 2)


def test_a_keyword_that_a_familys_grammar_cannot_enforce_is_refused_by_name():
    tools = [{"name": "f", "parameters": {"minProperties": 1}}]
    with pytest.raises(InvalidRequest, match=r"schema of f: .* minProperties"):
        matcher_of(model_of("qwen3_coder"), tools=tools, tool_choice="required")


@pytest.mark.parametrize("filler", ["\n", " ", "<tool_call>", '"\\', "<parameter=a>", "{a"])
def test_time_is_linear_in_the_answer(filler):
    started = time.process_time()
    for format in (HERMES, *(each for each in TOOL_FORMATS if each.parameter or each.quote)):
        parser = ToolCallParser(format, {}, single=False, streams=True)
        parser.feed(format.open + format.body.split("$name")[0] + "f", is_last=False)
        for _ in range(500):
            parser.feed(filler * (200 // len(filler)), is_last=False)
        parser.feed("." + format.close, is_last=True)
    assert time.process_time() - started < 5  # A quadratic step would take minutes.


def test_a_template_named_tool_use_serves_the_chats_that_have_tools():
    model = served("plain", tool_use_template="{{ tools[0].function.name }} in <tool_call>")
    assert (prompt_of(model), prompt_of(model, tools=TOOLS)) == ("plain", "f in <tool_call>")
    assert calls_of(parsed(model, A, tools=TOOLS)) == [CALL_A]


def test_a_template_that_joins_arguments_as_text_gets_text():
    template = (
        "{% if messages[1]['content'] is none %}"
        "{{ '=' + messages[1].tool_calls[0].function.arguments }}{% endif %}"
    )
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": JSON}]}
    assert prompt_of(served(template, tool_call_parser="deepseek_v3"), [*HELLO, call]) == f"={JSON}"


def test_a_template_that_shows_text_or_calls_is_given_both():
    template = (
        "{% for message in messages %}"
        "{% if message.role == 'assistant' and message['content'] is none %}"
        "{{ message.tool_calls[0].function.name }}{% else %}{{ message.content }}{% endif %};"
        "{% endfor %}"
    )
    both = {"role": "assistant", "content": "so", "tool_calls": [{"name": "f", "arguments": JSON}]}
    model = served(template, tool_call_parser="deepseek_v3")
    assert prompt_of(model, [*HELLO, both], add_generation_prompt=False) == "hello;so;f;"


def test_a_template_that_needs_descriptions_gets_empty_ones():
    template = (
        "{% for tool in tools %}{{ tool.function.name + '(' + tool.function.description + ')' }}"
        "{% for key, each in tool.function.parameters.properties.items() %}"
        "{{ key + each.description }}{% endfor %}{% endfor %}"
    )
    model = served(template, tool_call_parser="hermes")
    assert prompt_of(model, tools=[*TOOLS, {"name": "g", "description": "x"}]) == "f()abcg(x)"


@pytest.mark.parametrize("name", CALLS)
def test_a_template_that_leaves_out_the_tools_gets_them_with_a_call_that_parses(name):
    template = "{{ messages[0].content }}" + "{# [TOOL_CALLS] #}" * (name == "mistral list")
    model, tools = served(template, tool_call_parser=name.split()[0]), [{"name": "NAME"}]
    listing, example, question = prompt_of(model, tools=tools).split("\n\n")
    assert (listing.splitlines()[-1], question) == ('{"name": "NAME"}', "hello")
    [call] = parsed(model, example.partition("\n")[2], tools=tools).tool_calls
    assert (call.name, json.loads(call.arguments)) == ("NAME", {"KEY": "VALUE"})


@pytest.mark.parametrize(
    ("format", "right", "wrong"),
    [
        ("date", "2024-02-29", "2100-02-29"),
        ("date-time", "2025-12-31T23:59:00.5+01:00", "2025-04-31T00:00:00Z"),
        ("duration", "P1DT2H", "P1H"),
        ("email", "a.b+c@d.example", "a@"),
        ("ipv4", "10.0.255.1", "10.0.256.1"),
        ("ipv6", "2001:db8::1", "1::2::3"),
        ("uri", "https://a.example/b?c=%20#d", "a b"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123"),
    ],
)
def test_a_string_that_is_not_json_is_held_to_its_format(format, right, wrong):
    def matcher(format):
        schema = {"properties": {"a": {"type": "string", "format": format}}}
        return matcher_of(model, tools=[{"name": "f", "parameters": schema, "strict": True}])

    model = model_of("glm47")
    call = "<tool_call>f<arg_key>a</arg_key><arg_value>{}</arg_value></tool_call>".format
    assert allows(matcher(format), model, call(right))
    assert not allows(matcher(format), model, call(wrong))
    with pytest.raises(InvalidRequest, match="the format colour"):
        matcher("colour")
