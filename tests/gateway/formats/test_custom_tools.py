"""A custom tool's grammar, within calls that escape their strings and calls that do not."""

import itertools
import json
import random
import re
from functools import partial

import pytest

from draftwire_gateway.entrypoints.http.common.tools import InputFormat
from draftwire_gateway.errors import InvalidRequest
from tests.gateway.formats.test_tool_calls import CALLS, model_of
from tests.support.chats import allows, matcher_of, parsed
from tests.support.checkpoints import EOS

dumps = partial(json.dumps, ensure_ascii=False)
SPELLINGS = {
    "hermes": lambda text: (
        f'<tool_call>\n{{"name": "f", "arguments": {dumps({"input": text})}}}\n</tool_call>'
    ),
    "qwen3_coder": lambda text: (
        f"<tool_call>\n<function=f>\n<parameter=input>\n{text}\n</parameter>\n</function>\n"
        "</tool_call>"
    ),
}
PATCH = r"""
// Lines of any text, each of which ends where an escape begins.
start: "*** Begin" LF file+ "*** End" LF?
?file: "*** Add: " /(.+)/ LF line+ -> added
     | "*** Delete: " /(.+)/ LF
line: ("+" | "-") /.*/ LF

%import common.LF
"""
SUMS = """
start: sum
sum: sum ("+" | "-") atom | atom
atom: NUMBER | ESCAPED_STRING | "(" sum ")" | "[" [list] "]"
list: sum ("," list)?
%import common (NUMBER, ESCAPED_STRING, WS)
%ignore WS
"""
AMBIGUOUS = 'start: e\ne: e "+" e | e "*" e | "-" e | "(" e ")" | "1"'
NESTED = "(" * 16 + "1" + ")" * 16


def tool(grammar):
    return {"tools": [{"name": "f", "input_grammar": grammar}]}


@pytest.fixture(scope="module", params=SPELLINGS)
def matches(request):
    model, spell = model_of(request.param), SPELLINGS[request.param]

    def compiled(grammar):
        matcher = matcher_of(model, **tool(grammar))
        return lambda text: allows(matcher, model, spell(text))

    return compiled


@pytest.mark.parametrize(
    ("grammar", "right", "wrong"),
    [
        (
            PATCH,
            ['*** Begin\n*** Add: é\n+\tsay("\\n")\n-\n*** End\n'],
            ["*** Begin\n*** Add: a\nb\n*** End", "*** Begin\n*** End", ""],
        ),
        (
            SUMS,
            [' 1.5 + "a\\"b"\n- (2)', NESTED, "1+" * 40 + "1", "[" + "1," * 40 + "[]]"],
            ["1 2", "(1", "1+", "1 .5", '"a'],
        ),
        (AMBIGUOUS, ["1+1*-(1+1)*" * 8 + "1"], ["1+", "(1))"]),
        (
            'start: "se"i ("a".."c")~2..3 D{2} "\\x41\\t/"\r\nD: /\\d/\r\n',
            ["SEab12A\t/", "secab12A\t/"],
            ["sea12A\t/", "sead12A\t/", "seab1A\t/"],
        ),
    ],
    ids=["patch", "sums", "ambiguous", "terminals"],
)
def test_a_call_has_an_input_that_matches_its_grammar(matches, grammar, right, wrong):
    is_allowed = matches(grammar)
    assert [text for text in right + wrong if is_allowed(text)] == right


@pytest.mark.parametrize(
    "regex", [r'[^"]\\?', ".+", "(?s:.)/.", r'(?i)A\s|"{2}', r"^[]\n\\a]*$", r"\W\x01?", "a|\n"]
)
def test_a_regex_matches_what_pythons_does(matches, regex):
    is_allowed = matches(InputFormat(type="grammar", syntax="regex", definition=regex).as_lark())
    texts = ["".join(each) for n in (1, 2) for each in itertools.product('an"\\\n\x01', repeat=n)]
    for text in [*texts, "\n/a", "a/\n"]:
        assert is_allowed(text) == bool(re.fullmatch(regex, text)), text


@pytest.mark.parametrize("family", CALLS)
def test_whatever_the_masks_allow_is_parsed_as_a_matching_input(family):
    model, rng = model_of(family, special=True), random.Random(0)
    options = tool(r'start: /[0-9]{2}/ ("\n" /["\\a]{1,3}/)?') | {"required_tool": "f"}
    start = matcher_of(model, **options)
    for _ in range(3):
        matcher, tokens = start.deep_copy(), []
        while EOS not in tokens:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            tokens.append(rng.choice(allowed))
            matcher.consume_token(tokens[-1])
        [call] = parsed(model, tokens, **options).tool_calls
        assert re.fullmatch(r'[0-9]{2}(\n["\\a]{1,3})?', json.loads(call.arguments)["input"])


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('a: "x"', "start is not defined"),
        ("start: b", "b is not defined"),
        ('start: "x" start', "no text matches"),
        ('start: ("x"', "where it needs '\\)'"),
        ("start: %json {}", "%json"),
        ('start: "a"..', "cannot follow"),
        ("start: /a)/", "did not open"),
        ("start: /[a/", "class open"),
        ("%import common.NONE", "common has no NONE"),
        ("start: " + "(" * 9999, "nests too deep"),
        ("#" * 40_000, "32768 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(InvalidRequest, match=cause):
        matcher_of(model_of("hermes"), **tool(grammar))
