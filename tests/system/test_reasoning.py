"""Reasoning with speculation on. The drafter is the target's own model, so trees run deep."""

import json

import grpc
import jsonschema
import pytest
from transformers import PreTrainedTokenizerFast

from draftwire.client.options import build_request
from draftwire.errors import StartupError
from draftwire.v1.gateway_pb2 import FINISH_REASON_TOOL_CALLS
from draftwire.v1.gateway_pb2_grpc import GatewayServiceStub
from tests.support.checkpoints import EOS, random_llama, save, train_tokenizer
from tests.support.engines import load
from tests.support.services import scrape
from tests.support.workloads import assert_same_as_plain, calls_of

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% if m.reasoning_content %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{% endfor %}"
    "[assistant]<think>"
)
TOOL_USE = "{{ tools | length }} <tool_call><function=" + TEMPLATE
TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=train_tokenizer(),
    eos_token="<eos>",
    chat_template={"default": TEMPLATE, "tool_use": TOOL_USE},
)
TOKENIZER.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
CLOSE = TOKENIZER.convert_tokens_to_ids("</think>")
CHAT = [{"role": "user", "content": "fox"}]
SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "pattern": "^[0-9]{4}$"}},
    "required": ["code"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    TOKENIZER.save_pretrained(folder)
    return save(random_llama(), folder, corpus=None)


@pytest.fixture(scope="module")
def gateways(lasting_services, model):
    target, draft = lasting_services.target(model), lasting_services.draft(model)
    return (
        lasting_services.gateway(target, draft, num_speculative_tokens=8),
        lasting_services.gateway(target, reasoning_parser="qwen3"),
        lasting_services.gateway(target, reasoning_parser="none"),
    )


def sampled(seed, **options):
    return {"temperature": 1, "seed": seed, "logit_bias": {CLOSE: 5}, "max_tokens": 150, **options}


def test_a_schema_starts_where_the_thought_ends_even_within_a_tree(gateways):
    client, plain, _ = gateways
    batch = [(CHAT, sampled(seed, json_schema={"enum": ["a fox", 12345]})) for seed in range(4)]
    for answer in assert_same_as_plain(client, plain, batch):
        assert json.loads(answer.text) in ("a fox", 12345)
        assert answer.finish.usage.reasoning_tokens == answer.token_ids.index(CLOSE) + 1
    chunks = [chunk for _, options in batch for chunk in client.generate(CHAT, **options)]
    assert any(CLOSE in each.token_ids[: each.drafted_tokens] for each in chunks)


def test_a_required_call_follows_the_thought_in_the_familys_own_syntax(gateways):
    client, plain, _ = gateways
    options = sampled(1, tools=[{"name": "f", "parameters": SCHEMA}], required_tool="f")
    [answer] = assert_same_as_plain(client, plain, [(CHAT, options)])
    assert "<function=f>\n<parameter=code>\n" in TOKENIZER.decode(answer.token_ids)
    assert (answer.text, answer.finish.reason) == ("", FINISH_REASON_TOOL_CALLS)
    assert answer.reasoning
    jsonschema.validate(json.loads(calls_of(answer)[0][1]), SCHEMA)


def test_keeping_reasoning_apart_changes_no_token(gateways):
    client, _, unparsed = gateways
    options = sampled(1, max_tokens=40)
    apart, joined = (each.generate(CHAT, **options).wait() for each in (client, unparsed))
    asked = unparsed.generate(CHAT, separate_reasoning=True, **options).wait()
    assert apart.token_ids == joined.token_ids
    assert (joined.reasoning, joined.text) == ("", f"{apart.reasoning}</think>{apart.text}")
    assert (asked.reasoning, asked.text) == (apart.reasoning, apart.text)


@pytest.mark.parametrize("budget", [0, 1, 2, 7, 12, 40])
def test_a_thought_closes_at_its_budget_under_any_drafter(gateways, budget):
    client, plain, unparsed = gateways
    free = sampled(budget, logit_bias={CLOSE: -100, EOS: -100}, max_tokens=45)
    options = free | {"thinking_token_budget": budget}
    batch = [(CHAT, options), (CHAT, options | {"regex": "yes|no"})]
    answer, matching = assert_same_as_plain(client, plain, batch)
    length = max(budget, 1)
    assert answer.finish.usage.reasoning_tokens == length
    thought = plain.generate(CHAT, **free).wait().token_ids[: length - 1]
    assert answer.token_ids[:length] == [*thought, CLOSE]
    assert (answer.token_ids.count(CLOSE), len(answer.token_ids)) == (1, 45)
    assert unparsed.generate(CHAT, **options).wait().token_ids == answer.token_ids
    assert matching.text in ("yes", "no")
    assert length <= matching.finish.usage.reasoning_tokens <= length + 3  # To end a character.


def test_a_budget_holds_across_a_preemption(services, gateways, model, self_draft):
    room = {"max_model_len": 192, "kv_cache_memory_bytes": load(model).kv_sizes.context_bytes(192)}
    client = services.gateway(services.target(model, **room), self_draft, num_speculative_tokens=4)
    options = {"logit_bias": {CLOSE: -100, EOS: -100}, "thinking_token_budget": 120, "n": 3}
    [answer] = assert_same_as_plain(client, gateways[1], [(CHAT, sampled(1, **options))])
    assert [each.token_ids.index(CLOSE) for each in answer.choices] == [119] * 3
    assert scrape(client.url)[("vllm:num_preemptions_total",)]


@pytest.mark.parametrize("more", [{}, {"logit_bias": {CLOSE: -100}, "thinking_token_budget": 20}])
def test_a_stream_resumes_within_its_thought_and_after_it(gateways, more):
    client, options = gateways[0], sampled(1, grammar='root ::= "(" root ")" | "fox"', **more)
    stream = client.generate(CHAT, **options)
    chunks = list(stream)
    assert stream.text.strip("()") == "fox"
    for kept in range(1, len(chunks)):
        request = build_request(CHAT, options)
        request.resume.numerics_id = stream.start.numerics_id
        request.resume.answers.add(
            ids=[token for each in chunks[:kept] for token in each.token_ids]
        )
        with grpc.insecure_channel(client.address) as channel:
            *events, last = GatewayServiceStub(channel).Generate(request)
        joined = chunks[:kept] + [event.chunk for event in events]
        assert "".join(each.reasoning for each in joined) == stream.reasoning
        assert "".join(each.text for each in joined) == stream.text
        assert last.finish.usage == stream.finish.usage


def test_a_conversation_gives_the_template_its_earlier_reasoning(gateways):
    with gateways[0].converse() as conversation:
        first = conversation.generate(CHAT, **sampled(1, regex="yes")).wait()
        second = conversation.generate(CHAT, echo=True, max_tokens=1).wait()
    assert f"[assistant]<think>{first.reasoning}</think>yes[user]" in second.echo.text


def test_a_continued_message_and_its_answer_are_one_message_of_the_history(gateways):
    begun = [*CHAT, {"role": "assistant", "content": "I say "}]
    with gateways[0].converse() as conversation:
        conversation.generate(begun, continue_final_message=True, regex="I say yes").wait()
        second = conversation.generate(CHAT, echo=True, max_tokens=1).wait()
    assert second.echo.text == "[user]fox[assistant]I say yes[user]fox[assistant]<think>"


def test_an_unknown_parser_is_refused_before_any_target_answers(services):
    with pytest.raises(StartupError, match="--tool-call-parser has no 'morse'"):
        services.gateway([], tool_call_parser="morse")
