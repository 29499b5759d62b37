"""Only a text model runs. A user's image is refused, and a tool's becomes a line of text."""

import httpx
import pytest

from draftwire import DraftwireError
from draftwire_gateway.inputs.validation import MAX_REQUEST_BYTES

CHAT_IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
INPUT_IMAGE = {"type": "input_image", "image_url": "data:,"}
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [BLOCK]}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": [INPUT_IMAGE]}
PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
CHAT_CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"}}]}
CHAT_RESULT = {"role": "tool", "tool_call_id": "a", "content": [CHAT_IMAGE]}
LOOK = {"role": "user", "content": "Look."}
BIG_IMAGE = INPUT_IMAGE | {"image_url": "A" * 2 * MAX_REQUEST_BYTES}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def asked(part):
    return [{"role": "user", "content": [{"type": "text", "text": "What is this?"}, part]}]


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/v1/chat/completions", {"messages": asked(CHAT_IMAGE)}, "'image_url'"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "images": ["a"]}]}, "images"),
        ("/tokenize", {"messages": asked(CHAT_IMAGE)}, "'image_url'"),
        ("/v1/responses", {"input": asked(INPUT_IMAGE)}, "'input_image'"),
        ("/v1/responses", {"input": [CALL, OUTPUT, user(INPUT_IMAGE)]}, "'input_image'"),
        ("/v1/messages", {"messages": asked(BLOCK), "max_tokens": 1}, "'image'"),
        ("/v1/messages", {"messages": [USE, user(RESULT, BLOCK)], "max_tokens": 1}, "'image'"),
        ("/v1/messages/count_tokens", {"messages": asked(BLOCK)}, "'image'"),
    ],
)
def test_over_http(web, model, path, body, named):
    response = web.post(path, json=body | {"model": model})
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "history", "noun"),
    [
        ("chat/completions", [CHAT_CALL, CHAT_RESULT], "An image"),
        ("responses", [CALL, OUTPUT], "An image"),
        ("responses", [CALL, OUTPUT | {"output": [BIG_IMAGE]}], "An image"),
        ("responses", [CALL, OUTPUT | {"output": [{"type": "input_audio"}]}], "An audio clip"),
        (
            "responses",
            [CALL, OUTPUT | {"output": "attached local image path"}, user(INPUT_IMAGE)],
            "An image",
        ),
        ("messages", [USE, user(RESULT)], "An image"),
        ("messages", [USE, user(RESULT | {"content": [PDF]})], "A file"),
        ("messages", [USE, user(RESULT | {"content": "PDF file read: a.pdf"}, PDF)], "A file"),
    ],
    ids=range(8),
)
def test_a_tools_media_becomes_a_line(thinker, prompts, path, history, noun):
    body = {"input": [LOOK, *history]}
    if path != "responses":
        body = {"messages": body["input"], "max_tokens": 9}
    response = httpx.post(f"{thinker.url}/v1/{path}", json=body, trust_env=False)
    assert response.status_code == 200, response.text
    assert prompts[-1].count(f"[{noun} was left out, because this model reads only text.]") == 1


def test_only_media_may_pass_the_limit_on_a_request(web):
    body = {"messages": [LOOK | {"content": "a" * MAX_REQUEST_BYTES}], "max_tokens": 1}
    for path in ("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"):
        response = web.post(path, json=body)
        assert (response.status_code, "besides its media" in response.text) == (413, True)


def test_in_the_python_client(gateway):
    with pytest.raises(DraftwireError, match=r"messages\[0\]\.content.*'image_url'"):
        gateway.generate(asked(CHAT_IMAGE)).wait()


def test_a_tools_image_becomes_a_line_in_the_python_client(thinker, prompts):
    thinker.generate([LOOK, CHAT_CALL, CHAT_RESULT]).wait()
    assert "[toola][An image was left out," in prompts[-1]
