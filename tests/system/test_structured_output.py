"""Grammars and tool calls, with speculation on."""

import json
import re
import threading

import jsonschema
import pytest
from transformers import AutoTokenizer

from draftwire import DraftwireError
from draftwire.v1.gateway_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from draftwire_gateway.structured import sandbox
from draftwire_gateway.structured.constraint import Constraint
from tests.support.checkpoints import EOS, with_tools
from tests.support.workloads import assert_same_as_plain, calls_of, outcome

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 3},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": 1, "maximum": 99}},
}
TOOLS = [{"name": "order", "description": "é", "parameters": SCHEMA}, {"name": "wait"}]
CHAT = [{"role": "user", "content": "```json"}]


def sampled(seed, **options):
    return CHAT, {"temperature": 1, "seed": seed, **options}


def test_answers_match_their_schema_or_regex(speculative, plain):
    pattern = r"(?s)[^@]{10,30}@\d{3}"
    batch = [sampled(seed, json_schema=SCHEMA) for seed in range(4)]
    batch += [sampled(seed, regex=pattern) for seed in range(4)]
    answers = assert_same_as_plain(speculative, plain, [*batch, sampled(0, max_tokens=30)])
    for answer in answers[:4]:
        jsonschema.validate(json.loads(answer.text), SCHEMA)
    assert all(re.fullmatch(pattern, answer.text) for answer in answers[4:8])
    assert {answer.finish.reason for answer in answers[:8]} == {FINISH_REASON_STOP}
    assert all(answer.finish.speculation.accepted_draft_tokens for answer in answers[4:8])


def test_a_json_object_is_one(speculative, plain, tiny):
    closing = dict.fromkeys(AutoTokenizer.from_pretrained(tiny).convert_tokens_to_ids([*'"}']), 5)
    batch = [sampled(seed, json_object=True, logit_bias=closing) for seed in range(4)]
    for answer in assert_same_as_plain(speculative, plain, batch):
        assert isinstance(json.loads(answer.text), dict)


@pytest.mark.parametrize(("owner", "name"), [(Constraint, "mask"), (sandbox, "survives")])
def test_a_hard_grammar_holds_up_nobody_else(speculative, plain, monkeypatch, owner, name):
    options = {"regex": f"[a-z ]{{40}}{name}", "max_tokens": 20}
    known = {"regex": "[a-z ]{99}", "max_tokens": 50, "timeout": 30} if name == "survives" else {}
    speculative.generate("fox", **known).wait()
    expected = plain.generate("fox", **options).wait().token_ids
    entered, gate, real = threading.Event(), threading.Event(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: entered.set() or (gate.wait(60) and real(*a)))
    hard = [speculative.generate("fox", **options) for _ in range(12)]
    assert entered.wait(60)
    bystander = speculative.generate("fox " * 300, **{"max_tokens": 50, "timeout": 30} | known)
    assert bystander.wait().token_ids
    gate.set()
    assert [stream.wait().token_ids for stream in hard] == [expected] * 12


def test_a_tree_whose_masks_were_late_is_verified_in_a_later_round(speculative, plain, monkeypatch):
    batch, real = [sampled(1, regex="(?s).*", max_tokens=20), sampled(2)], Constraint.mask
    monkeypatch.setattr(Constraint, "mask", lambda *a: threading.Event().wait(0.01) or real(*a))
    late, _ = assert_same_as_plain(speculative, plain, batch)
    assert late.finish.speculation.accepted_draft_tokens > 0
    assert not late.finish.speculation.fallback_rounds


@pytest.fixture(scope="module", params=[None, "added", "special"])
def hermes(request, lasting_services, tmp_path_factory):
    folder = with_tools(tmp_path_factory.mktemp("hermes"), request.param)
    target = lasting_services.target(folder)
    client = lasting_services.gateway(
        target, lasting_services.draft(folder), num_speculative_tokens=8
    )
    return client, lasting_services.gateway(target), AutoTokenizer.from_pretrained(folder)


def test_several_calls_stream_whole_at_any_draft_length(hermes):
    client, plain, _ = hermes
    forced = {
        "tools": TOOLS,
        "tool_choice": "required",
        "max_tokens": 320,
        "logit_bias": {EOS: -99},
    }
    forced |= {"temperature": 1, "seed": 2}
    answer = plain.generate(CHAT, **forced).wait()
    streams = [client.generate(CHAT, num_speculative_tokens=k, **forced) for k in (1, 3, 8)]
    assert all(outcome(stream.wait()) == outcome(answer) for stream in streams)
    whole = calls_of(answer)
    assert len(whole) == len({call.id for call in answer.tool_calls}) >= 2
    for name, arguments in whole:
        jsonschema.validate(json.loads(arguments), SCHEMA if name == "order" else {"const": {}})


@pytest.mark.parametrize(
    "options", [{"required_tool": "order"}, {"tool_choice": "required", "single_tool_call": True}]
)
def test_one_call_when_one_is_asked_for(hermes, options):
    client, plain, _ = hermes
    batch = [sampled(0, tools=TOOLS[:1], logit_bias={EOS: -99}, **options)]
    [answer] = assert_same_as_plain(client, plain, batch)
    [(name, arguments)] = calls_of(answer)
    assert (name, answer.text, answer.finish.reason) == ("order", "", FINISH_REASON_TOOL_CALLS)
    jsonschema.validate(json.loads(arguments), SCHEMA)


def test_a_strict_tool_leaves_prose_free_and_holds_a_call_to_its_schema(hermes):
    client, plain, tokenizer = hermes
    strict = {"tools": [TOOLS[0] | {"strict": True}], "single_tool_call": True}
    prose = client.generate(CHAT, max_tokens=9, **strict, logit_bias={50: 99}).wait()
    assert (prose.token_ids, prose.tool_calls) == ([50] * 9, [])
    if len(marker := tokenizer.encode("<tool_call>")) == 1:
        # The call, and so the schema, starts at several offsets of a run.
        batch = [sampled(seed, **strict, logit_bias={marker[0]: 6}) for seed in range(5)]
        answers = assert_same_as_plain(client, plain, batch)
        assert len({answer.token_ids.index(marker[0]) for answer in answers}) > 1
        for answer in answers:
            jsonschema.validate(json.loads(answer.tool_calls[0].arguments), SCHEMA)


def test_a_call_that_was_cut_off_does_not_end_its_conversation(hermes):
    with hermes[0].converse() as conversation:
        cut = conversation.generate(CHAT, tools=TOOLS, required_tool="order", max_tokens=55).wait()
        assert not cut.tool_calls
        assert cut.text.startswith('<tool_call>\n{"name": "order", "arguments": {')
        assert conversation.generate(CHAT, tools=TOOLS, max_tokens=1).wait().token_ids


def test_tools_and_earlier_calls_are_rendered_as_transformers_renders_them(hermes):
    client, _, tokenizer = hermes
    result = {"role": "tool", "content": "done", "tool_call_id": "1"}
    ours = {
        "role": "assistant",
        "tool_calls": [{"id": "1", "name": "wait", "arguments": '{"b":1}'}],
    }
    function = {"name": "wait", "arguments": {"b": 1}}
    theirs = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    expected = tokenizer.apply_chat_template(
        [*CHAT, theirs, result], tools=tools, opening="so", tokenize=False
    )
    options = {"tools": TOOLS, "template_variables": {"opening": "so"}, "echo": True}
    assert (
        client.generate([*CHAT, ours, result], max_tokens=0, **options).wait().echo.text == expected
    )
    with pytest.raises(DraftwireError, match="also have a regex"):
        client.generate(CHAT, tools=TOOLS, regex="a").wait()
