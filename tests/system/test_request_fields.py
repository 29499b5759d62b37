"""vLLM's request fields, the limit on a reply's size, and the request log."""

import logging

import httpx
import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from draftwire import DraftwireError
from draftwire.tracing import Tracing
from draftwire_draft.drafters import load_drafter
from draftwire_engine.options import EngineOptions
from draftwire_gateway.inputs import validation
from draftwire_gateway.observability import request_log
from tests.support.checkpoints import EOS, train_tokenizer
from tests.support.drafters import Watched
from tests.support.services import eventually, wait_for_requests

EOS_TEXT = train_tokenizer().id_to_token(EOS)
ONLY_EOS = {"logit_bias": {EOS: 100}, "ignore_eos": True, "max_tokens": 6}


@pytest.mark.parametrize(
    ("options", "text", "tokens"),
    [
        ({}, "", 6),
        ({"stop": EOS_TEXT}, "", 1),
        ({"stop": EOS_TEXT * 3}, "", 3),
        ({"stop": EOS_TEXT + "x"}, "", 6),
        ({"stop": EOS_TEXT[2:5]}, "", 6),
        ({"stop": EOS_TEXT * 2, "include_stop_str_in_output": True}, EOS_TEXT * 2, 2),
        ({"skip_special_tokens": False}, EOS_TEXT * 6, 6),
        ({"skip_special_tokens": False, "stop": EOS_TEXT * 2}, "", 2),
    ],
)
def test_special_tokens_in_stops_and_in_the_text(speculative, options, text, tokens):
    answer = speculative.generate("fox", **ONLY_EOS | options).wait()
    assert (answer.text, len(answer.token_ids)) == (text, tokens)
    assert answer.finish.stop_string == (options["stop"] if tokens < 6 else "")


@pytest.mark.usefixtures("full_size_passes")
def test_only_requests_of_one_salt_share_either_workers_cache(services, tiny):
    drafter = Watched(load_drafter(tiny, EngineOptions()))
    client = services.gateway(services.target(tiny), services.draft(drafter))
    texts, prompt = set(), list(range(1, 71))
    for salt, is_hit in (("a", 0), ("b", 0), (None, 0), ("a", 1), (None, 1), ("c", 0)):
        drafter.calls.clear()
        answer = client.generate(prompt, max_tokens=12, temperature=0, cache_salt=salt).wait()
        assert (answer.finish.cached_tokens, drafter.calls[0][0].update.start) == (
            69 * is_hit,
            70 * is_hit,
        )
        texts.add(answer.text)
    assert len(texts) == 1


def test_the_lowest_priority_value_leaves_the_queue_first(services, brake, target):
    client, streams = services.gateway(target, max_num_seqs=1), []
    brake.engage()
    for priority in (9, 5, -1):
        streams.append(client.generate("fox", max_tokens=1, priority=priority, timeout=30))
        wait_for_requests(client, len(streams))
    brake.allow(2)
    assert streams[2].wait().token_ids


def test_prompt_logprobs_are_the_echos_with_a_count_of_their_own(speculative, plain):
    options = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
    expected = plain.generate("the fox", echo=True, logprobs=3, **options).wait()
    for client, top in ((speculative, 1), (plain, 1), (plain, None)):
        answer = client.generate("the fox", prompt_logprobs=3, logprobs=top, **options).wait()
        assert answer.echo == expected.echo
        assert [each.top for each in answer.logprobs] == [
            e.top[:1] for e in expected.logprobs if top
        ]


def test_a_prompt_is_cut_from_its_start_or_refused_in_openais_words(plain):
    def post(**fields):
        body = {"prompt": [1] * 600 + [2, 3], "max_tokens": 12, "return_token_ids": True, **fields}
        return httpx.post(f"{plain.url}/v1/completions", json=body, trust_env=False).json()

    assert "This model's maximum context length is 512 tokens" in post()["error"]["message"]
    assert post(truncate_prompt_tokens=2)["choices"][0]["prompt_token_ids"] == [2, 3]
    assert post(truncate_prompt_tokens=-1)["usage"]["prompt_tokens"] == 500


def test_a_reply_with_too_many_logprobs_is_refused_or_ends_at_the_limit(plain, monkeypatch):
    monkeypatch.setattr(validation, "MAX_REPLY_LOGPROBS", 400)
    options = {"logprobs": 9, "n": 2, "ignore_eos": True}
    assert len(plain.generate([1] * 15, echo=True, **options).wait().token_ids) == 5
    for more in ({"max_tokens": 21}, {"max_tokens": 6, "echo": True}):
        with pytest.raises(DraftwireError, match="up to 420, and a reply may have 400"):
            plain.generate([1] * 15, **options | more).wait()


def test_each_request_has_one_log_line_with_its_id_and_without_its_text(
    services, target, caplog, monkeypatch
):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    caplog.set_level(logging.INFO, request_log.__name__)
    exporter = InMemorySpanExporter()
    client = services.gateway(target, tracing=Tracing("gateway", exporter))
    client.generate("secret", max_tokens=3, n=2, ignore_eos=True, request_id="one\ntwo").wait()
    with pytest.raises(DraftwireError, match="secret"):
        client.generate([{"role": "robot", "content": "secret"}], request_id="bad").wait()

    def lines():
        return sorted(each.message for each in caplog.records if each.name == request_log.__name__)

    bad, good = eventually(lambda: len(lines()) == 2 and lines())
    assert bad.startswith("request 'bad': invalid_argument after")
    assert good.startswith("request 'one\\ntwo': length after")
    assert good.endswith("6 generated in 6 rounds")
    assert "secret" not in bad + good
    named = ("generate", "queue")
    spans = exporter.get_finished_spans
    eventually(lambda: sum(each.name in named for each in spans()) == 3)
    assert {each.attributes["draftwire.request_id"] for each in spans()} == {"one\ntwo", "bad"}
