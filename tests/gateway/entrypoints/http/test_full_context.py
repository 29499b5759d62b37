import pytest

from draftwire_gateway.tokenizer import TextCodec

FOX = [{"role": "user", "content": "fox"}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        ("completions", {"prompt": "fox"}, "context_length_exceeded"),
        ("chat/completions", {"messages": FOX}, "context_length_exceeded"),
        ("responses", {"input": FOX}, "context_length_exceeded"),
        ("messages", {"messages": FOX, "max_tokens": 5}, "prompt is too long"),
    ],
)
def test_a_prompt_that_fills_the_context_gets_the_apis_error(
    web, monkeypatch, path, body, sign, stream
):
    monkeypatch.setattr(TextCodec, "encode", lambda *_, **__: [5] * 512)
    response = web.post(f"/v1/{path}", json=body | {"stream": stream})
    assert response.status_code == 400
    assert sign in response.text
