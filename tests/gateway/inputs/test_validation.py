"""What the gateway accepts and refuses, over real gRPC."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from transformers import AutoTokenizer

from draftwire import AsyncClient, DraftwireError
from draftwire.v1.gateway_pb2 import FINISH_REASON_LENGTH
from tests.support.checkpoints import random_llama, save

NAN = float("nan")
CHAT = [{"role": "user", "content": "hi"}]


def chain_of_references(length):
    links = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (b"hi", {}, "not bytes"),
        ({"role": "user", "content": "hi"}, {}, "not dict"),
        ([{"role": "user"}, "hi"], {}, "must be a dict"),
        ([330], {}, "prompt token 330"),
        ([-1], {}, "token_ids"),
        ([1] * 513, {}, "513 tokens"),
        ([1] * 512, {}, "maximum context length is 512 .* none for the answer"),
        ([1] * 513, {"truncate_prompt_tokens": 512}, "none for the answer"),
        ("hi", {"truncate_prompt_tokens": 999, "max_tokens": 512}, "none for the prompt"),
        ("x" * 3_000_000, {}, "3000000 characters"),
        ([{"content": "hi"}], {}, "role"),
        ([{"role": "robot", "content": "x" * 99_999}], {}, "no robots"),
        ([{"role": "user", "content": ""}] * 16385, {}, "16384 chat messages"),
        ("hi", {"allowed_token_ids": []}, "at least one token"),
        ("hi", {"allowed_token_ids": [330]}, "allowed token 330"),
        ("hi", {"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 1}, "has no token"),
        ("hi", {"bad_words": ["a"] * 257}, "256 words"),
        ("hi", {"max_tokens": -1}, "max_tokens"),
        ("hi", {"temperature": -1}, "temperature"),
        ("hi", {"temperature": float("nan")}, "temperature"),
        ("hi", {"temperature": float("inf")}, "temperature"),
        ("hi", {"top_p": 0}, "top_p"),
        ("hi", {"top_p": 1.1}, "top_p"),
        ("hi", {"stop": [""]}, "stop string"),
        ("hi", {"stop": ["x" * 1025]}, "stop string"),
        ("hi", {"stop": ["x"] * 65}, "64 stop strings"),
        ("hi", {"stop_token_ids": [330]}, "stop token 330"),
        ("hi", {"beams": 2}, "beams"),
        ("hi", {"min_p": 1.1}, "min_p"),
        ("hi", {"min_p": NAN}, "min_p"),
        ("hi", {"repetition_penalty": 0}, "repetition_penalty"),
        ("hi", {"frequency_penalty": NAN}, "frequency_penalty"),
        ("hi", {"presence_penalty": -2.5}, "presence_penalty"),
        ("hi", {"logit_bias": {1: NAN}}, "logit_bias"),
        ("hi", {"logit_bias": {330: 1}}, "logit_bias token 330"),
        ("hi", {"n": 0}, "n must"),
        ("hi", {"n": 129}, "1 to 128"),
        ("hi", {"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ("hi", {"logprobs": 21}, "20 top tokens"),
        ("hi", {"regex": "(a"}, "unclosed group"),
        ("hi", {"regex": "((a{1000}){1000}){1000}"}, "MiB to compile"),
        ("hi", {"stop_token_ids": range(330), "min_tokens": 1}, "not a stop token"),
        ("hi", {"regex": "a" * 300_000}, "262144 characters"),
        ("hi", {"regex": "[a&&b]"}, "no text can match it$"),
        ("hi", {"json_schema": {"oneOf": [{}, {"type": "object"}]}}, "Use anyOf"),
        ("hi", {"regex": "a", "json_object": True}, "together"),
        ("hi", {"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ("hi", {"json_schema": "{"}, "not JSON"),
        ("hi", {"json_schema": "[]"}, "JSON object"),
        ("hi", {"json_schema": '{"const": NaN}'}, "NaN"),
        ("hi", {"json_schema": {"title": "x" * 300_000}}, "262144 bytes"),
        ("hi", {"json_schema": '{"items":' * 65 + "{}" + "}" * 65}, "64 levels"),
        ("hi", {"json_schema": "[" * 100_000}, "64 levels"),
        ("hi", {"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ("hi", {"json_schema": {"enum": []}}, "`enum`.* allows no value"),
        ("hi", {"json_schema": {"pattern": "(?=a)"}}, "`pattern` is not supported"),
        ("hi", {"json_schema": {"type": "number", "minimum": 1e300}}, "`minimum`"),
        ("hi", {"json_schema": chain_of_references(3000)}, "nest too deep"),
        ("hi", {"tools": [{"name": "f"}]}, "chat messages"),
        (CHAT, {"tools": [{"name": 'f"'}]}, "name of its own"),
        (CHAT, {"tool_choice": "required"}, "no tool"),
        (CHAT, {"required_tool": "g"}, "not among"),
        (CHAT, {"template_variables": {"chat_template": "{{ 1 }}"}}, "cannot be named"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_is_refused_with_its_cause(plain, prompt, options, cause):
    with pytest.raises(DraftwireError, match=cause) as error:
        plain.generate(prompt, **options).wait()
    assert error.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_the_three_kinds_of_prompt_agree_with_transformers(plain, tiny):
    tokenizer, chat = AutoTokenizer.from_pretrained(tiny), [{"role": "user", "content": "{{ é }}"}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    answers = [plain.generate(p, max_tokens=9).wait() for p in (chat, text, tokenizer.encode(text))]
    assert {tuple(each.start.prompt_token_ids) for each in answers} == {
        tuple(tokenizer.encode(text))
    }
    assert {each.text for each in answers} == {tokenizer.decode(answers[0].token_ids)}


def test_a_drawn_seed_is_reported_and_repeats_the_answer(plain):
    first, second = (plain.generate("hi", temperature=1, max_tokens=20).wait() for _ in range(2))
    assert first.token_ids != second.token_ids
    again = plain.generate("hi", temperature=1, max_tokens=20, seed=first.start.seed).wait()
    assert again.token_ids == first.token_ids
    assert (again.start.exact, again.start.numerics_id) == (True, plain.info().numerics_id)


def test_the_longest_prompts_are_answered_or_scored(plain):
    answer = plain.generate([1] * 511).wait()
    assert (len(answer.token_ids), answer.finish.reason) == (1, FINISH_REASON_LENGTH)
    scored = plain.generate([1] * 512, echo=True, logprobs=0, max_tokens=0).wait()
    assert len(scored.echo.logprobs) == 512


def test_without_a_tokenizer_only_token_ids_are_served(services, plain, tmp_path):
    client = services.gateway(services.target(save(random_llama(), tmp_path, corpus=None)))
    answer = client.generate([4, 5], max_tokens=5).wait()
    assert (answer.text, answer.token_ids) == ("", plain.generate([4, 5]).wait().token_ids[:5])
    with pytest.raises(DraftwireError, match="no tokenizer"):
        client.generate("hi").wait()


def test_the_async_client_gives_the_same(services, plain):
    async def ask():
        async with AsyncClient(plain.address) as client:
            with pytest.raises(DraftwireError, match="empty"):
                await client.generate("").wait()
            async for _ in (cancelled := client.generate("hi")):
                cancelled.cancel()
            assert len(cancelled.token_ids) == 1
            async with client.generate("hi", max_tokens=9) as stream:
                text = "".join([chunk.text async for chunk in stream])
            return await client.info(), text, stream.finish

    info, text, finish = services.call(ask())
    expected = plain.generate("hi", max_tokens=9).wait()
    assert (info.model, text) == (plain.info().model, expected.text)
    assert finish.usage == expected.finish.usage


def test_every_service_has_health_and_reflection(plain, target, self_draft):
    for name, service in {"Gateway": plain, "Target": target, "Draft": self_draft}.items():
        full_name = f"draftwire.v1.{name}Service"
        with grpc.insecure_channel(service.address) as channel:
            assert full_name in ProtoReflectionDescriptorDatabase(channel).get_services()
            request = health_pb2.HealthCheckRequest(service=full_name)
            status = health_pb2_grpc.HealthStub(channel).Check(request).status
            assert status == health_pb2.HealthCheckResponse.SERVING
