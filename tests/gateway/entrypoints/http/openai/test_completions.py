import pytest

from tests.support.http import events, over_grpc

PATH = "/v1/completions"

# The openai package warns of every use of this path.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 8, "top_p": 0.8},
        {"min_p": 0.2},
        {"repetition_penalty": 3.0},
        {"frequency_penalty": -2.0},
        {"presence_penalty": -2.0},
        {"logit_bias": {7: 6.0}},
        {"logit_bias": {0: 100}, "min_tokens": 5},
        {"logit_bias": {0: 100}, "ignore_eos": True},
        {"stop": ["e", "o"]},
        {"stop_token_ids": list(range(100, 200))},
        {"n": 3},
    ],
    ids=lambda options: "+".join(options),
)
def test_an_option_gives_what_plain_decoding_gives_over_grpc(sdk, model, plain, options):
    options = {"max_tokens": 20, "temperature": 1.0, "seed": 5, **options}
    expected = over_grpc(plain, text="the fox", **options)
    body = {**options, "return_token_ids": True}
    whole = sdk.completions.create(model=model, prompt="the fox", extra_body=body)
    assert [(each.text, each.token_ids) for each in whole.choices] == [
        (each.text, each.token_ids) for each in expected
    ]
    assert whole.usage.completion_tokens == sum(len(each.token_ids) for each in expected)

    texts, reasons = [""] * len(expected), {}
    for chunk in sdk.completions.create(
        model=model, prompt="the fox", stream=True, extra_body=body
    ):
        [choice] = chunk.choices
        assert not reasons.get(choice.index)
        texts[choice.index] += choice.text
        reasons[choice.index] = choice.finish_reason
    assert texts == [each.text for each in expected]
    assert reasons == {each.index: each.finish_reason for each in whole.choices}


def test_other_spellings_mean_the_same(web, plain):
    body = {"prompt": "fox", "temperature": 1, "max_tokens": 30.0, "top_k": -1, "seed": -2}
    answer = web.post(PATH, json={**body, "stop": "e", "best_of": 1, "user": "me"}).json()
    expected = plain.generate("fox", temperature=1, max_tokens=30, seed=2**64 - 2, stop="e").wait()
    assert answer["choices"][0]["text"] == expected.text
    assert answer["metrics"]["draftwire"]["seed"] == 2**64 - 2
    assert answer["system_fingerprint"] == expected.start.numerics_id


def test_the_default_is_16_tokens_and_null_is_the_context(web):
    assert web.post(PATH, json={"prompt": "fox"}).json()["usage"]["completion_tokens"] == 16
    answer = web.post(PATH, json={"prompt": [5] * 490, "max_tokens": None}).json()
    assert answer["usage"]["total_tokens"] == 512
    assert answer["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("prompts", [["fox", "lazy dog"], [[5, 6], [7, 8, 9]]])
def test_choices_go_by_prompt_and_then_by_n(web, plain, prompts):
    options = {"n": 2, "seed": 1, "temperature": 1, "max_tokens": 6}
    forms = [{"text": p} if isinstance(p, str) else {"token_ids": {"ids": p}} for p in prompts]
    expected = [each.text for form in forms for each in over_grpc(plain, **form, **options)]
    body = {"prompt": prompts, "return_token_ids": True, **options}
    whole = web.post(PATH, json=body).json()
    assert [(each["index"], each["text"]) for each in whole["choices"]] == list(enumerate(expected))
    lengths = [len(each["prompt_token_ids"]) for each in whole["choices"][::2]]
    assert whole["usage"]["prompt_tokens"] == sum(lengths)

    texts = [""] * 4
    *chunks, last = events(web.post(PATH, json={**body, "stream": True}))
    for [choice] in (chunk["choices"] for chunk in (*chunks, last)):
        texts[choice["index"]] += choice["text"]
    assert texts == expected
    assert last["metrics"]["draftwire"]["seeds"] == [1, 1]
    assert not any("metrics" in chunk for chunk in chunks)


def test_a_stream_is_as_load_testers_read_it(web, model):
    body = {
        "model": model,
        "prompt": "fox",
        "repetition_penalty": 1.0,
        "max_tokens": 20,
        "logprobs": None,
        "stop": None,
        "ignore_eos": True,
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    response = web.post(PATH, json=body, headers={"x-request-id": "bench-7"})
    assert response.headers["x-request-id"] == "bench-7"
    *chunks, last = events(response)
    assert chunks[0]["choices"][0]["token_ids"]
    emitted = 0
    for chunk in chunks:
        emitted += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == emitted
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 20)
    assert len({chunk["id"] for chunk in (*chunks, last)}) == 1
    assert "speculative_decoding" in last["metrics"]


def test_a_repeated_prompt_reports_its_cached_tokens(services, web, tiny):
    url = services.gateway(services.target(tiny)).url + PATH
    body = {"prompt": list(range(200, 100, -1)), "max_tokens": 1}
    usages = [web.post(url, json=body).json()["usage"] for _ in range(2)]
    cold, warm = (usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cold == 0
    assert 64 <= warm < 100


def test_speculation_is_reported_as_grpc_counts_it_and_can_be_turned_off(web, gateway):
    sure = {"max_tokens": 30, "temperature": 1, "top_k": 1}  # So that the draft alone decides.
    body = {"prompt": "the lazy", "cache_salt": "http", **sure}
    counts = gateway.generate("the lazy", cache_salt="grpc", **sure).wait().finish.speculation
    steps, accepted = sum(counts.acceptance_histogram), counts.accepted_draft_tokens
    assert accepted
    metrics = web.post(PATH, json=body).json()["metrics"]
    assert metrics["speculative_decoding"] == {
        "mean_acceptance_length": 1 + accepted / steps,
        "draft_acceptance_rate": accepted / counts.proposed_draft_tokens,
        "acceptance_histogram": counts.acceptance_histogram,
        "num_spec_steps": steps,
        "num_accepted_draft_tokens": accepted,
        "num_draft_tokens": counts.proposed_draft_tokens,
        "num_spec_tokens": 4,
    }
    own = metrics["draftwire"]
    assert (own["rounds"], own["exact"]) == (counts.rounds, True)
    assert own["emitted_draft_tokens"] == counts.emitted_draft_tokens
    assert own["fallback_rounds"] == dict(counts.fallback_rounds)
    assert min(own["draft_seconds"], own["verify_seconds"]) > 0

    off = web.post(PATH, json={**body, "num_speculative_tokens": 0, "n": 2}).json()["metrics"]
    assert off["draftwire"]["rounds"] == 60
    assert off["speculative_decoding"]["acceptance_histogram"] == [0]
    assert off["speculative_decoding"]["mean_acceptance_length"] == 1


def test_echo_scores_a_continuation_as_lm_eval_reads_it(web, plain):
    context = list(range(40, 120))
    [greedy] = over_grpc(plain, token_ids={"ids": context}, max_tokens=4, logprobs=1)
    prompts = [[*context, *greedy.token_ids], [*context, 9, 9, 9, 9]]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    scores, is_greedy = [], []
    for choice in web.post(PATH, json=body).json()["choices"]:
        own, top = (choice["logprobs"][name] for name in ("token_logprobs", "top_logprobs"))
        assert (own[0], top[0], len(own)) == (None, None, 85)
        scores.append(own[80:-1])
        is_greedy.append(own[80:-1] == [max(each.values()) for each in top[80:-1]])
    assert scores[0] == [each.token.logprob for each in greedy.logprobs]
    assert is_greedy == [True, False]


@pytest.mark.parametrize("max_tokens", [0, 6])
def test_an_echo_streams_as_it_reads_whole_with_offsets_into_the_text(web, max_tokens):
    body = {"prompt": "the fox", "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    body["guided_regex"] = "[a-z ]{100}"
    [whole] = web.post(PATH, json=body).json()["choices"]
    logprobs = whole["logprobs"]
    assert whole["text"].startswith("the fox")
    assert "".join(logprobs["tokens"]) == whole["text"]
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert whole["text"].startswith(token, offset)

    pieces = [each["choices"][0] for each in events(web.post(PATH, json={**body, "stream": True}))]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    for name, column in logprobs.items():
        assert [item for piece in pieces for item in piece["logprobs"][name]] == column
