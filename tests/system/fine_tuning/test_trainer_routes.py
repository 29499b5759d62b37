"""What trainers read and call over HTTP."""

from functools import partial

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from draftwire.weights_path import FLAG
from draftwire_gateway.entrypoints.http.trainers import TrainerRoutes
from tests.support.http import error_of, events
from tests.support.services import wait_for_requests
from tests.support.versions import answer, ask, refusal, result

IDS = list(range(3, 40))
PROCESSED = {"logprobs_mode": "processed_logprobs"}


@pytest.fixture(scope="module")
def reference(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32).requires_grad_(False)


@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ({"temperature": 1}, []),
        ({"temperature": 0.7, "top_k": 3}, [TemperatureLogitsWarper(0.7), TopKLogitsWarper(3)]),
        (
            {"temperature": 0, "top_k": 1, "repetition_penalty": 2},
            [RepetitionPenaltyLogitsProcessor(2.0)],
        ),
        (
            {"temperature": 0.8, "top_p": 0.6, "min_p": 0.2, "repetition_penalty": 1.5},
            [
                RepetitionPenaltyLogitsProcessor(1.5),
                TemperatureLogitsWarper(0.8),
                MinPLogitsWarper(0.2),
                TopPLogitsWarper(0.6),
            ],
        ),
    ],
)
def test_processed_logprobs_are_those_of_transformers_and_the_same_under_speculation(
    services, precise_target, self_draft, reference, options, processors
):
    drafted = services.gateway(precise_target, self_draft, num_speculative_tokens=6, **PROCESSED)
    options = options | {"seed": 3, "max_tokens": 12, "logprobs": 5, "prompt_logprobs": 2}
    stream = drafted.generate(IDS, **options).wait()
    plain = drafted.generate(IDS, **options, num_speculative_tokens=0).wait()
    assert stream.finish.speculation.accepted_draft_tokens
    assert list(stream.logprobs) == list(plain.logprobs)
    tokens = torch.tensor([[*IDS, *stream.token_ids]])
    logits = reference(tokens).logits
    for end, position in enumerate(stream.logprobs, len(IDS)):
        expected = LogitsProcessorList(processors)(tokens[:, :end], logits[:, end - 1].clone())
        expected = expected[0].log_softmax(0)
        assert len(position.top) == min(5, expected.isfinite().sum())
        for each in (position.token, *position.top):
            assert each.logprob == pytest.approx(float(expected[each.token_id]), abs=0.02)
    raw = logits[0].log_softmax(1)
    for index, position in enumerate(stream.echo.logprobs[1:]):
        assert position.token.logprob == pytest.approx(float(raw[index, IDS[index + 1]]), abs=0.02)


def test_prompt_logprobs_have_ranks_and_tokens_can_be_ids(services, precise_target, reference, web):
    url = services.gateway(precise_target).url
    body = {"max_tokens": 3, "return_token_ids": True, "return_tokens_as_token_ids": True}
    echoed = body | {"prompt": IDS, "echo": True, "logprobs": 1, "prompt_logprobs": 1}
    [choice] = web.post(f"{url}/v1/completions", json=echoed).json()["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{x}" for x in IDS + choice["token_ids"]]
    assert all(name.startswith("token_id:") for name in choice["logprobs"]["top_logprobs"][1])
    logits = reference(torch.tensor([IDS])).logits[0]
    for row, token, listed in zip(logits, IDS[1:], choice["prompt_logprobs"][1:], strict=False):
        lowest, highest = ((row >= row[token] + margin).sum() for margin in (0.02, -0.02))
        assert lowest < listed[str(token)]["rank"] <= highest
        assert "token_id" not in listed[str(token)]["decoded_token"]
    chat = body | {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "stream": True}
    first = events(web.post(f"{url}/v1/chat/completions", json=chat))[0]["choices"][0]
    assert first["logprobs"]["content"][0]["token"] == f"token_id:{first['token_ids'][0]}"


def test_the_routes_of_vllm_sglang_and_prime_rl(
    new_target, new_gateway, oracle, trained_oracle, files, tiny, web
):
    client = new_gateway(new_target(max_loras=2, max_lora_rank=8), **PROCESSED)

    def call(path, body=None, method="POST", status=200):
        response = web.request(method, client.url + path, json=body)
        assert response.status_code == status, response.text
        return response.json() if "json" in response.headers.get("content-type", "") else None

    config = call("/server_info?config_format=json", method="GET")["vllm_config"]
    assert config["lora_config"] == {"max_loras": 2, "max_lora_rank": 8}
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
    call("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": files.a, "load_inplace": False})
    loaded = call("/load_lora_adapter", {"lora_name": "b", "lora_path": files.b, "pinned": True})
    assert loaded["loaded_adapters"] == {"a": files.a, "b": files.b}
    call("/v1/load_lora_adapter", {"lora_name": tiny, "lora_path": files.a}, status=400)
    assert call("/unload_lora_adapter", {"lora_name": "b"})["success"]
    call("/v1/unload_lora_adapter", {"lora_name": "b"}, status=404)
    assert answer(client, "a") == answer(oracle, "a")
    for path, method in (("/reset_prefix_cache", "POST"), ("/flush_cache", "GET")):
        assert ask(client, "a").wait().finish.cached_tokens
        call(path, method=method)
        assert not ask(client, "a").wait().finish.cached_tokens

    assert call("/pause?mode=keep&clear_cache=false") == {"status": "paused"}
    assert call("/is_paused", method="GET") == {"is_paused": True}
    call("/update_weights", {"weight_dir": files.trained})
    call("/resume")
    assert answer(client, "a") == answer(trained_oracle, "a")
    call("/pause_generation", {})
    assert (
        call("/update_weights_from_disk", {"model_path": files.a}, status=400)["success"] is False
    )
    call("/update_weights_from_disk", {"model_path": files.trained, "weight_version": "2"})
    call("/continue_generation", {})
    assert call("/get_weight_version", method="GET") == {"weight_version": "2"}
    assert answer(client) == answer(trained_oracle)


def test_no_change_is_allowed_by_default(new_target, services, oracle, files, web, brake):
    target = new_target(allowed=None)
    client = services.gateway(target)
    brake.engage()
    running = ask(client)
    wait_for_requests(client, 1)
    for path, _, methods in TrainerRoutes(None).table():
        if "POST" in methods and path != "/reset_encoder_cache":
            for response in (web.request(each, client.url + path) for each in methods):
                assert (response.status_code, FLAG in response.text) == (403, True), path
    calls = [client.pause_generation, client.resume_generation, client.reset_prefix_cache]
    calls += [
        partial(client.load_lora_adapter, "a", files.a),
        partial(client.unload_lora_adapter, "a"),
    ]
    for call in (*calls, partial(client.update_weights, files.trained, abort_all_requests=True)):
        assert FLAG in refusal("PERMISSION_DENIED", call)
    allowing = services.gateway(target, allowed_weights_path=files.root)
    assert FLAG in refusal("INVALID_ARGUMENT", allowing.pause_generation)
    brake.release()
    assert result(running) == answer(oracle)


def test_they_need_the_key_and_no_foreign_page_may_call_them(services, tiny, files, web):
    flags = {"served_model_names": ["named"], "allowed_weights_path": files.root}
    target = services.target(tiny, flags=flags)
    client = services.gateway(target, api_keys=["sk-secret"], allowed_weights_path=files.root)
    keyed = {"authorization": "Bearer sk-secret"}
    for path in ("/pause", "/reset_prefix_cache", "/v1/load_lora_adapter", "/update_weights"):
        error_of(web.post(client.url + path), 401)
        error_of(web.post(client.url + path, headers=keyed | {"origin": "http://page.test"}), 403)
    as_image = keyed | {"sec-fetch-site": "cross-site"}
    error_of(web.get(f"{client.url}/flush_cache", headers=as_image), 403)
    error_of(web.get(f"{client.url}/server_info"), 401)
    info = web.get(f"{client.url}/server_info?config_format=json", headers=keyed)
    assert info.json()["vllm_config"]["lora_config"] is None
    assert not any(each in info.text for each in ("sk-", "/", "127."))
    with pytest.raises(Exception, match="API key"):
        client.pause_generation()
