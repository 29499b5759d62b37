import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from tests.support.http import error_of

FOX = [{"role": "user", "content": "fox"}]


def test_the_model_is_listed(sdk, model):
    [card] = sdk.models.list()
    assert (card.id, card.root, card.max_model_len) == (model, model, 512)
    assert sdk.models.retrieve(model) == card


def test_tokenize_gives_the_tokens_that_a_request_would_have(web, plain):
    for field, prompt in (("messages", FOX), ("prompt", "the lazy fox é")):
        ids = plain.generate(prompt, max_tokens=1).wait().start.prompt_token_ids
        answer = web.post("/tokenize", json={field: prompt}).json()
        assert answer == {"count": len(ids), "max_model_len": 512, "tokens": ids}
    assert web.post("/detokenize", json={"tokens": list(ids)}).json() == {"prompt": prompt}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": FOX}, "messages"),
        ("/tokenize", {"messages": FOX, "add_special_tokens": True}, "add_special_tokens"),
        ("/detokenize", {"tokens": [330]}, "tokens"),
        ("/detokenize", {"tokens": [1] * 513}, "tokens"),
    ],
)
def test_tokenizing_refuses_by_name(web, path, body, param):
    assert error_of(web.post(path, json=body), 400)["param"] == param


def test_metrics_count_the_tokens_sent_over_http(web):
    def emitted():
        families = text_string_to_metric_families(web.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if each.name == "vllm:generation_tokens_total")

    before = emitted()
    web.post("/v1/completions", json={"prompt": "fox", "max_tokens": 7})
    assert emitted() == before + 7


def test_tokenizer_info_has_what_transformers_reads(web, tiny):
    tokenizer, info = AutoTokenizer.from_pretrained(tiny), web.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == (
        tokenizer.eos_token,
        tokenizer.chat_template,
    )
